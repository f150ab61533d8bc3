"""Logged arrays that are read some rows at a time, and summaries of their values."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rltrain.utils.trees import Array

_CHUNK_BYTES, _MOST_ROWS = 2_000_000, 20_000
# Relative differences below this are rounding errors of float64, and carry no information.
_FLOAT64_NOISE = 1e-13


class Column:
    """An array with a row for each step, which need not fit in memory. `read` yields it so many rows at a time."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], read: Callable[[int], Iterator[Array]]) -> None:
        self.shape, self.dtype, self._read, self.width = shape, dtype, read, math.prod(shape[1:])
        self.chunk_rows = min(max(1, _CHUNK_BYTES // max(1, self.width * dtype.itemsize)), _MOST_ROWS)

    @classmethod
    def of(cls, array: Array) -> "Column":
        return cls(array.shape, array.dtype, lambda rows: (array[at : at + rows] for at in range(0, len(array), rows)))

    def chunks(self, rows: int | None = None) -> Iterator[Array]:
        return self._read(rows or self.chunk_rows)

    def overlapping_chunks(self, rows: int) -> Iterator[Array]:
        """Each chunk with the row that follows it. The last chunk repeats its own last row."""
        for chunk, later in itertools.pairwise(itertools.chain(self.chunks(rows), [np.zeros(0)])):
            yield np.concatenate([chunk, later[:1] if len(later) else chunk[-1:]])

    def flat(self) -> Array:
        return np.concatenate([chunk.reshape(-1) for chunk in self.chunks()])

    def take(self, rows: Array) -> Array:
        """These rows, each flattened, as float64. It reads no further than the last of them."""
        found, start = np.zeros((*rows.shape, self.width)), 0
        for chunk in self.chunks():
            is_here = (start <= rows) & (rows < start + len(chunk))
            found[is_here] = chunk.reshape(len(chunk), -1)[rows[is_here] - start]
            if (start := start + len(chunk)) > rows.max(initial=0):
                break
        return found


class ValueRange:
    """The least and greatest value in each position of a row, and the largest error of rounding it to float32."""

    def __init__(self, chunks: Iterable[Array] = ()) -> None:
        self.low, self.high, self._error = np.array(np.inf), np.array(-np.inf), np.array(0.0)
        self.are_whole = True
        for chunk in chunks:
            self.add(chunk)

    def add(self, chunk: Array) -> None:
        # Values that are not finite are refused later, where their place is known.
        values = np.nan_to_num(chunk.astype(np.float64), posinf=0, neginf=0)
        self.low, self.high = np.minimum(self.low, values.min(axis=0)), np.maximum(self.high, values.max(axis=0))
        self.are_whole = self.are_whole and bool((values == values.round()).all())
        with np.errstate(over="ignore"):
            self._error = np.maximum(self._error, np.abs(values.astype(np.float32) - values).max(axis=0))

    def loses_precision(self, tolerance: float) -> Array:
        """For each position, whether rounding to float32 moves a value by more than `tolerance` times the range."""
        spread = self.high - self.low
        varies = spread > (0 if self.are_whole else _FLOAT64_NOISE * np.abs(self.high))
        return np.asarray(varies & (self._error > tolerance * spread))


def is_one_hot(rows: Array) -> Array:
    return np.asarray(((rows == 1).sum(axis=1) == 1) & ((rows != 0).sum(axis=1) == 1))
