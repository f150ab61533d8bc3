"""The base of an engine that fills the buffers by itself, and the adapter that runs one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rltrain.envs.engine import BadOutputError, EngineStatus, Fault, Traits
from rltrain.envs.guarded import GuardedEngine
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import MASK_KEY, EnvSpec, Space, has_mask_key, integer_bounds, leaf_name, space_tree
from rltrain.utils.errors import EnvError, SettingError, describe
from rltrain.utils.trees import Array, Tree, descend, walk


class BatchEngine(ABC):
    """Steps many envs in one call. It is built as `Class(num_envs=N, **env.kwargs)`, and never resets by itself."""

    observation_space: Space
    """Of one env."""
    action_space: Space
    seats = 1
    """2 for a turn-based, zero-sum game."""
    has_masks = False
    layout = 0
    """Part of `spec_hash`. Change it when observations or actions change their meaning."""

    @abstractmethod
    def reset(self, rows: Sequence[int], seeds: Sequence[int], out: BatchOutMinimalBuffers) -> None:
        """Starts an episode in each of `rows` from its seed, and writes their `obs`, `masks` and `actor`."""

    @abstractmethod
    def step(self, actions: Tree, out: BatchOutMinimalBuffers) -> None:
        """Writes every row. `rewards`, `terminated`, `truncated` and `engine_status` come cleared."""

    def heuristic_actions(self) -> Array | None:
        """A move for each row, which the opponent `heuristic` plays."""
        return None

    def render(self) -> Array | None:
        """An RGB picture of the first env, for videos."""
        return None

    def close(self) -> None:  # noqa: B027
        """Releases what the engine holds."""


class BatchAdapter(GuardedEngine):
    def __init__(
        self, build: Callable[[], BatchEngine], num_envs: int, max_steps: int | None, timeout_seconds: float | None
    ) -> None:
        super().__init__(build, timeout_seconds)
        env = self._env
        self.spec = EnvSpec(env.observation_space, env.action_space, int(env.seats), int(env.layout))
        self.num_envs, self._max_steps = num_envs, max_steps
        self._steps = np.zeros(num_envs, np.int64)
        if has_mask_key(env.observation_space, env.action_space):
            raise SettingError("env.id", f"a BatchEngine has no {MASK_KEY} key. Set has_masks, and write out.masks.")
        parts = walk(space_tree(env.observation_space))
        self._bounds = [(path, bounds) for path, part in parts if (bounds := integer_bounds(part))]

    def step(self, actions: Tree, out: BatchOutMinimalBuffers) -> Sequence[Fault]:
        out.rewards[:] = out.terminated[:] = out.truncated[:] = out.engine_status[:] = 0
        return self._guard(functools.partial(self._env.step, actions, out), self._end_step, out)

    def reset(self, rows: Sequence[int], seeds: Sequence[int], out: BatchOutMinimalBuffers) -> Sequence[Fault]:
        chosen = list(rows)

        def start() -> None:
            self._rebuild_if_broken()
            self._lasting.begin_episode()
            self._env.reset(chosen, list(seeds), out)

        self._steps[chosen] = out.decision_id[chosen] = out.actor[chosen] = out.engine_status[chosen] = 0
        out.masks[chosen], out.spec_hash[:] = 1, self.spec.hash
        return self._guard(start, self._check_output, out)

    def traits(self) -> Traits:
        return Traits("out.masks" if self._env.has_masks else None)

    def heuristic_actions(self) -> Array | None:
        try:
            actions: Array | None = self._env.heuristic_actions()
        except Exception as error:
            raise EnvError(f"The engine's heuristic_actions failed: {describe(error)}") from error
        return actions

    def render(self) -> Any:
        return self._env.render()

    def _end_step(self, result: None, out: BatchOutMinimalBuffers) -> None:
        self._check_output(result, out)
        if self._max_steps:
            self._steps += 1
            out.truncated[(self._steps >= self._max_steps) & ~out.terminated] = True

    def _check_output(self, _: None, out: BatchOutMinimalBuffers) -> None:
        if out.engine_status.max() >= EngineStatus.RAISED:
            raise BadOutputError(f"its engine_status codes must be below {EngineStatus.RAISED:d}.")
        if (out.spec_hash != self.spec.hash).any():
            raise BadOutputError("it wrote spec_hash, which rltrain does. Set the attribute `layout` instead.")
        if not (self._env.has_masks or out.masks.all()):
            raise BadOutputError("it wrote masks, which nothing would obey. Set has_masks = True.")
        if self._env.has_masks and (highest := out.masks.max(initial=0)) > 1:
            raise BadOutputError(f"its action mask holds {highest}, but each entry must be 1 (legal) or 0 (illegal).")
        for path, (low, high) in self._bounds:
            values = descend(out.obs, path)[out.engine_status == 0]
            if not ((low <= values) & (values < high)).all():
                raise BadOutputError(f"{leaf_name(path)} is outside its space in one of {values}.")
