"""A run's budget. Lengths are in env steps, or for an *offline* run, which takes none, in updates."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, Self, TypeAlias

from rltrain.utils.durations import as_duration, seconds_in
from rltrain.utils.errors import SettingError

UNLIMITED = 10**12
CEILING = 1_000_000
"""The most steps that `trainer.total_steps=auto` takes."""
OPEN_STEPS, _OPEN_ROUNDS = 20_000, 20
"""A run with no fixed length gets the settings of a run of this many steps, or with `auto` this many rounds if that is more."""

ScheduleEnds: TypeAlias = Sequence[tuple[int, int]]
"""Pairs of a step, and the end that the schedules head for from that step on."""


@dataclass(frozen=True)
class Budget:
    """How long a run may train, and how long its schedules are as it starts. Both are counted in `unit`."""

    length: int
    """If the `rule` is not `fixed`, this is only an upper bound."""
    schedule_length: int
    """With a fixed rule, it differs from `length` if the user set it, and while a search gives a trial only a part of its budget."""
    is_offline: bool
    target_return: float | None
    rule: Literal["fixed", "plateau", "time"] = "fixed"
    """What decides the length. `max_seconds` may cut the other two short."""
    max_seconds: float | None = None
    schedule_ends: ScheduleEnds = ()

    @classmethod
    def of(cls, trainer: Mapping[str, Any], data_updates: int | None, round_steps: int) -> Self:
        """From the `trainer` section."""
        total, target = trainer["total_steps"], trainer["stop_at_return"]
        asked, ends = data_updates if total == 0 else total, read_ends(trainer.get("schedule_ends"))
        given = ends[0][1] if ends else trainer["schedule_steps"]
        seconds = None if trainer.get("max_time") is None else seconds_in("trainer.max_time", trainer["max_time"])
        if asked == "auto":
            schedule = int(given or max(OPEN_STEPS, _OPEN_ROUNDS * round_steps))
            return cls(max(CEILING, 2 * schedule), schedule, False, target, "plateau", seconds, ends)
        if asked is None and seconds:
            return cls(UNLIMITED, int(given or UNLIMITED), total == 0, target, "time", seconds, ends)
        return cls(int(asked or 0), int(given or asked or 0), total == 0, target, "fixed", seconds, ends)

    @classmethod
    def stored(cls, config: Mapping[str, Any]) -> Self:
        """From a config as a run folder or a sweep's manifest holds it."""
        round_steps = config["sampler"]["num_envs"] * config["sampler"]["steps_per_collect"]
        return cls.of(config["trainer"], config["data"]["updates"], round_steps)

    @property
    def unit(self) -> str:
        return "update" if self.is_offline else "step"

    @property
    def key(self) -> str:
        """The setting that holds `length`."""
        return "data.updates" if self.is_offline else "trainer.total_steps"

    @property
    def settings(self) -> dict[str, Any]:
        """The rule as config keys. Runs that share these have the same budget, whatever steps they took."""
        length = {"fixed": self.length, "plateau": "auto", "time": None}[self.rule]
        return {self.key: length, "trainer.max_time": self.max_seconds and as_duration(self.max_seconds)}

    @property
    def nominal_length(self) -> int:
        """The length from which settings such as the warm-up are derived."""
        return OPEN_STEPS if self.schedule_length == UNLIMITED else self.schedule_length

    @property
    def is_known(self) -> bool:
        """Whether the run's length is known before it starts."""
        return self.rule == "fixed" and not self.max_seconds

    @property
    def is_partial(self) -> bool:
        return self.length < self.schedule_length and not self.schedule_ends

    @property
    def outlasts_schedules(self) -> bool:
        return self.length > self.schedule_length and self.rule == "fixed" and not self.schedule_ends

    def shortest(self, step: int, was_extended: bool = False) -> int:
        """The least `length` with which a run at `step` may be resumed. Only an extension can be taken back."""
        if was_extended or not self.is_known:
            return min(self.length, max(step, 1))
        return min(self.length, max(step, self.schedule_length))

    def differs_from(self, other: Self) -> bool:
        return (self.settings, self.schedule_ends) != (other.settings, other.schedule_ends)

    def covers_time_of(self, other: Self) -> bool:
        """Whether it has the same rule, and at least as much time."""
        return self.rule == other.rule and (self.max_seconds or math.inf) >= (other.max_seconds or math.inf)

    def has_reached_target(self, score: float | None) -> bool:
        return self.target_return is not None and score is not None and score >= self.target_return

    def __str__(self) -> str:
        steps, time = f"{self.length:,} {self.unit}s", as_duration(self.max_seconds or 0)
        if self.rule == "time":
            return time
        if self.rule == "plateau":
            return f"as long as the score improves, up to {steps}" + (f" or {time}" if self.max_seconds else "")
        return f"{steps} or {time}, whichever comes first" if self.max_seconds else steps


def read_ends(text: str | None) -> ScheduleEnds:
    """`trainer.schedule_ends`, whose form needs no quotes in any shell."""
    if text is None:
        return ()
    pairs = [re.fullmatch(r"(\d{1,13}):(\d{1,13})", pair, re.ASCII) for pair in text.split("/")]
    ends = tuple((int(pair[1]), int(pair[2])) for pair in pairs if pair)
    is_ordered = all(a[0] < b[0] for a, b in pairwise(ends)) and all(step < end for step, end in ends)
    if len(ends) < len(pairs) or ends[0][0] or not is_ordered:
        form = "pairs of a step and a later end, in order from step 0, such as 0:30000/8000:12000"
        raise SettingError("trainer.schedule_ends", f"must be {form}, not {text!r}.")
    return ends


def ends_text(ends: ScheduleEnds) -> str:
    return "/".join(f"{step}:{end}" for step, end in ends)


def clock_of(saved: Mapping[str, Any]) -> tuple[int, str]:
    """How far a summary or a policy has come, and in what unit."""
    env_steps, updates = saved.get("env_steps", 0), saved.get("updates", 0)
    return (updates, "update") if updates and not env_steps else (env_steps, "step")


def position_of(saved: Mapping[str, Any]) -> str:
    return "{1} {0:,}".format(*clock_of(saved))


def length_of(saved: Mapping[str, Any]) -> str:
    return "{:,} {}s".format(*clock_of(saved))
