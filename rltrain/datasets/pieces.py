"""The form in which every file format hands over its steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array, Tree

KEY = "data.source"


@dataclass(frozen=True, kw_only=True)
class Piece:
    """Logged transitions in the env's own units, with a row for each. They may span several episodes."""

    rows: Array
    """Each row's number in the whole data set."""
    episodes: Array
    steps: Array
    """Each row's number within its episode."""
    observations: Tree
    next_observations: Tree
    actions: Tree
    rewards: Array
    terminated: Array
    truncated: Array
    """Where neither flag is set, the next row continues from this one, even if it is in the next piece."""
    masks: Tree = None
    """Only in a piece that is one episode. The mask of its final observation is optional."""

    def fault(self, row: int, problem: str, steps_ahead: int = 0) -> SettingError:
        return fault_at(int(self.episodes[row]), int(self.steps[row]) + steps_ahead, problem)


class DataSet(Protocol):
    lengths: Array
    """Of each episode."""
    has_masks: bool
    is_shuffled: bool
    declared: EnvSpec | None
    """The spaces that the file states, if it does."""

    def spec(self, action_bounds: list[float] | None) -> EnvSpec:
        """For a run with no env."""

    def pieces(self) -> Iterator[Piece]: ...


def fault_at(episode: int, step: int, problem: str) -> SettingError:
    return SettingError(KEY, f"episode {episode}, step {step}: {problem}. Places count from 0.")
