"""`trainer.total_steps=auto`: holds the schedules back while the score improves, and then winds the run down."""

import logging
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from rltrain.training.diagnosis import Diagnosis
from rltrain.training.plan import OPEN_PROGRESS, Plan
from rltrain.training.verdicts import Score, standard_errors_apart
from rltrain.utils.numbers import significant

log = logging.getLogger(__name__)

_CHECK_STEPS, _CHECK_GROWTH = 1000, 1.1
_WINDOW, _LEAST_EPISODES, _LEAST_EVALUATIONS = 0.25, 5, 3
_STANDARD_ERRORS, _LEAST_RISE = 2.0, 0.02
# As a multiple of the nominal length: no run winds down before this.
_EARLIEST = 1.2
# Few or noisy episodes can hide a rise. So before `_PATIENCE` nominal lengths, a plateau needs this many episodes in its
# level, and a standard error of at most this share of what the run has gained, which must not be luck.
_SURE_EPISODES, _SURE_ERROR, _PATIENCE = 15, 0.1, 10
# The best level and the lowest are both picked from many, so noise alone may put them this many standard errors apart.
_LUCK = 3.5
_WIND_DOWN = 1.5
# While the score improves, the schedules head for an end this many times as far away as the present step.
_FAR_END = 16


class Plateau:
    """A run's level is the mean of its last quarter. It has a plateau once that has not risen for half of the run.

    It reads the training episodes, which cost nothing and do not depend on how the run is evaluated. Evaluations stand
    in for them in a game, and while no episode has ended.
    """

    def __init__(self, plan: Plan, diagnosis: Diagnosis, is_game: bool, has_limits: bool = False) -> None:
        self._has_limits = has_limits
        self._plan, self._diagnosis, self._is_game = plan, diagnosis, is_game
        self._checked_step, self._lowest = 0, Score(0, math.inf)
        self._start = self._lowest
        """What the run has most surely gained on: its lowest level, or the mean of some number of its first scores."""
        self._best: Score | None = None
        """The level at the last rise. There is none until the run has learned something."""

    @property
    def next_check(self) -> float:
        if self._plan.state.reason != "steps":
            return math.inf
        later = max(_CHECK_GROWTH * self._checked_step, self._checked_step + _CHECK_STEPS)
        return later - later % _CHECK_STEPS

    def check(self, step: int) -> None:
        """Call once the episodes up to `step` have reached the diagnosis."""
        plan, self._checked_step = self._plan, step
        level = self._level() if step > 2 * plan.learning_starts else None
        if level and self._has_risen(level):
            self._best = level
        if self._best and level and level.step >= 2 * self._best.step and step >= self._earliest(level, self._best):
            plan.wind_down(step, min(round(_WIND_DOWN * step), plan.state.wanted_length), "plateau")
            log.info(
                "The score has stopped improving: the %s return has not risen clearly above %s since step %s. "
                "Winding down until step %s.", "training" if self._episodes() else "evaluation's",
                significant(self._best.mean), f"{self._best.step:,}", f"{plan.length:,}",
            )  # fmt: skip
        elif _WIND_DOWN * step >= plan.state.wanted_length:
            plan.wind_down(step, plan.state.wanted_length, "ceiling")
            log.info("Winding down, to end at the ceiling of %s steps: %s.", f"{plan.length:,}", self._verdict(level))
        elif level and self._diagnosis.has_no_signal:
            plan.aim_at(step, plan.state.wanted_length)
        elif plan.progress(step) < OPEN_PROGRESS and step < plan.budget.nominal_length * OPEN_PROGRESS:
            plan.aim_at(step, plan.budget.nominal_length)
        elif not _FAR_END / 2 * step < plan.state.wanted_end <= _FAR_END * step:
            plan.aim_at(step, _FAR_END * step)

    def outlook(self, step: int) -> str | None:
        """For the progress line, until the wind-down begins."""
        if self._plan.state.reason != "steps":
            return None
        if self._best:
            return f"flat for {max(step - self._best.step, 0):,} steps"
        return "no reward yet" if self._diagnosis.has_no_signal else "no gain yet"

    def state_dict(self) -> dict[str, Any]:
        levels = {"lowest": list(self._lowest), "start": list(self._start), "best": self._best and list(self._best)}
        return {"checked_step": self._checked_step} | levels

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._checked_step = self._plan.state.budget_changed_at or 0
        if state:
            self._checked_step, self._lowest = state["checked_step"], Score(*state["lowest"])
            self._start = Score(*state["start"])
            self._best = Score(*state["best"]) if state["best"] else None

    def _earliest(self, level: Score, best: Score) -> float:
        # Under limits, a run may well end with no more return than it began with.
        if not (self._has_gained(level) or self._has_limits):
            return math.inf
        is_precise = level.error <= _SURE_ERROR * (best.mean - self._lowest.mean)
        is_sure = level.episodes >= _SURE_EPISODES and is_precise and _sure_gain(self._start, best, level) > level.error
        return max(
            (_EARLIEST if is_sure else _PATIENCE) * self._plan.budget.nominal_length, 4 * self._plan.learning_starts
        )

    def _has_gained(self, level: Score | None) -> bool:
        return bool(level and self._best and any(_sure_gain(self._start, to, level) > 0 for to in (self._best, level)))

    def _verdict(self, level: Score | None) -> str:
        if self._best and self._has_gained(level):
            return f"the score last rose at step {self._best.step:,}"
        return "no reward was ever seen" if self._diagnosis.has_no_signal else "the score never rose clearly"

    def _episodes(self) -> list[Score]:
        return [] if self._is_game else self._diagnosis.episodes

    def _level(self) -> Score | None:
        """Also notes the start, and the lowest level so far, which may be that of the run's first scores."""
        episodes = self._episodes()
        scores: Sequence[Score] = episodes or self._diagnosis.evaluations
        least = _LEAST_EPISODES if episodes else _LEAST_EVALUATIONS
        if len(scores) < 2 * least:
            return None
        count = max(least, sum(score.step > (1 - _WINDOW) * scores[-1].step for score in scores))
        first, level = (Score.of(part[-1].step, [s.mean for s in part]) for part in (scores[:count], scores[-count:]))
        self._lowest = min(self._lowest, first, level, key=lambda score: score.mean)
        totals = list(enumerate(accumulate(score.mean for score in scores[:-count]), 1))[least - 1 :]
        starts = [self._start, self._lowest, *(Score(0, total / n, episodes=n) for n, total in totals)]
        self._start = max(starts, key=lambda start: _sure_gain(start, level, level))
        return level

    def _has_risen(self, level: Score) -> bool:
        best = self._best or Score(0, self._lowest.mean)
        # A cost is judged by its own size, and a score with a large constant in it by what the run has gained.
        scale = min(abs(best.mean), level.mean - self._lowest.mean)
        if self._has_limits and self._best and level.mean < best.mean:
            # The return falls while the policy learns to keep its limits, and later rises count from there.
            level, best, scale = best, level, min(abs(best.mean), best.mean - self._lowest.mean)
        return standard_errors_apart(level, best) > _STANDARD_ERRORS and level.mean - best.mean > _LEAST_RISE * scale


def _sure_gain(start: Score, later: Score, level: Score) -> float:
    """The gain beyond what luck explains.

    The noise is that of the present `level`, since one catastrophe in random play would otherwise hide any gain.
    """
    error = level.error * math.sqrt(level.episodes / later.episodes + level.episodes / start.episodes)
    return later.mean - start.mean - _LUCK * error
