"""What every file format supplies: its episodes' lengths, and its transitions some rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array, Tree

KEY = "data.source"


class DataSet(ABC):
    lengths: Array
    """The number of rows in each episode."""
    has_masks = is_shuffled = False
    declared: EnvSpec | None = None
    """The spaces that the file states, if it does."""

    @abstractmethod
    def spec(self, action_bounds: list[float] | None) -> EnvSpec:
        """The spaces for a run with no env."""

    @abstractmethod
    def chunks(self) -> Iterator["Transitions"]: ...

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
        episode, step = self.source.locate(self.rows[index])
        return fault_at(int(episode), int(step) + steps_ahead, problem)

    def refuse(self, is_bad: Array, problem: Callable[[int], str], steps_ahead: int = 0) -> None:
        """Raises for the first row in which any entry is bad. `problem` describes the row of that index."""
        if is_bad.any():
            index = int(is_bad.reshape(len(is_bad), -1).any(axis=1).argmax())
            raise self.fault(index, problem(index), steps_ahead)


def fault_at(episode: int, step: int, problem: str) -> SettingError:
    return SettingError(KEY, f"episode {episode}, step {step}: {problem}. Both count from 0.")
