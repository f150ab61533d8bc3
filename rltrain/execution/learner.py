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
from rltrain.execution.steps import Step
from rltrain.networks.noise import Noise
from rltrain.networks.precision import in_bf16
from rltrain.replay.batch import TransitionBatch, fields_of
from rltrain.replay.device import DeviceReplay
from rltrain.trees import Array, Tree, tree_map


class Learner:
    """With a `replay` on the device, each update also draws its batch and writes its priorities."""

    def __init__(
        self,
        model: Model,
        batch: TransitionBatch,
        executor: Executor,
        random: np.random.Generator,
        replay: DeviceReplay | None = None,
        bf16: bool = False,
    ) -> None:
        self.batch = batch
        self.indices = (
            torch.full_like(batch.indices, -1) if executor.is_asynchronous and replay is None else batch.indices
        )
        """The transitions that the errors from `update` belong to."""
        self._model, self._executor, self._random, self._replay = model, executor, random, replay
        self._halved = model.encoders if bf16 else []
        self._hyper = HyperFeed(model.agent)
        self._errors = torch.zeros_like(batch.rewards)
        self._error_array: Array = self._errors.numpy().reshape(-1) if replay is None else np.zeros(0)
        self._totals: list[tuple[list[str], Tensor]] = []
        """For each kind of update: its metrics' names, and their sums followed by a count."""
        self._steps = {function: self._step_for(function) for function in dict.fromkeys(model.agent.update_cycle())}
        self._bind_cycle()
        if replay is not None:
            replay.on_move = self._bind_cycle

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
            with in_bf16(self._halved, self._model.device):
                return self._model.agent.assess(state, self._prepare(state, batch))  # type: ignore[attr-defined]

        inputs = {"state": self._model.state, "batch": fields_of(self.batch)}
        outputs = tree_map(lambda tensor: torch.zeros(tensor.shape), self._executor.call(assess, inputs))
        program = self._executor.bind("scoring", Step("assessing", assess, inputs, outputs, self._model.learned))
        arrays: dict[str, Array] = tree_map(Tensor.numpy, outputs)

        def call() -> dict[str, Array]:
            program()
            return arrays

        return call

    def drain_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call."""
        sums: dict[str, Array] = {}
        for names, totals in self._totals:
            *values, count = totals.numpy(force=True)
            for name, total in zip(names, values, strict=True):
                sums[name] = sums.get(name, 0) + np.array([total, count])
            totals.zero_()
        return {name: float(total / count) for name, (total, count) in sums.items() if count}

    def state_dict(self) -> dict[str, Any]:
        return {"totals": [dict(zip([*names, "count"], t.tolist(), strict=True)) for names, t in self._totals]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for (names, totals), saved in zip(self._totals, state["totals"], strict=True):
            totals.copy_(torch.tensor([saved.get(name, 0.0) for name in (*names, "count")]))

    def _prepare(self, state: State, batch: Tree) -> TransitionBatch:
        return self._model.prepare_batch(state, type(self.batch)(**batch))

    def _bind_cycle(self) -> None:
        around = () if self._replay is None else self._replay.steps_around(self.batch, self._errors)
        bound = {
            function: (noise, self._executor.bind("learning", *around[:1], step, *around[1:]))
            for function, (noise, step) in self._steps.items()
        }
        self._cycle = [bound[function] for function in self._model.agent.update_cycle()]

    def _step_for(self, function: UpdateFunction) -> tuple[NoiseFeed, Step]:
        model, fields = self._model, fields_of(self.batch)

        def update(noise: Noise, state: State, batch: Tree, hyper: Tensor) -> Update:
            with in_bf16(self._halved, model.device):
                return function(state, self._prepare(state, batch), noise, self._hyper.by_name(hyper))

        def bound(noise: dict[str, Tensor], totals: Tensor, **others: Any) -> Tree:
            state, errors, metrics = update(Noise(noise), **others)
            values = torch.stack([*(metric.detach() for metric in metrics.values()), totals.new_ones(())])
            results = {"state": others["state"] | state, "errors": errors, "totals": totals + values}
            return results | {"indices": others["batch"]["indices"]}

        inputs = {"state": model.state, "batch": fields, "hyper": self._hyper.vector}
        noise = NoiseFeed(
            lambda noise: list(self._executor.call(functools.partial(update, noise), inputs)[2]),
            model.device,
            self._random,
        )
        totals = torch.zeros(len(noise.rehearsal) + 1, device=model.device)
        self._totals.append((noise.rehearsal, totals))
        inputs |= {"noise": noise.vectors, "totals": totals}
        outputs = {"state": model.learned, "errors": self._errors, "totals": totals, "indices": self.indices}
        kept = (model.learned, totals, None if self._replay is None else (fields, self._errors))
        return noise, Step("the update", bound, inputs, outputs, kept)
