"""`rltrain eval RUN`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from rltrain.base.budget import position_of
from rltrain.base.errors import SettingError
from rltrain.base.imports import load_libraries
from rltrain.base.numbers import significant
from rltrain.base.settings import Natural, Range, check
from rltrain.config.arguments import checked_output
from rltrain.sampler.games.outcomes import describe_rates
from rltrain.storage.folder import RunFolder
from rltrain.system.terminal import output_to_stderr


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    episodes = check("--episodes", options.episodes, Annotated[int, Range(1, 1e6)] | None)
    seed, folder = check("--seed", options.seed, Natural | None), RunFolder.of_run(options.run)
    video = options.video and checked_output("--video", options.video, [".gif"])
    load_libraries()
    from rltrain.api.evaluate import Request, evaluate

    as_typed = {name: getattr(options, name) for name in ("overrides", "best", "stochastic", "opponent", "baseline")}
    try:
        with output_to_stderr():
            scores = evaluate(folder, Request(episodes=episodes, seed=seed, video=video, **as_typed))
    except SettingError as error:
        is_typed = options.opponent and error.key == "trainer.eval_opponent"
        raise SettingError("--opponent" if is_typed else error.key, error.problem) from None
    print(json.dumps(scores) if options.json else "\n".join(_in_words(scores, video)))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rltrain eval", description="Scores a saved policy.")
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument(
        "overrides", metavar="env.KEY=VALUE", nargs="*", default=[], help="such as env.kwargs.split=test"
    )
    parser.add_argument("--episodes", metavar="N", help="default: the run's trainer.eval_episodes")
    parser.add_argument("--seed", metavar="S", help="default: the run's, which reproduces its own evaluation")
    parser.add_argument("--best", action="store_true", help="the policy with the best evaluation, not the last")
    parser.add_argument("--stochastic", action=argparse.BooleanOptionalAction, help="sample actions, as in training")
    parser.add_argument(
        "--baseline", metavar="RULE", help="compare with random or module:function, on the same episodes"
    )
    parser.add_argument(
        "--opponent", metavar="NAME_OR_RUN", help="in a game: random, heuristic, minimax, or a run's folder"
    )
    parser.add_argument("--video", metavar="F.gif", type=Path, help="also film one episode")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    return parser


def _in_words(scores: dict[str, Any], video: Path | None) -> Iterator[str]:
    yield (
        f"The policy from {position_of(scores)} scores {significant(scores['return_mean'])} "
        f"(standard deviation {significant(scores['return_std'])}) over {scores['episodes']} episodes."
    )
    if "opponent" in scores:
        yield describe_rates(scores, scores["opponent"])
    if "return_inner" in scores:
        inner, outer = significant(scores["return_inner"]), significant(scores["return_outer"])
        yield f"Its return is {inner} beneath the wrappers, and {outer} above them."
    if "success_rate" in scores:
        yield f"Success rate: {scores['success_rate']:.1%}."
    if info := scores["info"]:
        yield f"info, at an episode's end: {', '.join(f'{key} {significant(mean)}' for key, mean in info.items())}."
    if baseline := scores.get("baseline"):
        yield f"On the same episodes, {baseline['name']} scores {significant(baseline['return_mean'])}."
        yield _verdict(**scores["difference"])
    if video:
        yield f"Video: {video}"


def _verdict(mean: float, ci_low: float | None, ci_high: float | None) -> str:
    if ci_low is None or ci_high is None:
        return f"The difference is {significant(mean)}. One episode gives no interval: raise --episodes."
    verdict = (
        "the policy is better" if ci_low > 0 else "the policy is worse" if ci_high < 0 else "neither is clearly better"
    )
    return f"The difference is {significant(mean)} (95% interval {significant(ci_low)} to {significant(ci_high)}): {verdict}."
