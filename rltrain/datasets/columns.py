"""Logged arrays that are read some rows at a time, and summaries of their values."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from rltrain.utils.trees import Array

_CHUNK_BYTES, _MOST_ROWS = 2_000_000, 20_000
# Relative differences below this are rounding errors of float64, and carry no information.
_FLOAT64_NOISE = 1e-13


class Column(Protocol):
    """An array with a row for each step."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def chunks(self, rows: int) -> Iterator[Array]: ...


class ArrayColumn:
    def __init__(self, array: Array) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def chunks(self, rows: int) -> Iterator[Array]:
        return (self._array[start : start + rows] for start in range(0, len(self._array), rows))


def chunk_rows(column: Column) -> int:
    row_bytes = math.prod(column.shape[1:]) * column.dtype.itemsize
    return min(max(1, _CHUNK_BYTES // max(1, row_bytes)), _MOST_ROWS)


def chunks_of(column: Column) -> Iterator[Array]:
    return column.chunks(chunk_rows(column))


def read_flat(column: Column) -> Array:
    """A whole column that has one number in each row."""
    return np.concatenate([chunk.reshape(-1) for chunk in chunks_of(column)])


def read_rows(column: Column, rows: Array) -> Array:
    """These rows, each flattened, as float64. It reads no further than the last of them."""
    found, start = np.zeros((*rows.shape, math.prod(column.shape[1:]))), 0
    for chunk in chunks_of(column):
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

    def is_blurred_by_float32(self, tolerance: float) -> Array:
        """For each position, whether rounding moves a value by more than `tolerance` times the range."""
        spread = self.high - self.low
        varies = spread > (0 if self.are_whole else _FLOAT64_NOISE * np.abs(self.high))
        return np.asarray(varies & (self._error > tolerance * spread))


def fits_float32(dtype: np.dtype[Any]) -> bool:
    return np.can_cast(dtype, np.float32)


def is_one_hot(rows: Array) -> Array:
    return np.asarray(((rows == 1).sum(axis=1) == 1) & ((rows != 0).sum(axis=1) == 1))
