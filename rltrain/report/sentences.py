"""Says an evaluation's figures in words, for the terminal and for the page."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rltrain.report.limits import describe_limits
from rltrain.sampler.games.match import describe_rates
from rltrain.storage.traces import Evaluated
from rltrain.utils.budget import position_of
from rltrain.utils.numbers import significant

_MOST_RETURNS = 20
_OUTCOMES = {
    "better": ("better", "than"),
    "higher": ("ahead", "of"),
    "worse": ("worse", "than"),
    "lower": ("behind", ""),
    "the same": ("level", "with"),
    "unclear": ("not clearly better or worse", "than"),
    "no verdict": ("without a verdict", "against"),
}
"""The words that complete "the policy is ... the baseline". Higher, lower and the same are for a deterministic env."""
_FIGURES = ("policy", "worst", "baseline", "its worst", "difference", "95% interval", "verdict")
"""The headings of a grid's table."""


def in_words(scores: dict[str, Any]) -> Iterator[str]:
    yield (
        f"The policy from {position_of(scores)} scores {significant(scores['return_mean'])} "
        f"(standard deviation {significant(scores['return_std'])}) over {scores['episodes']} episode"
        f"{'s' * (scores['episodes'] > 1)}"
        f"{_qualification(scores)}."
    )
    yield from _return_lines(scores)
    if "opponent" in scores:
        yield describe_rates(scores, scores["opponent"])
    if "return_inner" in scores:
        inner, outer = significant(scores["return_inner"]), significant(scores["return_outer"])
        yield f"Its return is {inner} beneath the wrappers, and {outer} above them."
    if "success_rate" in scores:
        yield f"Success rate: {scores['success_rate']:.1%}."
    yield from _info_lines(scores)
    yield from describe_limits(scores)
    if baseline := scores.get("baseline"):
        where = "On the same episodes"
        if not scores["difference"].get("paired", True):
            where = "On episodes with other starts, since the env does not follow its seed"
        cut = f", with {baseline['episodes_cut']} cut short" if baseline["episodes_cut"] else ""
        yield f"{where}, {baseline['name']} scores {significant(baseline['return_mean'])}{cut}."
        yield from _return_lines(baseline)
        yield from _info_lines(baseline)
        yield from describe_limits(baseline)
        yield _verdict(scores)


def headline(results: Sequence[Evaluated]) -> str:
    """The verdict on an evaluation, or on a grid of them, in one sentence."""
    scores, count = results[0].scores, len(results)
    baseline, limits = scores.get("baseline", {}).get("name"), limits_among(results)
    its_limits = f"its limit{'s' * (len(limits) > 1)}"
    if not results[0].cell:
        start = _against(scores, baseline) if baseline else f"The policy {_on_its_own(scores)}"
        if unmet := _unmet(scores):
            broken = broken_limits(scores)
            groups = {"does not keep": broken, "is not shown to keep": [key for key in unmet if key not in broken]}
            failures = [
                f"{verb} its limit{'s' * (len(keys) > 1)} on {', '.join(keys)}" for verb, keys in groups.items() if keys
            ]
            link = "but" if _outcome(scores) in ("better", "higher") else "and"
            return f"{start}, {link} it {' and '.join(failures)}."
        return f"{start}, and it keeps {its_limits}." if limits else f"{start}."
    if baseline:
        counts = Counter(_outcome(result.scores) for result in results)
        *others, last = [f"{words[0]} in {counts[outcome]}" for outcome, words in _OUTCOMES.items() if counts[outcome]]
        start = f"compared with {baseline}, the policy is {', '.join(others)}{' and ' * bool(others)}{last}"
    else:
        means = [result.scores["return_mean"] for result in results]
        start = f"the policy's mean return ranges from {significant(min(means))} to {significant(max(means))}"
    kept = f", and it is shown to keep {its_limits} in {sum(not _unmet(result.scores) for result in results)}"
    if broken_in := sum(bool(broken_limits(result.scores)) for result in results):
        kept += f" and breaks {'one' if len(limits) > 1 else 'it'} in {broken_in}"
    return f"Over {count} setting{'s' * (count > 1)}, {start}{kept if limits else ''}."


