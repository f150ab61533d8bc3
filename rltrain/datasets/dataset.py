"""What every file format supplies: its episodes' lengths, and its arrays and transitions some rows at a time."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array, Tree

KEY = "data.source"
_CHUNK_BYTES, _MOST_ROWS = 2_000_000, 20_000
# Relative differences below this are rounding errors of float64, and carry no information.
_FLOAT64_NOISE = 1e-13


class DataSet(ABC):
    lengths: Array
    """The number of rows in each episode."""
    has_masks = is_shuffled = False
    declared: EnvSpec | None = None
    """The spaces that the file states, if it does."""
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()

    @abstractmethod
    def spec(self, action_bounds: list[float] | None) -> EnvSpec:
        """The spaces for a run with no env."""

    @abstractmethod
    def chunks(self) -> Iterator["Transitions"]: ...

    def report(self) -> None:  # noqa: B027
        """Logs how the file was understood, where that took any judgement."""

    def fault(self, row: int, steps_ahead: int, problem: str) -> SettingError:
        episode, step = self.locate(np.asarray(row))
        return fault_at(int(episode), int(step) + steps_ahead, problem)

    @cached_property
    def starts(self) -> Array:
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    def locate(self, rows: Array) -> tuple[Array, Array]:
        """Each row's episode, and its step within that episode."""
        episodes = self.starts.searchsorted(rows, "right") - 1
        return episodes, rows - self.starts[episodes]


@dataclass(frozen=True, kw_only=True)
class Transitions:
    """Logged transitions in the env's own units, with a row for each. They may span several episodes."""

    source: DataSet
    rows: Array
    """Each row's number in the whole data set."""
    observations: Tree
    next_observations: Tree
    actions: Tree
    rewards: Array
    terminated: Array
    truncated: Array
    """Where neither flag is set, the next row continues from this one, even if it is in the next chunk."""
    masks: Tree = None
    """It may have one more row, for the state after the last transition."""

    def fault(self, index: int, problem: str, steps_ahead: int = 0) -> SettingError:
        return self.source.fault(int(self.rows[index]), steps_ahead, problem)

    def refuse(self, is_bad: Array, problem: Callable[[int], str], steps_ahead: int = 0) -> None:
        """Raises for the first row in which any entry is bad. `problem` describes the row of that index."""
        if is_bad.any():
            index = int(is_bad.reshape(len(is_bad), -1).any(axis=1).argmax())
            raise self.fault(index, problem(index), steps_ahead)


def fault_at(episode: int, step: int, problem: str) -> SettingError:
    return SettingError(KEY, f"episode {episode}, step {step}: {problem}. Both count from 0.")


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
