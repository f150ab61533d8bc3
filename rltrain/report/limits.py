"""The verdict on a limit: an upper confidence bound on the mean of a number in `info`, and what it says in words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rltrain.report.statistics import beta_quantile, t_quantile
from rltrain.specs.info import INFO, InfoTotals
from rltrain.specs.limits import Limit
from rltrain.utils.trees import Array

CONFIDENCE = 0.95
# The worst of a few episodes understates a skewed cost. These are set by simulation: see benchmarks/limit_coverage.py.
_TAIL, _HEAVY_TAIL = 10.0, 6.0
_NOTES = {
    "steps_without_key": "On {:,} of the steps there was no number under that key, which counts as 0.",
    "episodes_lost": "Failures of the env ended {:,} more episodes, which the bound takes for violations.",
}


@dataclass(frozen=True)
class Measurement:
    """One limit's number over independent episodes. Steps within an episode are not taken to be independent."""

    limit: Limit
    sums: Array
    lengths: Array
    lowest: float
    highest: float
    """The lowest and highest value of a single step."""
    given: int
    """The number of steps that gave the number."""
    lost: int
    """The number of further episodes that an env's failure ended. They may well have been the worst."""

    @classmethod
    def of(cls, limit: Limit, infos: Sequence[InfoTotals | None], lengths: Sequence[int], lost: int = 0) -> Self:
        tags = {tag for info in infos for tag in info or () if tag.startswith(INFO)}
        tag = min((tag for tag in tags if limit.matches(tag.removeprefix(INFO))), default="")
        absent = [0, 0, math.inf, -math.inf]
        sums, counts, lows, highs = np.array([(info or InfoTotals()).get(tag, absent) for info in infos], np.float64).T
        if counts.sum() < sum(lengths):
            lows, highs = np.append(lows, 0), np.append(highs, 0)
        return cls(limit, sums, np.array(lengths), float(lows.min()), float(highs.max()), int(counts.sum()), lost)

    @property
    def divisor(self) -> float:
        """Turns an episode's sum into the limit's units."""
        return float(self.lengths.mean()) if self.limit.per == "step" else 1.0

    @property
    def is_known(self) -> bool:
        """Whether `value` means anything."""
        return (self.given > 0 or self.limit.may_be_absent) and bool(np.isfinite(self.sums).all())

    @property
    def value(self) -> float:
        return float(self.sums.mean()) / self.divisor

    @property
    def samples(self) -> Array:
        """One for each episode, with `value` as their mean. A mean over steps is a ratio, which these linearise."""
        if self.limit.per == "episode":
            return self.sums
        return self.value + (self.sums - self.value * self.lengths) / self.divisor

    @property
    def event_size(self) -> float:
        """What one more violation would add to an episode. With no sign of the number's units, it is taken for a flag."""
        return max(self.limit.event_size, self.highest - self.lowest) or abs(self.highest) or 1.0

    @property
    def _skew(self) -> float:
        """How much further the episodes with a cost reach above their median than below it."""
        costly = self.samples[self.sums != 0]
        return max(float(costly.max() + costly.min() - 2 * np.median(costly)), 0) if costly.size else 0.0

    @property
    def _heaviness(self) -> float:
        """From 0 to 1: by how much the tail index of the episodes with a cost exceeds that of an exponential cost.

        This is Hill's (1975) estimate, but from the median of the top spacings. The one wide gap between the usual cost
        and a fixed penalty is then not taken for a heavy tail.
        """
        costly = np.sort(self.samples[self.sums != 0])[::-1] - self.samples.min()
        top = costly[costly > 0][: (count := math.ceil(math.sqrt(len(costly)))) + 1]
        if len(top) < 2:
            return 0.0
        index = np.median(np.arange(1, len(top)) * np.log(top[:-1] / top[1:])) / math.log(2)
        return float(np.clip(index - 1 / math.log1p(len(costly) / count), 0, 1))

    def upper_bound(self, episodes: int | None = None) -> float:
        """One-sided, for at least two episodes. With `episodes`, it is the bound that so many like these would give.

        It is the larger of two. Student's t suits noise that every episode has, but knows nothing of an event that no
        episode showed. So the other adds one more episode, as bad as the worst that is plausible, and takes a quantile
        of the Bayesian bootstrap's mean (Gaffke 2005), as the beta distribution of the same moments. For a yes or no in
        each episode, that is Clopper and Pearson's bound. Each lost episode counts as another of that worst kind.
        """
        samples, value, count = self.samples, self.value, episodes or len(self.sums)
        by_t = value + t_quantile(CONFIDENCE, count - 1) * float(samples.std(ddof=1)) / math.sqrt(count)
        seen = float(np.ptp(samples)) + self._skew * (_TAIL / math.sqrt(count) + _HEAVY_TAIL * self._heaviness)
        low, span = float(samples.min()), max(seen, self.event_size / self.divisor)
        shares = (samples - low) / span
        added = 1 + self.lost * count / len(self.sums)
        mean, square = ((count * float(np.mean(shares**power)) + added) / (count + added) for power in (1, 2))
        size = mean * (1 - mean) * (count + added + 1) / (square - mean**2) - 1
        return max(by_t, low + span * beta_quantile(CONFIDENCE, mean * size, (1 - mean) * size))

    def verdict(self, was_cut: bool) -> dict[str, Any]:
        """An entry of `limits` in a summary. `was_cut` says that an episode was stopped before its end."""
        limit, is_whole = self.limit, not (was_cut and self.limit.per == "episode")
        problems = {
            "it is NaN or infinite on some steps": not np.isfinite(self.sums).all(),
            "no step gave it as a number": not self.is_known,
            "episodes were cut short": not is_whole,
            "one episode gives no confidence bound": len(self.sums) < 2,
        }
        problem = next(filter(problems.get, problems), None)
        value = self.value if self.is_known else None
        ci_high = None if problem else self.upper_bound()
        is_clean = limit.bound == 0 and value is not None and is_whole and self.highest <= 0 and not self.lost
        met = is_clean or (ci_high is not None and ci_high <= limit.bound)
        verdict = {"bound": limit.bound, "value": value, "ci_high": ci_high, "met": met, "per": limit.per}
        verdict |= {"episodes": len(self.sums), "steps": (steps := int(self.lengths.sum()))}
        verdict |= {"steps_without_key": steps - self.given} if value is not None and self.given < steps else {}
        verdict |= {"episodes_lost": self.lost} if self.lost else {}
        return verdict | ({"problem": problem} if problem and not met else {})