def caveats(results: Sequence[Evaluated]) -> list[str]:
    """What a reader must know in order not to trust the figures too far."""
    counts, total = Counter(caveat for result in results for caveat in _caveats(result)), len(results)
    return [
        f"{text}." if count == total else f"{text} (in {count} of the {total} settings)."
        for text, count in counts.items()
    ] + [f"{key} changes no return, so check that the env uses it." for key in _idle_keys(results)]


def _idle_keys(results: Sequence[Evaluated]) -> Iterator[str]:
    """An env that ignores a misspelt argument would make any policy look robust to it."""
    for key in (key for key in results[0].cell if key.startswith(("env.kwargs.", "env.eval_kwargs."))):
        others = [str(result.cell | {key: ""}) for result in results]
        returns = [
            str([(own["returns"], own.get("limits")) for own in result.players().values()]) for result in results
        ]
        if len(set(zip(others, returns, strict=True))) == len(set(others)) < len(results):
            yield key


def conditions(env: Mapping[str, Any], has_baseline: bool) -> Iterator[str]:
    """What a page's reader must know of the env, as a saved policy describes it."""
    if most := env.get("max_action_change"):
        limits = ["no limit" if x is None else f"{x:g}" for x in (most if isinstance(most, list) else [most])]
        each = ", for each in turn," * (len(limits) > 1)
        shared = " The baseline is held to the same." * has_baseline
        yield f"The most that a continuous action may move in one step is{each} {', '.join(limits)}.{shared}"
    if wrappers := env["wrappers"]:
        yield f"Observations and actions are shown on the controller's side of {', '.join(wrappers)}, which may change their units."
    else:
        yield "Observations and actions are in the plant's own units."


def _caveats(result: Evaluated) -> Iterator[str]:
    scores, players, gap = result.scores, result.players().values(), result.scores.get("difference", {})
    if "replay" in scores:
        yield f"This is one chosen episode, with the seed {scores['replay']}, and not a random sample"
    if any(own["episodes_cut"] for own in players):
        yield "Episodes were cut short, so the figures cover only the steps that were played"
    if any(own["engine_faults"] for own in players):
        yield "The simulator gave up some episodes. They were replaced by others, and count in no figure"
    if distinct := (gap or scores).get("distinct_episodes"):
        yield f"The episodes repeat each other: only {distinct} of {scores['episodes']} {'are' if distinct > 1 else 'is'} distinct"
    if not gap.get("paired", True):
        yield "The env does not follow its seed, so the policy and the baseline did not play the same episodes"


def limits_among(results: Sequence[Evaluated]) -> dict[str, dict[str, Any]]:
    """One verdict for each key that any result limits."""
    return {key: verdict for result in results for key, verdict in result.scores.get("limits", {}).items()}


def grid_rows(results: Sequence[Evaluated]) -> list[dict[str, str]]:
    """A table's cells, by heading."""
    rows, limited = [], limits_among(results)
    for result in results:
        scores, players = result.scores, result.players().values()
        figures = [significant(own[name]) for own in players for name in ("return_mean", "return_min")]
        if gap := scores.get("difference"):
            interval = " to ".join(significant(gap[end]) for end in ("ci_low", "ci_high") if gap[end] is not None)
            figures += [significant(gap["mean"]), interval or "-", _outcome(scores)]
        row = {_heading(key): value for key, value in result.cell.items()} | dict(zip(_FIGURES, figures, strict=False))
        row |= dict.fromkeys((f"limit on {key}" for key in limited), "-")
        for key, verdict in scores.get("limits", {}).items():
            value = "-" if verdict["value"] is None else significant(verdict["value"])
            state = "met" if verdict["met"] else "broken" if key in broken_limits(scores) else "unproven"
            row[f"limit on {key}"] = f"{value} ({state})"
        rows.append(row)
    cuts = [sum(own["episodes_cut"] for own in result.players().values()) for result in results]
    return [row | {"cut short": str(cut)} for row, cut in zip(rows, cuts, strict=True)] if any(cuts) else rows


