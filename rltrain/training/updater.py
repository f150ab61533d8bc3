"""Runs an agent's updates on a batch that is refilled in place."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rltrain.backends.executor import Executor
from rltrain.backends.steps import Program, Role, Step
from rltrain.learning.agent import Hyper, State, Update, UpdateFunction
from rltrain.learning.feeds import Feed
from rltrain.learning.model import Model
from rltrain.networks.encoders import in_bf16
from rltrain.networks.noise import Noise
from rltrain.specs.batch import TransitionBatch, fields_of
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import Array, Tree, tree_map, walk


class Turn(NamedTuple):
    """One of the agent's `update_cycle`. The last two are the executor's `shortcut`."""

    feed: Feed
    program: Program
    unchecked: Program | None
    skips_check: Callable[[], bool]


class Updater:
    """Call `bind` before the first update."""

    def __init__(
        self,
        model: Model,
        batch: TransitionBatch,
        executor: Executor,
        random: np.random.Generator,
        bf16: bool = False,
        learns: bool = True,
    ) -> None:
        """If `learns` is false, updates only compute their metrics, and the weights stay as they are."""
        self._learns = learns
        self.batch, self.td_errors = batch, torch.zeros_like(batch.rewards)
        self.indices = batch.indices
        """The transitions that the TD errors from `update` belong to."""
        self._model, self._executor, self._random = model, executor, random
        self._bf16_encoders = model.encoders if bf16 else []
        self._td_array: Array = np.zeros(0)
        self._totals: list[tuple[list[str], Tensor]] = []
        """For each kind of update: its metrics' names, and their sums followed by a count."""
        if reason := model.eager_reason:
            executor.run_eagerly(reason)
        kinds = dict.fromkeys(model.agent.update_cycle())
        self._steps = {
            function: self._step_for(function, f"the update ({n} of {len(kinds)})" if len(kinds) > 1 else "the update")
            for n, function in enumerate(kinds, 1)
        }

    def bind(self, around: tuple[Step, Step] | None = None) -> None:
        """Steps `around` the update fill its batch and take its TD errors, so neither passes through the host."""
        if not around:
            self.indices, self._td_array = self._executor.output_for(self.batch.indices), self.td_errors.numpy().ravel()
        bound = {}
        role: Role = "learning" if self._learns else "scoring"
        for number, (function, (feed, step)) in enumerate(self._steps.items()):
            steps = [step := replace(step, outputs=step.outputs | {"indices": self.indices})]
            if around:
                steps = [around[0], replace(step, kept=(step.kept, fields_of(self.batch), self.td_errors)), around[1]]
            program = self._executor.bind(role, *steps, number=number)
            bound[function] = Turn(feed, program, *self._executor.shortcut(role, number))
        self.cycle = [bound[function] for function in self._model.agent.update_cycle()]

    def update(self, progress: float, updates: int) -> Array:
        """Takes one step on what is now in the batch, and returns its TD errors."""
        feed, program, _, _ = self.cycle[updates % len(self.cycle)]
        feed.refresh(progress, updates)
        feed.draw_noise()
        program()
        if self._learns:
            self._executor.updates = updates + 1
        return self._td_array

    def bind_assessment(self) -> Callable[[], dict[str, Array]]:
        """An on-policy agent's `assess`, on what is now in the batch."""

        def assess(state: State, batch: Tree) -> Any:
            with in_bf16(self._bf16_encoders, self._model.device):
                return self._model.assess(state, type(self.batch)(**batch))

        inputs = {"state": self._model.state, "batch": fields_of(self.batch)}
        example = self._executor.dry_run(assess, inputs, self._model.python_objects())
        outputs = tree_map(lambda tensor: torch.zeros(tensor.shape), example)
        step = Step("assessing", assess, inputs, outputs, self._model.learned, inputs["batch"])
        program = self._executor.bind("assessing", step)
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

    def _step_for(self, function: UpdateFunction, name: str) -> tuple[Feed, Step]:
        model, fields = self._model, fields_of(self.batch)

        def update(noise: Noise, hyper: Hyper, state: State, batch: Tree) -> Update:
            with in_bf16(self._bf16_encoders, model.device):
                results = model.update(function, state, type(self.batch)(**batch), noise, hyper)
            state, td_errors, metrics = _checked(results, model.state, len(self.td_errors))
            return state, td_errors, metrics | {"agent/td_error": td_errors.detach().abs().mean()}

        def bound(totals: Tensor, **others: Any) -> Tree:
            state, td_errors, metrics = feed(**others)
            values = torch.stack([*(metric.detach() for metric in metrics.values()), totals.new_ones(())])
            results = {"state": others["state"] | state, "td_errors": td_errors, "totals": totals + values}
            return results | {"indices": others["batch"]["indices"]}

        feed = Feed(model, self._executor, update, {"state": model.state, "batch": fields}, self._random)
        names = list(feed.example[2])
        totals = torch.zeros(len(names) + 1, device=model.device)
        self._totals.append((names, totals))
        inputs = feed.inputs | {"totals": totals}
        outputs = {"state": model.learned if self._learns else None, "td_errors": self.td_errors, "totals": totals}
        return feed, Step(name, bound, inputs, outputs, kept=(model.learned, totals), data=fields)


def _checked(results: Any, built: State, size: int) -> Update:
    """Refuses results that would otherwise be dropped, broadcast or truncated in silence."""
    if not (isinstance(results, tuple) and len(results) == 3 and isinstance(results[0], dict)):
        raise RltrainError("The agent's update must return (state, td_errors, metrics).")
    state, td_errors, metrics = results
    known = dict(walk(built))
    for path, value in walk(state):
        name = ".".join(map(str, path))
        if path not in known:
            raise RltrainError(f"The agent's update returned the state {name}, which its build did not. Add it there.")
        if not isinstance(value, Tensor) or (value.is_floating_point() and not known[path].is_floating_point()):
            raise RltrainError(f"The agent's update must return the state {name} as a tensor of {known[path].dtype}.")
    returned = dict(walk(state))
    if lacking := [".".join(map(str, path)) for path in known if path[0] in state and path not in returned]:
        raise RltrainError(f"The agent's update returned a state that lacks {lacking[0]}.")
    if (shape := list(getattr(td_errors, "shape", []))) != [size, 1]:
        raise RltrainError(f"The agent's update gave TD errors of shape {shape}, not [{size}, 1].")
    if odd := [name for name, metric in metrics.items() if not isinstance(metric, Tensor) or metric.ndim]:
        raise RltrainError(f"The agent's metric {odd[0]} must be a tensor of one number, with shape [].")
    return state, td_errors, metrics
