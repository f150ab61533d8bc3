"""Updating from a batch that is refilled in place."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.agents.base import State, Update, UpdateFunction
from rltrain.agents.model import Model
from rltrain.execution.executor import Executor
from rltrain.execution.feeds import HyperFeed, NoiseFeed
from rltrain.networks.noise import Noise
from rltrain.replay.batch import TransitionBatch, fields_of
from rltrain.trees import Array, Tree, tree_map


class Learner:
    def __init__(self, model: Model, batch: TransitionBatch, executor: Executor, random: np.random.Generator) -> None:
        self.batch = batch
        self._model, self._executor, self._random = model, executor, random
        self._hyper = HyperFeed(model.agent)
        self._errors = torch.zeros_like(batch.rewards)
        self._error_array = self._errors.numpy().reshape(-1)
        self._totals: list[tuple[list[str], Array]] = []
        """For each kind of update: its metrics' names, and their sums followed by a count."""
        cycle = model.agent.update_cycle()
        bound = {function: self._bind(function) for function in dict.fromkeys(cycle)}
        self._cycle = [bound[function] for function in cycle]

    def update(self, progress: float, updates: int) -> Array:
        """Takes one step on what is now in the batch, and returns its TD errors."""
        noise, program = self._cycle[updates % len(self._cycle)]
        self._hyper.refresh(progress, updates)
        noise.refresh()
        program()
        return self._error_array

    def bind_assessment(self) -> Callable[[], dict[str, Array]]:
        """An on-policy agent's `assess`, on what is now in the batch."""

        def assess(state: State, batch: Tree) -> Any:
            return self._model.agent.assess(state, self._prepare(state, batch))  # type: ignore[attr-defined]

        inputs = {"state": self._model.state, "batch": fields_of(self.batch)}
        outputs = tree_map(lambda tensor: torch.zeros(tensor.shape), self._executor.call(assess, inputs))
        program = self._executor.bind("assessing", assess, inputs, outputs, may_compile=False)
        arrays: dict[str, Array] = tree_map(Tensor.numpy, outputs)

        def call() -> dict[str, Array]:
            program()
            return arrays

        return call

    def drain_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call."""
        sums: dict[str, Array] = {}
        for names, totals in self._totals:
            for name, total in zip(names, totals, strict=False):
                sums[name] = sums.get(name, 0) + np.array([total, totals[-1]])
            totals[:] = 0
        return {name: float(total / count) for name, (total, count) in sums.items() if count}

    def state_dict(self) -> dict[str, Any]:
        return {"totals": [dict(zip([*names, "count"], t.tolist(), strict=True)) for names, t in self._totals]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for (names, totals), saved in zip(self._totals, state["totals"], strict=True):
            totals[:] = [saved.get(name, 0.0) for name in (*names, "count")]

    def _prepare(self, state: State, batch: Tree) -> TransitionBatch:
        return self._model.prepare_batch(state, type(self.batch)(**batch))

    def _bind(self, function: UpdateFunction) -> tuple[NoiseFeed, Callable[[], object]]:
        def update(noise: Noise, state: State, batch: Tree, hyper: Tensor) -> Update:
            return function(state, self._prepare(state, batch), noise, self._hyper.by_name(hyper))

        def bound(noise: dict[str, Tensor], totals: Tensor, **others: Any) -> Tree:
            state, errors, metrics = update(Noise(noise), **others)
            values = torch.stack([*(metric.detach() for metric in metrics.values()), totals.new_ones(())])
            return {"state": others["state"] | state, "errors": errors, "totals": totals + values}

        inputs = {"state": self._model.state, "batch": fields_of(self.batch), "hyper": self._hyper.vector}
        noise = NoiseFeed(
            lambda noise: list(self._executor.call(functools.partial(update, noise), inputs)[2]),
            self._model.device,
            self._random,
        )
        totals = torch.zeros(len(noise.rehearsal) + 1)
        self._totals.append((noise.rehearsal, totals.numpy()))
        inputs |= {"noise": noise.vectors, "totals": totals}
        outputs = {"state": self._model.state, "errors": self._errors, "totals": totals}
        return noise, self._executor.bind("the update", bound, inputs, outputs)