def are_met(verdicts: Mapping[str, Any] | None) -> bool:
    return all(verdict["met"] for verdict in (verdicts or {}).values())


def excess(verdicts: Mapping[str, Any] | None) -> float:
    """How far the unmet limits are from being met, free of units: 0 if all are met, and under 1 for each other."""

    def of(verdict: Mapping[str, Any]) -> float:
        reached = verdict["value"] if verdict["ci_high"] is None else verdict["ci_high"]
        if reached is None:
            return 1.0
        # A bound of 0 has no scale of its own, and any gives the same order.
        gap = max(reached - verdict["bound"], 0) / (abs(verdict["bound"]) or 1)
        return float(max(gap / (1 + gap), 1e-12))

    return sum(of(verdict) for verdict in (verdicts or {}).values() if not verdict["met"])


def describe_limits(figures: Mapping[str, Any]) -> list[str]:
    """For a summary, or an evaluation's figures."""
    return [describe_limit(key, verdict) for key, verdict in figures.get("limits", {}).items()]


def describe_limit(key: str, verdict: Mapping[str, Any]) -> str:
    notes = (f" {note.format(verdict[name])}" for name, note in _NOTES.items() if name in verdict)
    return _outcome(key, verdict) + "".join(notes)


def _outcome(key: str, verdict: Mapping[str, Any]) -> str:
    bound, value, high = verdict["bound"], verdict["value"], verdict["ci_high"]
    subject = f"The limit of {bound:g} per {verdict['per']} on {key} is"
    if "problem" in verdict:
        measured = "" if value is None else f" The value is {_shown(value, bound)}."
        return f"{subject} not shown to be met, since {verdict['problem']}.{measured}"
    if bound == 0 and value == 0 and verdict["met"]:
        return f"{subject} met: no violation was seen in {verdict['steps']:,} steps."
    sample = f"over {verdict['episodes']:,} episodes and {verdict['steps']:,} steps"
    figures = _shown(value, bound) + ("" if high is None else f" (95% upper bound {_shown(high, bound)})")
    if verdict["met"]:
        return f"{subject} met: {figures} {sample}."
    if value <= bound:
        advice = "" if "episodes_lost" in verdict else " More episodes would narrow the bound."
        return f"{subject} not shown to be met: {figures} {sample}.{advice}"
    return f"{subject} not met. The nearest value reached is {figures} {sample}."


def _shown(value: float, bound: float) -> str:
    """With enough digits to tell it from the bound."""
    digits = next((digits for digits in range(3, 12) if f"{value:.{digits}g}" != f"{bound:.{digits}g}"), 12)
    return f"{float(f'{value:.{digits}g}'):.12g}"
