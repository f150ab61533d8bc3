"""A run's length. It is in env steps, or for an *offline* run, which takes none, in updates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Budget:
    """How long a run trains, and how long its schedules are. Both are counted in `unit`."""

    length: int
    schedule_length: int
    """It differs from `length` once a run is extended, and while a search gives a trial only a part of its budget."""
    is_offline: bool
    target_return: float | None

    @classmethod
    def of(
        cls, total_steps: int, data_updates: int | None, schedule_steps: int | None, stop_at_return: float | None
    ) -> Self:
        length = int(total_steps or data_updates or 0)
        return cls(length, int(schedule_steps or length), not total_steps, stop_at_return)

    @classmethod
    def stored(cls, config: Mapping[str, Any]) -> Self:
        """From a config as a run folder or a sweep's manifest holds it."""
        trainer, updates = config["trainer"], config["data"]["updates"]
        return cls.of(trainer["total_steps"], updates, trainer["schedule_steps"], trainer["stop_at_return"])

    @property
    def unit(self) -> str:
        return "update" if self.is_offline else "step"

    @property
    def key(self) -> str:
        """The setting that holds `length`."""
        return "data.updates" if self.is_offline else "trainer.total_steps"

    @property
    def is_partial(self) -> bool:
        return self.length < self.schedule_length

    @property
    def is_extended(self) -> bool:
        return self.length > self.schedule_length

    def shortest(self, step: int) -> int:
        """The least `length` with which a run at `step` may be resumed: its schedules must be able to finish."""
        return min(self.length, max(step, self.schedule_length))

    def is_met(self, step: int, score: float | None) -> bool:
        """Whether a run ends with an evaluation that gave `score` at `step`."""
        target = self.target_return
        return step >= self.length or (target is not None and score is not None and score >= target)

    def __str__(self) -> str:
        return f"{self.length:,} {self.unit}s"


def clock_of(saved: Mapping[str, Any]) -> tuple[int, str]:
    """How far a summary or a policy has come, and in what unit."""
    env_steps, updates = saved.get("env_steps", 0), saved.get("updates", 0)
    return (updates, "update") if updates and not env_steps else (env_steps, "step")


def position_of(saved: Mapping[str, Any]) -> str:
    return "{1} {0:,}".format(*clock_of(saved))


def length_of(saved: Mapping[str, Any]) -> str:
    return "{:,} {}s".format(*clock_of(saved))
