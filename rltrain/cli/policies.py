"""The commands that take a saved policy: `rltrain eval`, `rltrain record` and `rltrain export`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from rltrain.config.arguments import checked_output
from rltrain.sampler.games.match import describe_rates
from rltrain.storage.folder import RunFolder, shown_path
from rltrain.system.files import replacing
from rltrain.system.terminal import output_to_stderr
from rltrain.utils.budget import position_of
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import load_libraries, require_extra
from rltrain.utils.numbers import significant
from rltrain.utils.settings import Natural, Range, check


def evaluate(arguments: list[str]) -> None:
    parser = _playing_parser("eval", "Scores a saved policy.", "to compare with on the same episodes")
    parser.add_argument("--episodes", metavar="N", help="default: the run's trainer.eval_episodes")
    parser.add_argument("--seed", metavar="S", help="default: the run's, which reproduces its own evaluation")
    parser.add_argument("--opponent", metavar="NAME_OR_RUN", help="in a game: random, heuristic, minimax, or a run")
    parser.add_argument("--video", metavar="F.gif", type=Path, help="also record a video of one episode")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    options = parser.parse_intermixed_args(arguments)
    episodes = check("--episodes", options.episodes, Annotated[int, Range(1, 1e6)] | None)
    seed, folder = check("--seed", options.seed, Natural | None), RunFolder.of_run(options.run)
    video = options.video and checked_output("--video", options.video, [".gif"])
    load_libraries()
    from rltrain.run.evaluate import Evaluation, saved_run

    try:
        with output_to_stderr():
            run = saved_run(folder, options.overrides, options.best, for_evaluation=True, opponent=options.opponent)
            evaluation = Evaluation(*run, episodes, seed, options.stochastic)
            scores = evaluation.scores(options.baseline)
            if video:
                with replacing(video) as file:
                    file.write(evaluation.video())
    except SettingError as error:
        is_typed = options.opponent and error.key == "trainer.eval_opponent"
        raise SettingError("--opponent" if is_typed else error.key, error.problem) from None
    print(json.dumps(scores) if options.json else "\n".join(_in_words(scores, video)))


def record(arguments: list[str]) -> None:
    description = "Writes a saved policy's episodes, or a baseline's, as a Minari data set."
    parser = _playing_parser("record", description, "in place of the policy")
    parser.add_argument("--episodes", metavar="N", required=True)
    parser.add_argument("--output", metavar="DIR", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--seed", metavar="S", default="0", help="another gives other episodes")
    options = parser.parse_intermixed_args(arguments)
    episodes = check("--episodes", options.episodes, Annotated[int, Range(1, 1e7)])
    seed, folder = check("--seed", options.seed, Natural), RunFolder.of_run(options.run)
    output = options.output.expanduser().absolute()
    if output.is_file() or any(output.glob("*")):
        raise SettingError("--output", f"{options.output} is there already. Name a new or empty folder.")
    if options.baseline and (options.stochastic or options.best):
        raise SettingError("--stochastic" if options.stochastic else "--best", "is unused with --baseline.")
    require_extra("minari", "record", "writing a data set")
    load_libraries()
    from rltrain.run.evaluate import Evaluation, saved_run
    from rltrain.run.record import record_episodes

    run = saved_run(folder, options.overrides, options.best)
    steps, mean = record_episodes(Evaluation(*run, episodes, seed, bool(options.stochastic)), options.baseline, output)
    print(f"Wrote {episodes:,} episodes, with {steps:,} steps and a mean return of {significant(mean)}.")
    print(f"To learn from them: rltrain agent=iql data.source={shown_path(output)}")


def export(arguments: list[str]) -> None:
    description = "Writes the greedy policy as one file, from raw observation to env action."
    parser = _parser("export", description, "a run's folder, or one of its .npz files")
    parser.add_argument("--output", metavar="FILE", type=Path, required=True, help="F.onnx, or F.pt2 for torch.export")
    parser.add_argument("--opset", metavar="N", help="of the ONNX file. Default: torch's own")
    options = parser.parse_args(arguments)
    opset = check("--opset", options.opset, Annotated[int, Range(7, 99)] | None)
    source = options.run if Path(options.run).expanduser().is_file() else RunFolder.of_run(options.run).path
    output = checked_output("--output", options.output, [".onnx", ".pt2"])
    if output.suffix.lower() == ".onnx":
        require_extra("onnx", "--output", "ONNX")
    elif opset:
        raise SettingError("--opset", "is unused, since the output is no ONNX file.")

    from rltrain.policy.export import export_policy
    from rltrain.policy.loading import read_policy

    saved = read_policy(source, options.best)
    lines = export_policy(saved, output, opset)
    print(f"Wrote {output}, and checked it against the policy from {position_of(saved)}.", *lines, sep="\n")


def _parser(command: str, description: str, run: str = "a run's folder") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"rltrain {command}", description=description)
    parser.add_argument("run", metavar="RUN", help=run)
    parser.add_argument("--best", action="store_true", help="the policy with the best evaluation, not the last")
    return parser


def _playing_parser(command: str, description: str, baseline_use: str) -> argparse.ArgumentParser:
    parser, baselines = _parser(command, description), "random, module:function, module:Class or a run's folder"
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="env.* or trainer.eval_* keys")
    parser.add_argument("--stochastic", action=argparse.BooleanOptionalAction, help="sample actions, as in training")
    parser.add_argument("--baseline", metavar="RULE", help=f"{baselines}, {baseline_use}")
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
