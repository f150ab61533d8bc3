"""The columns of the replay ring. Each owns the bytes that the kernels read, and what callers pass is checked here."""

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rltrain.replay import kernels
from rltrain.replay.compiling import DIRECTLY, Run
from rltrain.specs.actions import ActionLayout
from rltrain.specs.batch import action_tree, as_bytes, new_actions
from rltrain.specs.spaces import Space
from rltrain.utils.trees import Array, Tree, descend, leaves, walk


class BatchBase:
    """`n` rows of one shape and dtype, held as `m` bytes each in `buf`.

    Rows from `n` on live in `spare`, a side pool that can grow without the ring being copied.
    """

    def __init__(self, capacity: int, shape: Sequence[int] = (), dtype: Any = np.float32) -> None:
        self._rows = np.zeros((capacity, *shape), dtype)
        self.n, self.m = capacity, self._rows[0:1].nbytes
        self.buf = as_bytes(self._rows).reshape(self.n, self.m)
        self.spare = np.zeros((0, self.m), np.uint8)

    def push(self, i: int | Array, data: Any) -> None:
        """Writes the rows of `data` from row `i` on, wrapping at the end; or at each of the rows `i`."""
        if isinstance(i, np.ndarray):
            self._rows[i] = data
        elif i + len(data) <= self.n:
            self._rows[i : i + len(data)] = data
        else:
            self._rows[np.arange(i, i + len(data)) % self.n] = data

    def sample(self, indices: Any) -> Array:
        """The rows at `indices`."""
        indices = np.ascontiguousarray(indices, np.int64).reshape(-1)
        out = self.empty(len(indices))
        self.sample_into(indices, as_bytes(out))
        return out

    def sample_into(self, indices: Array, out: Array, run: Run = DIRECTLY) -> None:
        """As `sample`, from int64 indices into the flat bytes of an array like `empty`'s."""
        run(kernels.gather, self.buf, self.spare, indices, out)

    def begins(self, rows: Array) -> bool:
        """Whether what it would store of each of these rows is that row's first bytes."""
        return (rows.dtype, rows.shape[1:]) == (self._rows.dtype, self._rows.shape[1:])

    def empty(self, count: int) -> Array:
        return np.empty((count, *self._rows.shape[1:]), self._rows.dtype)

    def load(self, saved: Array) -> None:
        """Overwrites the first rows of `buf`."""
        if not (isinstance(saved, np.memmap) and isinstance(saved.base, mmap.mmap)):
            self.buf[: len(saved)] = saved
            return
        # Copying through a checkpoint's map would make the whole file resident, beside the ring.
        with open(str(saved.filename), "rb") as file:
            file.seek(saved.offset)
            file.readinto(self.buf[: len(saved)].reshape(saved.shape).data)


class ActBatch(BatchBase):
    """Actions. A discrete one takes the fewest bytes that hold it: one for up to 256 actions."""

    def __init__(self, capacity: int, action_space: Space) -> None:
        self._start: int | None = None
        self._space = action_space
        if isinstance(action_space, spaces.Discrete):
            self._start, self._count = int(action_space.start), int(action_space.n)
            super().__init__(capacity, (), np.min_scalar_type(self._count - 1))
        else:
            ActionLayout.of(action_space)  # Refuses a space that is no action space.
            row = new_actions(action_space, 1)
            super().__init__(capacity, row.shape[1:], row.dtype)

    def checked(self, actions: Any, count: int) -> Array:
        """`count` actions in the shape that `push` takes. Raises if they do not fit the space."""
        array = self._as_rows(actions)
        shape = (count, *self._rows.shape[1:])
        if array.shape != shape:
            if self._start is None or array.shape != (count, 1):
                raise ValueError(f"actions must have shape {shape}, not {array.shape}.")
            array = array[:, 0]
        if self._start is not None:
            allowed = range(self._start, self._start + self._count)
            for action in array.tolist():
                if action not in allowed:
                    raise ValueError(f"The action {action} is not one of {allowed.start} to {allowed.stop - 1}.")
        return array

    def push(self, i: int | Array, data: Any) -> None:
        rows = self._as_rows(data)
        super().push(i, rows - self._start if self._start else rows)

    def sample(self, indices: Any) -> Tree:
        rows = super().sample(indices)
        return action_tree(self._space, rows) if rows.dtype.names else rows

    def sample_into(self, indices: Array, out: Array, run: Run = DIRECTLY) -> None:
        if self._start is None:
            run(kernels.gather, self.buf, self.spare, indices, out)
        else:
            run(kernels.look_up, self._rows, indices, self._start, out.view(np.int64))

    def begins(self, rows: Array) -> bool:
        if self._start is None:
            return super().begins(rows)
        return not self._start and rows.dtype == "<i8" and rows.ndim == 1

    def empty(self, count: int) -> Array:
        return super().empty(count) if self._start is None else np.empty((count, 1), np.int64)

    def _as_rows(self, actions: Tree) -> Array:
        if not self._rows.dtype.names or isinstance(actions, np.ndarray):
            return np.asarray(actions)
        rows = self.empty(len(leaves(actions)[0]))
        for path, column in walk(action_tree(self._space, rows)):
            if np.shape(part := descend(actions, path)) != column.shape:
                raise ValueError(f"actions{list(path)} must have shape {column.shape}, not {np.shape(part)}.")
            column[:] = part
        return rows


class MaskBatch(BatchBase):
    """Legal-action masks, one bit for each action."""

    def __init__(self, capacity: int, size: int) -> None:
        self.size = size
        super().__init__(capacity, ((size + 7) // 8,), np.uint8)

    def push(self, i: int | Array, data: Any) -> None:
        super().push(i, np.packbits(data, axis=1))

    def sample_into(self, indices: Array, out: Array, run: Run = DIRECTLY) -> None:
        packed = super().empty(len(indices))
        super().sample_into(indices, as_bytes(packed), run)
        run(kernels.unpack_bits, packed, self.size, out)

    def begins(self, rows: Array) -> bool:
        return False

    def empty(self, count: int) -> Array:
        return np.empty((count, self.size), np.bool_)


def as_numbers(values: Array, run: Run) -> Array:
    """In a dtype that a kernel can read, which float16 is not."""
    if values.dtype != np.float16:
        return values
    table, wide = np.arange(2**16, dtype=np.uint16).view(np.float16), np.empty(values.shape, np.float32)
    run(kernels.look_up, table.astype(np.float32), values.view(np.uint16).reshape(-1), 0, wide.reshape(-1))
    return wide


def as_column(name: str, values: Any, dtype: Any, count: int) -> Array:
    column: Array = np.ascontiguousarray(values, dtype)
    if column.size != count:
        raise ValueError(f"{name} must have one value for each of the {count} envs, not shape {column.shape}.")
    return column if column.ndim == 1 else column.reshape(-1)


def as_flat(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)
    array: Array = np.asarray(values)
    return array if array.ndim == 1 else array.reshape(-1)


def checked_envs(env_ids: Any, num_envs: int) -> Array:
    envs = as_flat(env_ids)
    valid = not envs.size or (envs.dtype.kind in "iu" and envs.min() >= 0 and envs.max() < num_envs)
    if not valid or len(set(envs.tolist())) != len(envs):
        raise ValueError(f"env_ids must be different whole numbers from 0 to {num_envs - 1}, not {envs}.")
    return envs.astype(np.int64)
