"""`rltrain eval RUN`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from rltrain.config.arguments import checked_output
from rltrain.sampler.games.outcomes import describe_rates
from rltrain.storage.folder import RunFolder
from rltrain.system.files import replacing
from rltrain.system.terminal import output_to_stderr
from rltrain.utils.budget import position_of
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import load_libraries
from rltrain.utils.numbers import significant
from rltrain.utils.settings import Natural, Range, check


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    episodes = check("--episodes", options.episodes, Annotated[int, Range(1, 1e6)] | None)
    seed, folder = check("--seed", options.seed, Natural | None), RunFolder.of_run(options.run)
    video = options.video and checked_output("--video", options.video, [".gif"])
    load_libraries()
    from rltrain.run.evaluate import Evaluation, saved_run

    try:
        with output_to_stderr():
            run = saved_run(folder, options.overrides, options.best, for_evaluation=True, opponent=options.opponent)
            evaluation = Evaluation.of(*run, episodes, seed, options.stochastic)
            scores = evaluation.scores(options.baseline)
            if video:
                gif = evaluation.video()
                with replacing(video) as file:
                    file.write(gif)
    except SettingError as error:
        is_typed = options.opponent and error.key == "trainer.eval_opponent"
        raise SettingError("--opponent" if is_typed else error.key, error.problem) from None
    print(json.dumps(scores) if options.json else "\n".join(_in_words(scores, video)))
    return 0


def playing_parser(command: str, description: str, baseline_use: str) -> argparse.ArgumentParser:
    """The arguments that `eval` and `record` share."""
    parser = argparse.ArgumentParser(f"rltrain {command}", description=description)
    add, keys = parser.add_argument, "env.* or trainer.eval_*, such as env.kwargs.split=test"
    add("run", metavar="RUN", help="a run's folder")
    add("overrides", metavar="KEY=VALUE", nargs="*", default=[], help=keys)
    add("--best", action="store_true", help="the policy with the best evaluation, not the last")
    add("--stochastic", action=argparse.BooleanOptionalAction, help="sample actions, as in training")
    add("--baseline", metavar="RULE", help=f"random, module:function, module:Class or a run's folder, {baseline_use}")
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = playing_parser("eval", "Scores a saved policy.", "to compare with on the same episodes")
    parser.add_argument("--episodes", metavar="N", help="default: the run's trainer.eval_episodes")
    parser.add_argument("--seed", metavar="S", help="default: the run's, which reproduces its own evaluation")
    parser.add_argument(
        "--opponent", metavar="NAME_OR_RUN", help="in a game: random, heuristic, minimax, or a run's folder"
    )
    parser.add_argument("--video", metavar="F.gif", type=Path, help="also record a video of one episode")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    return parser


def _in_words(scores: dict[str, Any], video: Path | None) -> Iterator[str]:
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
    if video:
        yield f"Video: {video}"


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
