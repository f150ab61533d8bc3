"""The protocol behind which every kind of env sits."""

import enum
import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

import numpy as np

from rltrain.envs.goals import GoalFunctions
from rltrain.envs.lasting_state import EnvState
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.trees import Array, Tree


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


@dataclass(frozen=True)
class Traits:
    """What an engine knows of its envs once they have been reset."""

    mask_source: str | None = None
    """Where they show their legal actions, if they do."""
    wraps_rewards: bool = False
    """Whether `inner_score` is to be had."""
    is_replayable: bool = True
    """Whether any row can be reset to a seed at any time."""
    unsaved_normalizer: str | None = None
    warnings: Sequence[str] = ()
    wrappers: Sequence[str] = ()
    """Those that change observations or actions, from the innermost out."""
    time_limit: int | None = None
    """The step at which a `TimeLimit` wrapper truncates an episode."""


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

    @abstractmethod
    def traits(self) -> Traits: ...

    def inner_score(self, row: int) -> float:
        """The episode's return beneath the user's wrappers."""
        raise NotImplementedError

    def has_unsaved_randomness(self) -> bool:
        """Whether envs have drawn from a global generator in a way that a checkpoint cannot repeat."""
        return False

    @abstractmethod
    def env_states(self) -> dict[int, EnvState]:
        """By row. Envs that are one object have one entry, under their first row."""

    @abstractmethod
    def reachable_states(self) -> dict[int, dict[str, str]]:
        """For the same rows, digests of all the state that the env's Python code can reach."""

    @abstractmethod
    def load_env_states(self, states: Mapping[int, list[Any] | None]) -> None:
        """Takes one of the lists in each of those entries."""

    def drain_info(self, row: int | None = None) -> "InfoTotals":
        """The numbers that one env, or all, have put in `info` since the last call."""
        return InfoTotals()

    def heuristic_actions(self) -> Array | None:
        """The moves of a game engine's own player, if it has one."""
        return None

    def goal_outcomes(self, achieved: Array, desired: Array) -> tuple[Array, Array | None]:
        """A goal env's reward for each pair of goals, and if it has a function for that, whether the episode ends."""
        return self._goal_functions(achieved, desired)

    def first_layers(self) -> list[Any]:
        """The first env's wrappers from the outermost in, and then that env."""
        return []

    @cached_property
    def _goal_functions(self) -> GoalFunctions:
        return GoalFunctions(self.first_layers)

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

    score: Literal["inner", "outer"] = "inner"
    """Whether an episode's score is taken beneath the wrappers, or above them."""

    def place(self, first_index: int, seed: int, is_evaluation: bool) -> None:  # noqa: B027
        """Says which of a run's envs it is about to build."""

    @abstractmethod
    def build_engine(self, rows: range, timeout_seconds: float | None) -> Engine: ...


class InfoTotals(dict[str, list[float]]):
    """The sum, count, minimum and maximum of each number in envs' `info`, by its tag."""

    latest: Mapping[Any, Any] | None = None
    """The last step's `info`, unless that step ended its episode."""

    def add(self, tag: str, value: float) -> None:
        self._merge(tag, value, 1, value, value)

    def add_totals(self, others: "InfoTotals") -> None:
        for tag, entry in others.items():
            self._merge(tag, *entry)

    def _merge(self, tag: str, total: float, count: float, low: float, high: float) -> None:
        entry = self.setdefault(tag, [0.0, 0, low, high])
        entry[0] += total
        entry[1] += count
        if low < entry[2]:
            entry[2] = low
        if high > entry[3]:
            entry[3] = high

    def add_info(self, prefix: str, info: Mapping[Any, Any]) -> None:
        for key, value in info.items():
            if isinstance(value, float | int):
                self.add(f"{prefix}/{key}", value)
            elif isinstance(value, Mapping):
                self.add_info(f"{prefix}/{key}", value)
            elif _is_one_number(value):
                self.add(f"{prefix}/{key}", float(value.item() if hasattr(value, "item") else value))

    def add_step(self, info: Mapping[Any, Any], is_final: bool) -> None:
        self.add_info("info", info)
        self.latest = None if is_final else info
        if is_final:
            self.add_info("final_info", info)

    def means(self) -> dict[str, float]:
        return {tag: total / count for tag, (total, count, _, _) in self.items() if count}


def drained(totals: list[InfoTotals], row: int | None) -> InfoTotals:
    """For an engine that keeps totals for each row. One row is drained when its episode has ended, or is cut."""
    merged = InfoTotals()
    for own in totals if row is None else [totals[row]]:
        merged.add_totals(own)
        if row is not None and own.latest:
            merged.add_info("final_info", own.latest)
        own.clear()
        own.latest = None
    return merged


def _is_one_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real | Decimal) or (hasattr(value, "numel") and value.numel() == 1)
