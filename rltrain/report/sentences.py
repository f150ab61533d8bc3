"""Says an evaluation's figures in words, for the terminal and for the page."""

from collections.abc import Iterator
from typing import Any

from rltrain.sampler.games.match import describe_rates
from rltrain.utils.budget import position_of
from rltrain.utils.numbers import significant


def in_words(scores: dict[str, Any]) -> Iterator[str]:
    yield (
        f"The policy from {position_of(scores)} scores {significant(scores['return_mean'])} "
        f"(standard deviation {significant(scores['return_std'])}) over {scores['episodes']} episodes"
        f"{_qualification(scores)}."
    )
    if "opponent" in scores:
        yield describe_rates(scores, scores["opponent"])
    if "return_inner" in scores:
        inner, outer = significant(scores["return_inner"]), significant(scores["return_outer"])
        yield f"Its return is {inner} beneath the wrappers, and {outer} above them."
    if "success_rate" in scores:
        yield f"Success rate: {scores['success_rate']:.1%}."
    yield from _info_lines(scores)
    if baseline := scores.get("baseline"):
        where = "On the same episodes"
        if not scores["difference"].get("paired", True):
            where = "On episodes with other starts, since the env does not follow its seed"
        cut = f", with {baseline['episodes_cut']} cut short" if baseline["episodes_cut"] else ""
        yield f"{where}, {baseline['name']} scores {significant(baseline['return_mean'])}{cut}."
        yield from _info_lines(baseline)
        yield _verdict(scores)


def _qualification(scores: dict[str, Any]) -> str:
    distinct, cut = scores.get("distinct_episodes"), scores["episodes_cut"]
    copies = "" if not distinct else ", all identical" if distinct == 1 else f", only {distinct} of them distinct"
    return copies + (f", with {cut} cut short" if cut else "")


def _info_lines(scores: dict[str, Any]) -> Iterator[str]:
    all_steps = round(scores["length_mean"] * scores["episodes"])
    for key, figures in scores["info_per_step"].items():
        mean, low, high = (
            "not finite" if figures[name] is None else significant(figures[name]) for name in ("mean", "min", "max")
        )
        if "steps" in figures:
            where, end = f"the {figures['steps']:,} of {all_steps:,} steps that give it", ""
        else:
            where = "all steps"
            end = f"; {significant(scores['info'][key])} at an episode's last step" if key in scores["info"] else ""
        yield f"  info[{key!r}]: mean {mean} over {where} (min {low}, max {high}){end}."


def _verdict(scores: dict[str, Any]) -> str:
    gap = scores["difference"]
    start, low, high = f"The difference is {significant(gap['mean'])}", gap["ci_low"], gap["ci_high"]
    distinct = gap.get("distinct_episodes")
    if scores["episodes_cut"] or scores["baseline"]["episodes_cut"]:
        return f"{start} on the steps that were played. Episodes that were cut short give no verdict."
    if distinct == 1:
        outcome = "higher" if gap["mean"] > 0 else "lower" if gap["mean"] < 0 else "the same"
        return (
            f"{start}. Every episode was the same, so there is no interval. On that one, the policy scores {outcome}."
        )
    if low is None:
        return f"{start}. One episode gives no interval: raise --episodes."
    verdict = "the policy is better" if low > 0 else "the policy is worse" if high < 0 else "neither is clearly better"
    source = f", from the {distinct} distinct episodes" if distinct else ""
    return f"{start} (95% interval {significant(low)} to {significant(high)}{source}): {verdict}."
