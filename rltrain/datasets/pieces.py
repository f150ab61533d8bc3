"""What every kind of data set is read as."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from rltrain.base.errors import SettingError
from rltrain.base.trees import Array, Tree, tree_map
from rltrain.data.spaces import EnvSpec

KEY = "data.source"


@dataclass(frozen=True)
class Piece:
    """Consecutive steps of one episode, as they were saved. Observations and masks have one more row than the rest."""

    episode: int
    first_step: int
    observations: Tree
    actions: Tree
    rewards: Array
    masks: Tree
    ending: Literal["terminated", "truncated"] | None
    """With none, the episode goes on in the next piece."""

    def split(self, step: int) -> tuple["Piece", "Piece"]:
        """At one of its steps, as if a time limit had fallen there."""
        row = step - self.first_step
        return replace(self._rows(0, row), ending="truncated"), self._rows(row, len(self.rewards))

    def _rows(self, start: int, stop: int) -> "Piece":
        actions, rewards = tree_map(lambda column: column[start:stop], (self.actions, self.rewards))
        observations, masks = tree_map(lambda column: column[start : stop + 1], (self.observations, self.masks))
        return Piece(self.episode, self.first_step + start, observations, actions, rewards, masks, self.ending)


class DataSet(Protocol):
    lengths: Array
    """Of each episode."""
    has_masks: bool
    declared: EnvSpec | None
    """Its own word on its spaces."""

    def spec(self, action_bounds: list[float] | None) -> EnvSpec:
        """For a run with no env."""

    def pieces(self) -> Iterator[Piece]: ...


def fault_at(episode: int, step: int, problem: str) -> SettingError:
    return SettingError(KEY, f"episode {episode}, step {step}: {problem}. Both count from 0.")
