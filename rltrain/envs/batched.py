"""The base of an engine that fills the buffers by itself, and the adapter that runs one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from rltrain.envs.engine import BadOutputError, EngineStatus, Fault, Traits
from rltrain.envs.local import LocalEngine
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.info import info_of_row
from rltrain.specs.spaces import MASK_KEY, EnvSpec, Space, has_mask_key, integer_bounds, leaf_name, space_tree
from rltrain.utils.errors import EnvError, SettingError, describe
from rltrain.utils.trees import Array, Tree, descend, tree_map, walk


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
    def step(self, actions: Tree, out: BatchOutMinimalBuffers) -> dict[str, Array] | None:
        """Writes every row. `rewards`, `terminated`, `truncated` and `engine_status` come cleared.

        It may return an `info`, which has an array with a row for each env under each key.
        """

    def heuristic_actions(self) -> Array | None:
        """A move for each row, which the opponent `heuristic` plays."""
        return None

    def render(self) -> Array | None:
        """An RGB picture of the first env, for videos."""
        return None

    def close(self) -> None:  # noqa: B027
        """Releases what the engine holds."""


class BatchAdapter(LocalEngine):
    def __init__(
        self, build: Callable[[], BatchEngine], num_envs: int, max_steps: int | None, timeout_seconds: float | None
    ) -> None:
        self._max_steps, self._steps = max_steps, np.zeros(num_envs, np.int64)
        super().__init__([build], num_envs, timeout_seconds)

    def step(self, actions: Tree) -> Sequence[Fault]:
        out, decisions = self.out, self.out.decision_id.copy()
        out.rewards[:] = out.terminated[:] = out.truncated[:] = out.engine_status[:] = 0
        faults = [*self._guard(0, self._end_step, self._envs[0].step, actions, out)]
        if 1 not in (stands_still := out.decision_id == decisions).tobytes():
            return faults
        for row in np.flatnonzero(stands_still & ~(out.terminated | out.truncated) & (out.engine_status == 0)).tolist():
            out.engine_status[row], action = EngineStatus.BAD_OUTPUT, tree_map(itemgetter(row), actions)
            detail = f"it ignored the action {action}: its decision_id stands still at {decisions[row]}."
            faults.append(Fault(row, EngineStatus.BAD_OUTPUT, detail))
        return faults

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> Sequence[Fault]:
        chosen, out = list(rows), self.out
        self._steps[chosen] = out.decision_id[chosen] = out.actor[chosen] = out.engine_status[chosen] = 0
        out.masks[chosen], out.spec_hash[:] = 1, self.spec.hash
        return self._guard(0, self._check_output, self._reset_env, chosen, list(seeds))

    def traits(self) -> dict[int, Traits]:
        return {0: Traits("out.masks" if self._envs[0].has_masks else None)}

    def heuristic_actions(self) -> dict[int, Array]:
        try:
            actions = self._envs[0].heuristic_actions()
        except Exception as error:
            raise EnvError(f"The engine's heuristic_actions failed: {describe(error)}") from error
        return {} if actions is None else {0: actions}

    def _inspect_envs(self) -> EnvSpec:
        env = self._envs[0]
        if has_mask_key(env.observation_space, env.action_space):
            raise SettingError("env.id", f"a BatchEngine has no {MASK_KEY} key. Set has_masks, and write out.masks.")
        parts = walk(space_tree(env.observation_space))
        self._bounds = [(path, bounds) for path, part in parts if (bounds := integer_bounds(part))]
        return EnvSpec(env.observation_space, env.action_space, int(env.seats), int(env.layout))

    def _reset_env(self, rows: list[int], seeds: list[int]) -> None:
        self._rebuild_if_broken(0)
        self._hosted[0].begin_episode(seeds[0])
        self._envs[0].reset(rows, seeds, self.out)

    def _end_step(self, _: int, info: Any) -> None:
        self._check_output()
        out, self._infos = self.out, [{}] * self.num_envs
        if self._max_steps:
            self._steps += 1
            out.truncated[(self._steps >= self._max_steps) & ~out.terminated] = True
        for row in range(self.num_envs) if isinstance(info, dict) else ():
            self._take_info(row, info_of_row(info, row), out.terminated[row] or out.truncated[row])

    def _check_output(self, *_: Any) -> None:
        out, has_masks = self.out, self._envs[0].has_masks
        if out.engine_status.max() >= EngineStatus.RAISED:
            raise BadOutputError(f"its engine_status codes must be below {EngineStatus.RAISED:d}.")
        if (out.spec_hash != self.spec.hash).any():
            raise BadOutputError("it wrote spec_hash, which rltrain does. Set the attribute `layout` instead.")
        if not (has_masks or out.masks.all()):
            raise BadOutputError("it wrote masks, which nothing would obey. Set has_masks = True.")
        if has_masks and (highest := out.masks.max(initial=0)) > 1:
            raise BadOutputError(f"its action mask holds {highest}, but each entry must be 1 (legal) or 0 (illegal).")
        for path, (low, high) in self._bounds:
            values = descend(out.obs, path)[out.engine_status == 0]
            if not ((low <= values) & (values < high)).all():
                raise BadOutputError(f"{leaf_name(path)} is outside its space in one of {values}.")
