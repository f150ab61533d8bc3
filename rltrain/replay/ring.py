"""The store: a ring of one-step rows, interleaved by env, with a column for each thing that a step has."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rltrain.replay import kernels
from rltrain.replay.columns import ActBatch, BatchBase
from rltrain.replay.compiling import DIRECTLY, Run
from rltrain.replay.frames import FrameStore
from rltrain.replay.sampler import PrioritySampler
from rltrain.specs.spaces import Space, space_bytes
from rltrain.system.resources import check_memory, memory_limit
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array

NO_FLAGS = np.zeros(0, np.bool_)
_NO_OUTCOME = (np.zeros(0, np.float32), NO_FLAGS, NO_FLAGS, NO_FLAGS)
_ONE_STEP = np.array([0, 1])
_TREE_BYTES = 10


class Ring:
    """It tells its `sampler` when a transition's n-step return is complete, and when a transition expires.

    An `outcome` is the columns rewards, terminated, truncated and same_seat, of which the last may be `NO_FLAGS`.
    """

    def __init__(
        self, spaces: tuple[Space, Space], sampler: PrioritySampler, num_envs: int, n_step: int, frame_stack: int
    ) -> None:
        self.size, self.num_envs, self.n_step, self.frame_stack = len(sampler.leaves), num_envs, n_step, frame_stack
        # The other rows hold the newest step's next frame, and the frames before the oldest step.
        self.capacity = self.size - num_envs * frame_stack
        self.steps = np.zeros(self.size, kernels.STEP)
        self.actions = ActBatch(self.size, spaces[1])
        self.frames = FrameStore(spaces[0], self.steps, num_envs, frame_stack)
        self.extras: dict[str, BatchBase] = {}
        """The columns of a block's `extras`. A step that lacks one has zeros there."""
        self.all_envs = np.arange(num_envs)
        self.heads = np.arange(num_envs)
        """The index that each env's next transition will have."""
        self.has_changed = True
        """Set by every write, and cleared by whoever keeps a copy."""
        self._waiting = np.zeros(num_envs, np.int64)
        """How many of each env's newest transitions still wait for their n-step return."""
        self._sampler, self._in_lockstep = sampler, True

    @property
    def filled(self) -> int:
        return int(self.heads.max()) + self.num_envs

    def newest_indices(self, most: Array | int) -> list[Array]:
        """For each env, the indices of up to `most` of its newest stored steps, oldest first."""
        counts = np.minimum(most, np.minimum(self.heads, self.capacity) // self.num_envs)
        return [head - self.num_envs * np.arange(n, 0, -1) for head, n in zip(self.heads, counts, strict=True)]

    def extra(self, name: str, example: Array) -> BatchBase:
        """The column of this name. A new one has rows like `example`."""
        if name not in self.extras:
            check_memory("buffer.capacity", f"replay's column {name}", example.nbytes * self.size)
            self.extras[name] = BatchBase(self.size, example.shape, example.dtype)
        return self.extras[name]

    def put_extras(self, indices: Array, extras: Mapping[str, Array]) -> None:
        slots = indices % self.size
        for name in self.extras.keys() - extras.keys():
            self.extras[name].push(slots, 0)
        for name, values in extras.items():
            self.extra(name, values[0]).push(slots, values)

    def store(
        self, envs: Array, states: list[Array], next_states: list[Array], actions: Array, *outcome: Array
    ) -> None:
        """One step of each of `envs`. Observations are in the form that `FrameStore` takes."""
        frames, head = self.frames, self.heads.item(0)
        # While all envs step together their rows are adjacent, and slices are much quicker than index arrays.
        in_lockstep = self._in_lockstep = self._in_lockstep and envs is self.all_envs
        rows: Any = slice(None) if in_lockstep else envs
        starts = frames.jumps(rows, states)
        if not (head and in_lockstep):
            starts = (self.heads[envs] < self.num_envs) | (False if starts is None else starts)
        if starts is not None and starts.any():
            self.cut(envs[starts])
            frames.start(self.heads[envs[starts]], [array[starts] for array in states])
        heads = head if in_lockstep else self.heads[envs]
        self.actions.push(heads % self.size, actions)
        frames.advance(rows, (heads + self.num_envs) % self.size, next_states)
        self._append(envs, outcome)

    def takes_spans_of(self, states: list[Array], next_states: list[Array], actions: Array, *outcome: Array) -> bool:
        """Whether `store_span` can read these columns, which are [steps, envs], as they lie in memory."""
        columns = [*self.frames.columns, *self.frames.columns, self.actions]
        arrays = [*states, *next_states, actions]
        if self.frame_stack > 1 or len(columns) != len(arrays) or not all(a.size for a in arrays):
            return False
        is_contiguous = all(array.flags.c_contiguous for array in (*arrays, *outcome))
        return is_contiguous and all(column.begins(array[0]) for column, array in zip(columns, arrays, strict=True))

    def store_span(
        self, span: Array, run: Run, states: list[Array], next_states: list[Array], actions: Array, *outcome: Array
    ) -> None:
        """Steps of every env, once each has had one. The span is ended at the first that begins an episode."""

        def in_bytes(array: Array) -> Array:
            return array.reshape(*array.shape[:2], -1).view(np.uint8)

        self.frames.advance_span(self.heads, [*map(in_bytes, states)], [*map(in_bytes, next_states)], span, run)
        run(kernels.push_steps, self.actions.buf, self.heads, 0, in_bytes(actions), span)
        self._append(self.all_envs, tuple(column.reshape(-1) for column in outcome), span, run)

    def store_many(self, states: list[Array], next_states: list[Array], actions: Array, *outcome: Array) -> None:
        """Consecutive steps, in a ring of one env that has room for them."""
        first = [[array[:1] for array in arrays] for arrays in (states, next_states, (actions, *outcome))]
        self.store(self.all_envs, first[0], first[1], *first[2])
        if count := len(actions) - 1:
            head = self.heads.item(0)
            self.actions.push(head, actions[1:])
            self.frames.advance_many(head + 1, [array[1:] for array in next_states])
            self._append(np.zeros(count, np.int64), tuple(np.ascontiguousarray(array[1:]) for array in outcome))
            if len(ends := np.flatnonzero((outcome[1] | outcome[2])[:-1])):
                self.frames.start(head + ends, [array[ends + 1] for array in states])

    def cut(self, envs: Array) -> None:
        """Ends these envs' n-step returns where they stand."""
        self._append(envs, _NO_OUTCOME)

    def set_n_step(self, n_step: int) -> None:
        """Changes the length of every return, so that more or fewer of the newest steps wait for theirs."""
        steps, leaves = self.steps[: self.filled], self._sampler.leaves
        # A cut of one-step returns has set no flag, and shows only in that the step's next frame has moved to the pool.
        steps["flags"][steps["next_frame"] >= self.size] |= kernels.EPISODE_END
        for env, indices in enumerate(self.newest_indices(max(n_step, self.n_step) - 1)):
            slots = indices[::-1] % self.size
            is_open = np.logical_and.accumulate(steps["flags"][slots] & kernels.EPISODE_END == 0)
            leaves[slots[: self._waiting[env]]] = self._sampler.largest
            self._waiting[env] = min(is_open.sum(), n_step - 1)
            leaves[slots[: self._waiting[env]]] = 0
            self._sampler.repair(np.append(slots, len(slots)))
        self.n_step, self.has_changed = n_step, True

    def state_dict(self) -> dict[str, Any]:
        filled = self.filled
        return {
            "steps": self.steps[:filled],
            "actions": self.actions.buf[:filled],
            "frames": self.frames.state_dict(filled),
            "extras": {name: [column.sample([0])[0, ...], column.buf[:filled]] for name, column in self.extras.items()},
            "heads": self.heads,
            "waiting": self._waiting,
            "in_lockstep": self._in_lockstep,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        filled = len(state["steps"])
        self.steps[filled : self.filled] = self._sampler.leaves[filled : self.filled] = 0
        self.steps[:filled] = state["steps"]
        self.actions.load(state["actions"])
        self.frames.load_state_dict(state["frames"])
        # A state that a user's program kept for itself passes through no migration, and may have no extras.
        for name, (example, rows) in state.get("extras", {}).items():
            self.extra(name, example).load(rows)
        self.heads[:], self._waiting[:], self._in_lockstep = state["heads"], state["waiting"], state["in_lockstep"]

    def _append(self, envs: Array, outcome: tuple[Array, ...], span: Array = _ONE_STEP, run: Run = DIRECTLY) -> None:
        sampler, self.has_changed = self._sampler, True
        # Each new transition may end an old one, and become ready to draw, as may those that were waiting.
        changed = np.empty(2 * len(outcome[0]) + self.num_envs * self.n_step + 1, np.int64)
        run(
            kernels.append, self.steps, self.heads, self._waiting, sampler.leaves, envs, *outcome, span,
            self.capacity, self.n_step, sampler.largest_leaf, changed,
        )  # fmt: skip
        sampler.repair(changed, run)


def bytes_per_row(observation_space: Space, action_space: Space, frame_stack: int, mask_size: int = 0) -> int:
    scalars = mask_size // 8 + kernels.STEP.itemsize + _TREE_BYTES
    return space_bytes(observation_space) // frame_stack + space_bytes(action_space) + scalars


def check_fits(observation_space: Space, action_space: Space, rows: int, frame_stack: int, mask_size: int = 0) -> None:
    """Refuses a ring that cannot fit, before hours of training fill it."""
    row_bytes, limit = bytes_per_row(observation_space, action_space, frame_stack, mask_size), memory_limit()
    if rows * row_bytes > limit:
        raise SettingError(
            "capacity",
            f"this replay needs {rows * row_bytes / 1e9:,.1f} GB of memory, and the machine has {limit / 1e9:.1f} GB. "
            f"Lower it to {float(f'{0.7 * limit / row_bytes:.1g}'):.0f} or less.",
        )
    if rows > 2**30:
        raise SettingError("capacity", f"must be below {2**30:,}, since frames are linked by 32-bit addresses.")
