"""Evaluation under limits. At a run's end, a search first fits the policy to them.

The search plays episodes of its own, so that the verdict comes from episodes that have decided nothing.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from rltrain.report.limits import Measurement, excess
from rltrain.training.deadline import Deadline
from rltrain.training.evaluation import Evaluator, episode_quotas, own_randomness, play_until
from rltrain.training.limit_search import STEPS_IN_ALL, VERDICT_SHARE, OffsetSearch, Play, most_steps
from rltrain.training.multipliers import Multipliers
from rltrain.training.played import measured
from rltrain.training.schedule import Schedule
from rltrain.utils.seeding import derive_seed
from rltrain.utils.trees import Array

log = logging.getLogger(__name__)

_LEAST_EPISODES = 4
# The most of `trainer.max_time` that is kept for the search and the verdict: by default, if the limits have room to
# spare, and if `trainer.verdict_steps` is set.
_TIME_SHARE, _TIME_SHARE_WITH_ROOM, _TIME_SHARE_IF_ASKED = 0.28, 0.1, 0.6
# A search that takes too long leaves the verdict fewer episodes than its margin needs.
_SLACK = 1.3


class _PausedError(Exception):
    pass


class LimitEvaluator:
    def __init__(
        self, evaluator: Evaluator, multipliers: Multipliers, schedule: Schedule, verdict_steps: int | None, seed: int
    ) -> None:
        self.evaluator, self._multipliers, self._schedule = evaluator, multipliers, schedule
        self._verdict_steps, self._seed = verdict_steps, seed
        self.deadline: Deadline | None = None

    def score(self, progress: float, pause: Callable[[], bool]) -> dict[str, Any] | None:
        """Calls `judge`, after a search if the run is at its end. If it fails or is paused, the policy stays as it was."""
        before, scores = self._multipliers.offsets, None
        try:
            with contextlib.suppress(_PausedError):
                if is_final := self._schedule.step() >= self._schedule.plan.length:
                    log.info(
                        "Training has ended. Playing more episodes, to fit the policy to its limits and to judge it."
                    )
                steps = max(int(min(self._steps(), self._steps_in_time() / _SLACK / STEPS_IN_ALL)), 1)
                retrying = self.evaluator.limit.retrying
                episodes = retrying(lambda: self._search(progress, pause, steps)) if is_final else None
                if (scores := self.judge(progress, pause, episodes)) and is_final and steps < self._steps():
                    scores["verdict_steps"] = steps
        finally:
            if not scores:
                self._multipliers.offsets = before
        return scores

    def judge(self, progress: float, pause: Callable[[], bool], episodes: int | None) -> dict[str, Any] | None:
        """As `Evaluator.score`, with `limit_excess`. `episodes` is the number that a search has settled on, if any."""
        self.evaluator.limits = self._multipliers.statistics.informed_limits()
        if not (scores := self.evaluator.score(progress, pause, episodes=episodes)):
            return None
        scores |= {"limit_excess": excess(scores["limits"]), "verdict_episodes": episodes}
        if scores["limit_excess"] or episodes:
            return scores
        # Of a run's many evaluations near a bound, one will pass by luck, and would then count as its best policy.
        with contextlib.suppress(_PausedError), self._playing(progress, pause) as play:
            again = self.evaluator.limit.retrying(lambda: play(self._multipliers.offsets, scores["episodes"]))
            return scores | {"limit_excess": excess({own.limit.key: own.verdict(was_cut=False) for own in again})}
        return None

    def final_seconds(self) -> float:
        """The time to reserve for the search and the verdict, if the run ended now. They adapt to the time they get."""
        assert self.deadline
        share = _TIME_SHARE_WITH_ROOM if self._multipliers.has_room else _TIME_SHARE
        seconds = (_TIME_SHARE_IF_ASKED if self._verdict_steps else share) * self.deadline.seconds_in_all
        steps = min(_SLACK * self._steps(), seconds / self._seconds_per_step() / STEPS_IN_ALL)
        length, envs = self._multipliers.statistics.length, self.evaluator.envs.num_envs
        return self._seconds_per_step() * most_steps(steps, length, envs)

    def has_time_for(self, steps: float) -> bool:
        return steps <= self._steps_in_time()

    def _steps(self) -> int:
        return self._verdict_steps or round(VERDICT_SHARE * self._schedule.step())

    def _seconds_per_step(self) -> float:
        assert self.deadline
        return self.evaluator.seconds_per_step or self.deadline.seconds_per_step() or 1e-9

    def _steps_in_time(self) -> float:
        return self.deadline.seconds_to_play() / self._seconds_per_step() if self.deadline else math.inf

    def _search(self, progress: float, pause: Callable[[], bool], steps: int) -> int:
        """Sets the policy's offsets, and returns how many episodes its verdict is to have."""
        evaluator, multipliers = self.evaluator, self._multipliers
        with self._playing(progress, pause) as play:
            limits, envs = multipliers.statistics.informed_limits(), evaluator.envs.num_envs
            least, started = max(evaluator.episodes, 2 * envs, _LEAST_EPISODES), time.perf_counter()
            search = OffsetSearch(limits, play, envs, steps, least)
            multipliers.offsets, episodes = search.run(multipliers.training_offsets)
        # The search is the longer measurement, but an evaluation's steps take a little more time than its own.
        pace = (time.perf_counter() - started) / search.steps()
        evaluator.seconds_per_step = min(max(evaluator.seconds_per_step, pace), _SLACK * pace)
        if (affordable := self._steps_in_time() / search.probes[-1].lengths.mean()) < math.inf:
            # A run that the clock ends spends what is left on more episodes, which narrow the bound.
            is_filled = self._schedule.plan.stop_reason == "time"
            episodes = max(int(affordable if is_filled else min(episodes, affordable)), least)
        return episodes

    @contextlib.contextmanager
    def _playing(self, progress: float, pause: Callable[[], bool]) -> Iterator[Play]:
        evaluator, limits = self.evaluator, self._multipliers.statistics.informed_limits()
        seed = derive_seed(self._seed, "limits", self._schedule.step())
        with evaluator.envs.use(check=False) as core, own_randomness(seed):
            controller, core.episodes.seed = evaluator.player(progress), seed

            def play(offsets: Array, count: int) -> list[Measurement]:
                self._multipliers.offsets, quotas = offsets, episode_quotas(count, core.num_envs)
                core.episodes.seed = derive_seed(core.episodes.seed)
                core.rewind()
                core.drain_info()
                if not play_until(core, controller, quotas, evaluator.limit, None, pause):
                    raise _PausedError
                return measured(limits, [e for e in core.drain_episodes() if e.number < quotas[e.env]])

            yield play
