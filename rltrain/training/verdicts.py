"""Statistical tests on a run's scores: whether it failed, collapsed, or is still rising."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from rltrain.report.statistics import mean_interval
from rltrain.utils.trees import Array

ENOUGH_EPISODES = 5
"""With fewer episodes of random play, a lead that is not significant is no evidence of failure."""

# A trend is judged on the run's last three periods, each of which is this share of its steps.
_PERIOD, _LEAST_POINTS = 0.15, 2
_Z_AT_1_PERCENT = 2.33
# As shares of all that the run has gained.
_LEAST_RISE, _LEAST_FALL = 0.05, 1 / 3


class Score(NamedTuple):
    """A mean return at one step of a run, with its standard error."""

    step: int
    mean: float
    error: float = 0.0
    episodes: int = 1

    @classmethod
    def of(cls, step: int, returns: Sequence[float] | Array) -> Self:
        return cls.summarised(step, float(np.mean(returns)), float(np.std(returns)), len(returns))

    @classmethod
    def summarised(cls, step: int, mean: float, std: float, episodes: int) -> Self:
        """`std` has no Bessel's correction."""
        return cls(step, mean, std / math.sqrt(max(episodes - 1, 1)), episodes)


def standard_errors_apart(higher: Score, lower: Score) -> float:
    """Welch's t statistic. Without noise, it is infinite for any lead."""
    lead, error = higher.mean - lower.mean, math.hypot(higher.error, lower.error)
    return lead / error if error else math.copysign(math.inf, lead) if lead else 0.0


def beats_random(score: Score, random: Sequence[float]) -> bool:
    """One catastrophe among the random episodes hides any lead from a t-test, so beating nine in ten of them counts too."""
    return standard_errors_apart(score, Score.of(0, random)) > 2 or score.mean > float(np.quantile(random, 0.9))


def has_failed(score: Score, random: Sequence[float]) -> bool:
    """Whether it is not clearly better than enough random episodes, or clearly no better than a few."""
    if len(random) >= ENOUGH_EPISODES:
        return not beats_random(score, random)
    return len(random) > 1 and score.mean + 2 * score.error <= mean_interval(np.array(random))[0]


def collapsed_from(evaluations: Sequence[Score], random: Sequence[float]) -> Score | None:
    """The best evaluation, if the last one has lost a third of its lead over random play, or else of its size."""
    if not evaluations:
        return None
    best, last = max(evaluations, key=lambda score: score.mean), evaluations[-1]
    lead = best.mean - float(np.mean(random)) if random else abs(best.mean)
    # The best of many noisy scores is biased upwards, so two standard errors would not be enough.
    is_clear = standard_errors_apart(best, last) > 3 and (not random or beats_random(best, random))
    return best if is_clear and best.mean - last.mean > _LEAST_FALL * lead else None


def last_periods(curve: Sequence[Score]) -> list[Array]:
    """The means in each of the curve's last three periods, oldest first."""
    steps, means = np.array([score.step for score in curve]), np.array([score.mean for score in curve])
    ages = (1 - steps / max(steps.max(initial=0), 1)) // _PERIOD
    return [means[ages == age] for age in (2, 1, 0)]


def late_rise(evaluations: Sequence[Score], episodes: Sequence[Score]) -> tuple[float, float] | None:
    """The means of the last two periods, if the score is still rising.

    The trend must be significant, and the last period must add a real share of all that the run has gained. Where
    there are too few evaluations, the training episodes stand in for them.
    """
    curve = next((c for c in (evaluations, episodes) if min(map(len, last_periods(c))) >= _LEAST_POINTS), None)
    if curve is None or (curve is episodes and _had_peaked(evaluations, episodes)):
        return None
    periods = last_periods(curve)
    before, last = (Score.of(0, means) for means in periods[1:])
    start = min(float(periods[0].mean()), _starting_level(curve))
    is_large = last.mean - before.mean > _LEAST_RISE * (last.mean - start) and standard_errors_apart(last, before) > 1
    return (before.mean, last.mean) if is_large and mann_kendall(np.concatenate(periods)) > _Z_AT_1_PERCENT else None


def mann_kendall(values: Array) -> float:
    """The z-score of the Mann-Kendall test for an upward trend. It uses ranks alone, and ties make it conservative."""
    count, concordance = len(values), np.triu(np.sign(values[None, :] - values[:, None])).sum()
    return float(concordance) / math.sqrt(count * (count - 1) * (2 * count + 5) / 18)


def _starting_level(curve: Sequence[Score]) -> float:
    return float(np.mean([score.mean for score in curve[: max(len(curve) // 20, 1)]]))


def _had_peaked(evaluations: Sequence[Score], episodes: Sequence[Score]) -> bool:
    """Training returns also rise because exploration fades. The greedy policy's own scores can show that this is all."""
    if not evaluations:
        return False
    last, returns = evaluations[-1], [score.mean for score in episodes]
    is_at_ceiling = last.mean >= max(returns) and returns.count(max(returns)) > 1
    earlier = max((score.mean for score in evaluations if score.step <= (1 - _PERIOD) * last.step), default=-math.inf)
    return is_at_ceiling or last.mean - earlier <= _LEAST_RISE * max(last.mean - _starting_level(episodes), 0)
