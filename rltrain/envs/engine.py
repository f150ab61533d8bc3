"""The protocol behind which every kind of env sits."""

import enum
import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rltrain.base.trees import Array, Tree
from rltrain.data.env_output import BatchOutMinimalBuffers
from rltrain.data.spaces import EnvSpec


class EngineStatus(enum.IntEnum):
    """rltrain's own codes. Those below 128 are left to engines."""

    OK = 0
    RAISED = 128
    DIED = 129
    HUNG = 130
    BAD_OUTPUT = 131
    LOST = 132
    """The env was sound, but shared a worker with one that was not."""
    STARTED = 254
    """A vector env spent this step on its autoreset: the row holds a first observation and no transition."""
    PENDING = 255
    """Not stepped yet. It tells a pool which env a silent worker is stuck in."""


@dataclass(frozen=True)
class Fault:
    row: int
    status: EngineStatus
    detail: str


class BadOutputError(Exception):
    """An env returned something that its spaces do not allow."""


class Engine(ABC):
    """Steps N envs in lockstep into `BatchOutMinimalBuffers`.

    An engine never resets by itself and never raises for an env's failure. It writes every row's
    `engine_status` and returns the faults; the sampler decides whether to go on.
    """

    spec: EnvSpec
    num_envs: int

    @abstractmethod
    def step(self, actions: Tree, out: BatchOutMinimalBuffers) -> Sequence[Fault]: ...

    @abstractmethod
    def reset(self, rows: Sequence[int], seeds: Sequence[int], out: BatchOutMinimalBuffers) -> Sequence[Fault]:
        """Starts an episode in each of `rows`, and rebuilds any of these envs that failed."""

    def has_masks(self) -> bool:
        """Asked after the first reset."""
        return False

    def wraps_rewards(self) -> bool:
        """Whether an episode's score must be asked of `raw_score`, and is not the sum of its rewards."""
        return False

    def raw_score(self, row: int) -> float:
        raise NotImplementedError

    def has_unsaved_randomness(self) -> bool:
        """Whether envs have drawn from a global generator in a way that a checkpoint cannot repeat."""
        return False

    def is_replayable(self) -> bool:
        """Whether any row can be reset to a seed at any time."""
        return True

    def drain_info(self) -> "InfoTotals":
        """The numbers that envs have put in `info` since the last call."""
        return InfoTotals()

    def heuristic_actions(self) -> Array | None:
        """The moves of a game engine's own player, if it has one."""
        return None

    def render(self) -> Any:
        """A picture of the first env, if it can draw one."""
        return None

    @abstractmethod
    def mark_broken(self, row: int) -> None:
        """The sampler found this env's output unusable, so its next reset must rebuild it."""

    def abandon(self) -> None:  # noqa: B027
        """Called from another thread when a step hangs. If the step ever returns, it must write nothing."""

    def close(self) -> None:  # noqa: B027
        """Releases the envs."""


class EngineBuilder(ABC):
    """Builds an engine of any size. Each worker calls it for its own share of the envs."""

    @abstractmethod
    def build_engine(self, rows: range, timeout_seconds: float | None) -> Engine: ...


class InfoTotals(dict[str, list[float]]):
    """The sum and count of each number in envs' `info`, by its tag."""

    def add(self, tag: str, total: float, count: float = 1) -> None:
        entry = self.setdefault(tag, [0.0, 0])
        entry[0] += total
        entry[1] += count

    def add_totals(self, others: "InfoTotals") -> None:
        for tag, (total, count) in others.items():
            self.add(tag, total, count)

    def add_info(self, prefix: str, info: Mapping[Any, Any]) -> None:
        for key, value in info.items():
            if isinstance(value, float | int | np.bool_ | numbers.Real):
                self.add(f"{prefix}/{key}", float(value))
            elif isinstance(value, dict):
                self.add_info(f"{prefix}/{key}", value)
