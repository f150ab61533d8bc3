"""Evaluation under limits. At a run's end, a search first fits the policy to them.

The search plays episodes of its own, so that the verdict comes from episodes that have decided nothing.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from rltrain.report.limits import Measurement, excess
from rltrain.training.evaluation import Evaluator, episode_quotas, own_randomness, play_until
from rltrain.training.limit_search import OffsetSearch, Play, most_steps
from rltrain.training.multipliers import Multipliers
from rltrain.training.schedule import Schedule
from rltrain.utils.seeding import derive_seed
from rltrain.utils.trees import Array

log = logging.getLogger(__name__)

_VERDICT_SHARE, _LEAST_EPISODES = 0.6, 4
# It ranks below a confirmed verdict, and above any that is not met.
_UNCONFIRMED = 1e-15


class _PausedError(Exception):
    pass


class LimitEvaluator:
    def __init__(
        self, evaluator: Evaluator, multipliers: Multipliers, schedule: Schedule, verdict_steps: int | None, seed: int
    ) -> None:
        self.evaluator, self._multipliers, self._schedule = evaluator, multipliers, schedule
        self._verdict_steps, self._seed = verdict_steps, seed

    def score(self, progress: float, pause: Callable[[], bool]) -> dict[str, Any] | None:
        """As `judge`. If it fails or is paused, the policy stays as it was."""
        before, scores = self._multipliers.offsets, None
        try:
            with contextlib.suppress(_PausedError):
                is_final = self._schedule.step() >= self._schedule.plan.length
                episodes = self.evaluator.limit.retrying(lambda: self._search(progress, pause)) if is_final else None
                scores = self.judge(progress, pause, episodes)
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
            is_confirmed = all(measurement.verdict(was_cut=False)["met"] for measurement in again)
            return scores if is_confirmed else scores | {"limit_excess": _UNCONFIRMED}
        return None

    def final_seconds(self) -> float:
        """About the most that the search and the verdict would take if the run ended now."""
        evaluator, length = self.evaluator, self._multipliers.statistics.length
        return evaluator.seconds_per_step * most_steps(self._steps(), length, evaluator.envs.num_envs)

    def _steps(self) -> float:
        return self._verdict_steps or _VERDICT_SHARE * self._schedule.step()

    def _search(self, progress: float, pause: Callable[[], bool]) -> int:
        """Sets the policy's offsets, and returns how many episodes its verdict is to have."""
        evaluator, multipliers = self.evaluator, self._multipliers
        with self._playing(progress, pause) as play:
            limits, envs = multipliers.statistics.informed_limits(), evaluator.envs.num_envs
            search = OffsetSearch(limits, play, envs, self._steps(), max(evaluator.episodes, 2 * envs, _LEAST_EPISODES))
            multipliers.offsets, episodes = search.run(multipliers.training_offsets)
        for probe in search.probes:
            log.debug("Offsets %s give %s in %d episodes.", probe.offsets.round(3), probe.values, len(probe.lengths))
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
                episodes = [episode for episode in core.drain_episodes() if episode.number < quotas[episode.env]]
                infos, lengths = [episode.info for episode in episodes], [episode.length for episode in episodes]
                return [Measurement.of(limit, infos, lengths) for limit in limits]

            yield play
