"""The steps of one round of collection, as named columns."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.info import INFO
from rltrain.specs.spaces import EnvSpec, allocate
from rltrain.utils.trees import Array, Tree, assign, bytes_of, tree_map

_FLAGS = ("terminated", "truncated", "dropped", "cut_before")
_STANDARD = ("states", "next_states", "actions", "rewards", "same_seat", "masks", "next_masks", *_FLAGS)

_Copies: TypeAlias = list[tuple[memoryview, memoryview, int]]
"""The bytes of a column, those that each step copies into it, and their count."""


class TrajectoryBlock:
    """Every env's steps, indexed [step, env]. Only the first `length` steps are filled.

    Write into its columns, and never replace one, since views of them are kept.
    """

    states: Tree
    next_states: Tree
    """What the step led to, which at an episode's end is its final observation."""
    actions: Array
    rewards: Array
    terminated: Array
    truncated: Array
    same_seat: Array
    masks: Array | None
    next_masks: Array | None
    dropped: Array
    """The step is no transition, because the env failed or was resetting, or an opponent is yet to answer."""
    cut_before: Array
    """The episode that was running before this step ended with no final transition."""
    extras: dict[str, Array]
    """All other columns, such as a recurrent policy's `memories`. One is added when it is first written."""
    _out: BatchOutMinimalBuffers | None
    """The buffers that it has views of."""

    def __init__(self, spec: EnvSpec, num_envs: int, has_masks: bool, first_env: int = 0) -> None:
        self.envs = range(first_env, first_env + num_envs)
        """Which of the run's envs these are."""
        self.length = 0
        self.is_regular = True
        """No step is dropped and no episode cut."""
        shape = (1, num_envs)
        columns = {name: allocate(spec.observation_space, *shape) for name in ("states", "next_states")}
        columns |= {"actions": allocate(spec.agent_action_space, *shape), "rewards": np.zeros(shape, np.float32)}
        columns |= {name: np.zeros(shape, np.bool_) for name in _FLAGS} | {"same_seat": np.ones(shape, np.bool_)}
        for name in ("masks", "next_masks"):
            columns[name] = np.zeros((*shape, spec.mask_size), np.uint8) if has_masks else None
        self._adopt(columns)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_out": None, "_before": [], "_after": [], "_rewards": []}

    @classmethod
    def of(cls, spec: EnvSpec, columns: dict[str, Any]) -> "TrajectoryBlock":
        """Wraps columns like `state_dict`'s, with no copy. None of their steps may be dropped or cut."""
        block = cls(spec, columns["rewards"].shape[1], has_masks=False)
        block.length = len(columns["rewards"])
        block._adopt(columns)
        return block

    def clear(self) -> None:
        self.length = 0
        if not self.is_regular:
            self.dropped[:] = self.cut_before[:] = False
            self.is_regular = True

    def begin_step(
        self, out: BatchOutMinimalBuffers, actions: Array, extras: Mapping[str, Array] | None = None
    ) -> None:
        step = self.length
        if step == len(self.rewards):
            self._grow(step)
        if out is not self._out:
            self._view(out)
        for column, source, size in self._before:
            column[step * size : (step + 1) * size] = source
        self.actions[step] = actions
        if extras:
            for name, values in extras.items():
                self._extra(name, values[0])[step] = values

    def end_step(self) -> None:
        """Takes the outcome from the buffers that `begin_step` was given."""
        step = self.length
        for column, source, size in self._after:
            column[step * size : (step + 1) * size] = source
        self.length = step + 1

    def flat_rewards(self) -> Sequence[float]:
        return (
            self._rewards[: self.length * len(self.envs)] if self._out else self.rewards[: self.length].ravel().tolist()
        )

    def put_infos(self, infos: Sequence[Mapping[str, Array]]) -> None:
        """Records each env's `numeric_info` with the last step. A value whose shape has changed is stored as zeros."""
        for name, column in self.extras.items():
            if name.startswith(INFO):
                column[self.length - 1] = 0
        for env, info in enumerate(infos):
            for name, value in info.items():
                if (column := self._extra(name, value)).shape[2:] == value.shape:
                    column[self.length - 1, env] = value

    def last_step_of(self, name: str, example: Array) -> Array:
        """A writable view of an extra column, with a row like `example` for each env."""
        rows: Array = self._extra(name, example)[self.length - 1]
        return rows

    def cut(self, rows: Any) -> None:
        """Marks the last step of these envs as following a cut."""
        self.cut_before[self.length - 1, rows] = True
        self.is_regular = False

    def drop(self, rows: Any) -> None:
        """Marks the last step of these envs as no transition."""
        self.dropped[self.length - 1, rows] = True
        self.is_regular = False

    def state_dict(self) -> dict[str, Any]:
        """The filled part of every column, with no copy."""
        filled: dict[str, Any] = tree_map(lambda array: array[: self.length], self._columns())
        return filled

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.length, self.extras = len(state["rewards"]), {}
        self._grow(max(0, self.length - len(self.rewards)))
        for name in (name for name in state if name not in _STANDARD):
            self._extra(name, np.zeros(state[name].shape[2:], state[name].dtype))
        self.dropped[:] = self.cut_before[:] = False
        assign(self.state_dict(), state)
        self.is_regular = not (self.cut_before | self.dropped).any()

    def _view(self, out: BatchOutMinimalBuffers) -> None:
        """Copying between memoryviews takes a fraction of the time of assigning to an array."""

        def copies(columns: Tree, sources: Tree) -> _Copies:
            found: _Copies = []
            tree_map(lambda c, s: found.append((bytes_of(c), bytes_of(s), c[0].nbytes)), columns, sources)
            return found

        self._out, self._before = out, copies((self.states, self.masks), (out.obs, out.masks))
        self._rewards: Sequence[Any] = self.rewards.reshape(-1).data
        self._after = copies(
            (self.next_states, self.next_masks, self.rewards, self.terminated, self.truncated),
            (out.obs, out.masks, out.rewards, out.terminated, out.truncated),
        )

    def _columns(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STANDARD} | self.extras

    def _adopt(self, columns: dict[str, Any]) -> None:
        for name in _STANDARD:
            setattr(self, name, columns[name])
        self._out = None
        self.extras = {name: column for name, column in columns.items() if name not in _STANDARD}

    def _extra(self, name: str, example: Array) -> Array:
        if name not in self.extras:
            self.extras[name] = np.zeros((*self.rewards.shape, *example.shape), example.dtype)
        return self.extras[name]

    def _grow(self, steps: int) -> None:
        def grown(array: Array) -> Array:
            return np.concatenate([array, np.zeros((steps, *array.shape[1:]), array.dtype)])

        if steps:
            self._adopt(tree_map(grown, self._columns()))
            self.same_seat[-steps:] = True


class TrajectoryBuffer:
    """One env's steps of the current round. Each of the block's columns is a writable view, with a row for each step."""

    def __init__(self, block: TrajectoryBlock, env: int) -> None:
        self._block, self._env = block, env

    def __len__(self) -> int:
        return self._block.length

    def __getattr__(self, name: str) -> Any:
        if name not in _STANDARD:
            raise AttributeError(f"A TrajectoryBuffer has no {name}.")
        return tree_map(lambda array: array[: len(self), self._env], getattr(self._block, name))
