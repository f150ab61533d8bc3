"""When things happen in a run. The builder makes these values from the budget, and the loop only asks them."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self, TypeAlias

from rltrain.config.schema import Config
from rltrain.training.learner import Learner
from rltrain.training.sources import ExperienceSource

Clock: TypeAlias = Callable[[], float]

_LEAST_SECONDS, _WAIT_RATIO = 30.0, 60


class StoppingRule(Protocol):
    """A `Budget` is one. The loop asks anew in each round, so a rule may decide late."""

    @property
    def length(self) -> float:
        """The step of the final evaluation."""

    def is_met(self, step: int, score: float | None) -> bool:
        """Whether the run ends with the evaluation that has just given `score`."""


@dataclass(frozen=True)
class Period:
    """Due at each multiple of `every` on its clock, or with `None`, never."""

    clock: Clock
    every: float | None

    def due_after(self, reading: float, seconds_taken: float = 0.0) -> float:
        """The next reading at which it is due, if it was last done at `reading`."""
        return (reading // self.every + 1) * self.every if self.every else math.inf


class WallClockPeriod(Period):
    """Waits at least `every` seconds, and long enough that what it times takes under 2% of the run."""

    def due_after(self, reading: float, seconds_taken: float = 0.0) -> float:
        return reading + max(self.every or 0, _WAIT_RATIO * seconds_taken)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    step: Callable[[], int]
    """The run's clock, which curves are drawn over. It counts `unit`s."""
    unit: str
    progress: Clock
    """From 0 to 1. The agent's own schedules read it."""
    stop: StoppingRule
    logs: Period
    evaluations: Period
    checkpoints: Period
    data_updates: int
    """Updates on a data set alone, before the first env step."""
    random_steps: int
    """Env steps of random play, before the agent acts."""

    @classmethod
    def of(cls, config: Config, source: ExperienceSource, learner: Learner, progress_when_extended: float) -> Self:
        budget, settings, data_updates = config.budget, config.trainer, config.data.updates or 0
        step: Callable[[], int] = (lambda: learner.updates) if budget.is_offline else (lambda: source.env_steps)
        end, afterwards = budget.schedule_length, progress_when_extended if budget.is_extended else 1.0
        every = settings.checkpoint_every
        return cls(
            step=step,
            unit=budget.unit,
            progress=lambda: now / end if (now := step()) <= end else afterwards,
            stop=budget,
            logs=Period(step, settings.log_every),
            evaluations=Period(step, settings.eval_every),
            checkpoints=WallClockPeriod(time.perf_counter, _LEAST_SECONDS) if every == "auto" else Period(step, every),
            data_updates=data_updates,
            random_steps=0 if settings.init_from or data_updates else settings.learning_starts or 0,
        )
