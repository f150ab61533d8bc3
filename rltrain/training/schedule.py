"""When things happen in a run. The builder makes these values from the budget, and the loop only asks them."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeAlias

from rltrain.config.schema import Config
from rltrain.training.learner import Learner
from rltrain.training.plan import Plan
from rltrain.training.sources import ExperienceSource

Clock: TypeAlias = Callable[[], float]

_LEAST_SECONDS, _WAIT_RATIO = 30.0, 60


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
    plan: Plan
    """The loop reads it anew in each round, since it may change."""
    logs: Period
    evaluations: Period
    checkpoints: Period
    warms_up_at_random: bool

    @classmethod
    def of(cls, config: Config, source: ExperienceSource, learner: Learner, progress_when_extended: float) -> Self:
        budget, settings, plan = config.budget, config.trainer, Plan(config, progress_when_extended)
        step: Callable[[], int] = (lambda: learner.updates) if budget.is_offline else (lambda: source.env_steps)
        every = settings.checkpoint_every
        return cls(
            step=step,
            unit=budget.unit,
            progress=lambda: plan.progress(step()),
            plan=plan,
            logs=Period(step, settings.log_every),
            evaluations=Period(step, settings.eval_every),
            checkpoints=WallClockPeriod(time.perf_counter, _LEAST_SECONDS) if every == "auto" else Period(step, every),
            warms_up_at_random=not (settings.init_from or plan.data_updates),
        )
