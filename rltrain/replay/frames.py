"""Observations in replay, each stored once.

A step's next frame is written one row ahead in the ring, where it becomes the following step's state. When
the following step starts somewhere else, as after a reset, that frame moves to a side pool. With stacks,
each frame also links to the one before it. An address below the ring's size is a slot of the ring, and any
other is a row of the pool.
"""

from typing import Any

import numpy as np

from rltrain.replay import kernels
from rltrain.replay.columns import BatchBase, MaskBatch
from rltrain.replay.compiling import DIRECTLY, Run
from rltrain.specs.batch import as_bytes
from rltrain.specs.spaces import Space, cast_problem, leaf_name, space_tree
from rltrain.utils.trees import Array, Tree, descend, walk


class FrameStore:
    """Takes and gives observations as lists of arrays: one for each leaf of the space, then any masks."""

    def __init__(self, space: Space, steps: Array, num_envs: int, stack: int) -> None:
        self._leaves = [(path, leaf.shape, leaf.dtype) for path, leaf in walk(space_tree(space))]
        if stack > 1 and any(shape[:1] != (stack,) for _, shape, _ in self._leaves):
            raise ValueError(f"With frame_stack={stack}, observations must be stacks of {stack} on their first axis.")
        self._size, self._num_envs, self._stack = len(steps), num_envs, stack
        self._next_frames = steps["next_frame"]
        self.columns = [BatchBase(self._size, shape[stack > 1 :], dtype) for _, shape, dtype in self._leaves]
        self._expected = [np.zeros((num_envs, *shape), dtype) for _, shape, dtype in self._leaves]
        self.previous = np.zeros(self._size if stack > 1 else 0, np.int32)
        self._free: list[int] = []
        self.mask_size = 0

    def checked(self, name: str, observations: Tree, masks: Any, count: int, mask_size: int) -> list[Array]:
        arrays = []
        for path, shape, dtype in self._leaves:
            array = np.asarray(descend(observations, path))
            if dtype.kind != "f" and (problem := cast_problem(array, dtype)):
                raise ValueError(f"{leaf_name(path, name)} {problem}")
            if array.shape != (count, *shape):
                place = leaf_name(path, name)
                raise ValueError(f"{place} must have shape {(count, *shape)}, a row for each env, not {array.shape}.")
            arrays.append(array.astype(dtype, copy=False))
        if masks is not None or mask_size:
            if np.shape(masks) != (count, mask_size) or not mask_size:
                raise ValueError("masks and next_masks need a row for each env, in every call or in none.")
            arrays.append(np.asarray(masks, np.bool_))
        return arrays

    def check_stacks(self, states: list[Array], next_states: list[Array]) -> None:
        for before, after, _ in zip(states, next_states, self._leaves, strict=False):
            if before[:, 1:].tobytes() != after[:, :-1].tobytes():
                raise ValueError("Each next stack must be its state less the oldest frame, plus a new one.")

    def jumps(self, envs: Array | slice, states: list[Array]) -> Array | None:
        """Which of these states are not where their env's last step led, or `None` if all are."""
        if len(states) > len(self.columns):
            self.add_masks(states[-1].shape[1])
        jumped = None
        for expected, actual in zip(self._expected, states, strict=True):
            if expected[envs].tobytes() != actual.tobytes():
                rows = [np.frombuffer(a.tobytes(), np.uint8).reshape(len(actual), -1) for a in (expected[envs], actual)]
                differs = (rows[0] != rows[1]).any(axis=1)
                jumped = differs if jumped is None else jumped | differs
        return jumped

    def start(self, heads: Array, states: list[Array]) -> None:
        """Writes states that follow from no stored step, at the indices `heads`."""
        # Reserved at once, because collecting garbage half-way would free rows that nothing links to yet.
        self._reserve(len(heads) * self._stack)
        self._set_aside(heads[heads >= self._num_envs] % self._size, link_from_step=True)
        slots = heads % self._size
        if self._stack == 1:
            self._push(slots, states)
            return
        for row, slot in enumerate(slots):
            frames = [array[row] for array in states[: len(self._leaves)]]
            # Frames that pad the start of an episode repeat, so one that links to itself serves for all.
            oldest = 0
            while oldest + 1 < self._stack and all(f[oldest + 1].tobytes() == f[0].tobytes() for f in frames):
                oldest += 1
            self.previous[slot] = slot
            for age in range(oldest, self._stack - 1):
                for column, frame in zip(self.columns, frames, strict=False):
                    column.push(slots[row : row + 1], frame[age])
                (address,) = self._set_aside(slots[row : row + 1], link_from_step=False)
                if age == oldest:
                    self.previous[address] = address
                self.previous[slot] = address
        self._push(slots, states)

    def advance(self, envs: Array | slice, slots: Array | int, next_states: list[Array]) -> None:
        """Writes the frames that the newest steps led to, at `slots`."""
        self._push(slots, next_states)
        for expected, actual in zip(self._expected, next_states, strict=True):
            expected[envs] = actual
        if self._stack > 1:
            rows = slots if isinstance(slots, np.ndarray) else np.arange(slots, slots + self._num_envs)
            self.previous[rows] = (rows - self._num_envs) % self._size

    def advance_span(self, heads: Array, states: list[Array], next_states: list[Array], span: Array, run: Run) -> None:
        """Ends the span at the first jump, and advances up to there. The arrays are bytes, as [steps, envs, bytes]."""
        expected = [as_bytes(array) for array in self._expected]
        for *pair, own in zip(states, next_states, expected, strict=True):
            run(kernels.stop_at_jump, *(array.reshape(len(array), -1) for array in pair), own, span)
        for column, array, own in zip(self.columns, next_states, expected, strict=True):
            run(kernels.push_steps, column.buf, heads, 1, array, span)
            run(kernels.push_steps, own.reshape(self._num_envs, -1), heads, 0, array, span)

    def advance_many(self, slot: int, next_states: list[Array]) -> None:
        """For one env: the frames that several steps in a row led to, from `slot` on."""
        slots = slot + np.arange(len(next_states[0]))
        self._push(slot, next_states)
        if self._stack > 1:
            self.previous[slots] = slots - 1
        self.advance(slice(None), slots[-1:], [array[-1:] for array in next_states])

    def read(self, addresses: Array, out: list[Array], run: Run = DIRECTLY) -> None:
        """Fills the flat bytes of one array for each column, or for each of the first few."""
        stacks = addresses
        if self._stack > 1:
            stacks = np.empty(len(addresses) * self._stack, np.int64)
            run(kernels.follow_stacks, self.previous, addresses, stacks.reshape(-1, self._stack))
        for position, column in enumerate(self.columns[: len(out)]):
            column.sample_into(stacks if position < len(self._leaves) else addresses, out[position], run)

    def column_at(self, key: str) -> BatchBase:
        """The column of one entry of a `Dict` observation."""
        return self.columns[[path for path, _, _ in self._leaves].index((key,))]

    def pool_rows_behind(self, slots: Array) -> Array:
        """The addresses in the pool that these slots lead to, by their next frames or their stacks."""
        return self._follow(self._next_frames[slots], self.previous[slots] if self._stack > 1 else slots[:0])

    def state_dict(self, filled: int) -> dict[str, Any]:
        return {
            "mask_size": self.mask_size,
            "ring": [column.buf[:filled] for column in self.columns],
            "pool": [column.spare for column in self.columns],
            "expected": self._expected,
            "previous": [self.previous[: min(filled, self._size)], self.previous[self._size :]],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["mask_size"] and not self.mask_size:
            self.add_masks(state["mask_size"])
        for column, ring, pool in zip(self.columns, state["ring"], state["pool"], strict=True):
            column.load(ring)
            column.spare = np.array(pool)
        self._expected = [np.array(array) for array in state["expected"]]
        if self._stack > 1:
            in_ring, in_pool = state["previous"]
            self.previous = np.concatenate([in_ring, np.zeros(self._size - len(in_ring), np.int32), in_pool])
        self._free = []

    def add_masks(self, size: int) -> None:
        self.mask_size = size
        self.columns.append(MaskBatch(self._size, size))
        self._expected.append(np.zeros((self._num_envs, size), np.bool_))

    def _push(self, slots: Array | int, arrays: list[Array]) -> None:
        for position, (column, array) in enumerate(zip(self.columns, arrays, strict=True)):
            column.push(slots, array[:, -1] if self._stack > 1 and position < len(self._leaves) else array)

    def _set_aside(self, slots: Array, link_from_step: bool) -> Array:
        addresses = np.array([self._free.pop() for _ in slots], np.int64)
        for column in self.columns:
            column.spare[addresses - self._size] = column.buf[slots]
        if self._stack > 1:
            self.previous[addresses] = self.previous[slots]
        if link_from_step:
            self._next_frames[slots - self._num_envs] = addresses
        return addresses

    def _follow(self, *starts: Array) -> Array:
        reached = []
        for links in starts:
            for _ in range(self._stack):
                reached.append(links := links[links >= self._size])
                links = self.previous[links] if self._stack > 1 else links
        return np.concatenate(reached, dtype=np.int64)

    def _reserve(self, count: int) -> None:
        """Frees the pool rows that nothing links to, and grows the pool if that leaves too few."""
        if len(self._free) >= count:
            return
        pool_size = len(self.columns[0].spare)
        used = np.zeros(pool_size, np.bool_)
        used[self._follow(self._next_frames, self.previous[: self._size]) - self._size] = True
        # Room to spare makes this scan of the ring rare.
        wanted = int(used.sum() * 1.125) + count + self._size // 512
        if wanted > pool_size:
            for column in self.columns:
                column.spare = np.pad(column.spare, ((0, wanted - pool_size), (0, 0)))
            if self._stack > 1:
                self.previous = np.concatenate([self.previous, np.zeros(wanted - pool_size, np.int32)])
            used = np.concatenate([used, np.zeros(wanted - pool_size, np.bool_)])
        self._free = (np.flatnonzero(~used)[::-1] + self._size).tolist()