def grid_caption(results: Sequence[Evaluated]) -> str:
    counts = " or ".join(f"{count:,}" for count in sorted({result.scores["episodes"] for result in results}))
    caption = f"Each row gives the mean return over {counts} episodes, and that of the worst one."
    if any(len(_unmet(result.scores)) > len(broken_limits(result.scores)) for result in results):
        caption += " A limit is unproven if it is not broken, but these episodes do not show with 95% confidence that it holds."
    return caption + " The difference is the policy's mean less the baseline's." * ("baseline" in results[0].scores)


def _heading(key: str) -> str:
    short = key.removeprefix("env.kwargs.")
    return key if short in _FIGURES else short


def _on_its_own(scores: dict[str, Any]) -> str:
    mean, count = significant(scores["return_mean"]), scores["episodes"]
    if count == 1:
        return f"scores {mean} in one episode"
    return f"scores {mean} on average over {count:,} episodes ({significant(scores['return_min'])} in the worst)"


def _against(scores: dict[str, Any], baseline: str) -> str:
    gap, outcome, count = scores["difference"], _outcome(scores), scores["episodes"]
    means = f"{significant(scores['return_mean'])} against {significant(scores['baseline']['return_mean'])}"
    if outcome == "no verdict":
        cause = "one episode gives" if count == 1 else "episodes that were cut short give"
        return f"The policy scores {means} for {baseline}, though {cause} no verdict"
    start = f"The policy is {' '.join(_OUTCOMES[outcome]).strip()} {baseline}: it scores {means}"
    if gap["ci_low"] is None:
        return f"{start} in the only distinct episode"
    interval = f"95% interval {significant(gap['ci_low'])} to {significant(gap['ci_high'])}"
    return f"{start} on average over {count:,} episodes (a difference of {significant(gap['mean'])}, {interval})"


def _outcome(scores: dict[str, Any]) -> str:
    """One of `_OUTCOMES`."""
    gap = scores.get("difference")
    if not gap or scores["episodes_cut"] or scores["baseline"]["episodes_cut"]:
        return "no verdict"
    if gap.get("distinct_episodes") == 1:
        return "higher" if gap["mean"] > 0 else "lower" if gap["mean"] < 0 else "the same"
    if gap["ci_low"] is None:
        return "no verdict"
    return "better" if gap["ci_low"] > 0 else "worse" if gap["ci_high"] < 0 else "unclear"


def _unmet(scores: dict[str, Any]) -> list[str]:
    return [key for key, verdict in scores.get("limits", {}).items() if not verdict["met"]]


def broken_limits(scores: dict[str, Any]) -> list[str]:
    """The keys whose measured value exceeds its limit. Any other limit that is not met is only unproven."""
    verdicts = scores.get("limits", {}).items()
    return [key for key, verdict in verdicts if verdict["value"] is not None and verdict["value"] > verdict["bound"]]


def _return_lines(scores: dict[str, Any]) -> Iterator[str]:
    returns, seed = scores["returns"], scores["worst_seed"]
    if len(returns) > 1:
        more = f", and {len(returns) - _MOST_RETURNS:,} more in --json" if len(returns) > _MOST_RETURNS else ""
        yield f"  Returns: {', '.join(map(significant, returns[:_MOST_RETURNS]))}{more}."
        worst, tail = significant(scores["return_min"]), significant(scores["return_p05"])
        replay = "" if seed is None else f", with seed {seed}: add --replay {seed} to see it alone"
        yield f"  The fifth percentile is {tail}. The worst is {worst}{replay}."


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
    distinct, outcome = gap.get("distinct_episodes"), _outcome(scores)
    if scores["episodes_cut"] or scores["baseline"]["episodes_cut"]:
        return f"{start} on the steps that were played. Episodes that were cut short give no verdict."
    if distinct == 1:
        return (
            f"{start}. Every episode was the same, so there is no interval. On that one, the policy scores {outcome}."
        )
    if low is None:
        return f"{start}. One episode gives no interval{'' if 'replay' in scores else ': raise --episodes'}."
    verdict = "neither is clearly better" if outcome == "unclear" else f"the policy is {outcome}"
    source = f", from the {distinct} distinct episodes" if distinct else ""
    return f"{start} (95% interval {significant(low)} to {significant(high)}{source}): {verdict}."
