"""`rltrain record` and `rltrain export`, and the options that they share with `rltrain eval`."""

import argparse
import re
from pathlib import Path
from typing import Annotated, Any

from rltrain.storage.folder import RunFolder, shown_path
from rltrain.utils.budget import position_of
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import load_libraries, require_extra
from rltrain.utils.numbers import significant
from rltrain.utils.settings import Natural, Range, check


def record(arguments: list[str]) -> None:
    description = "Writes a saved policy's episodes, or a baseline's, as a CSV table or a Minari data set."
    parser = playing_parser("record", description, "in place of the policy")
    parser.add_argument("--episodes", metavar="N", required=True)
    parser.add_argument("--output", metavar="PATH", type=Path, required=True, help="F.csv, or a new or empty folder")
    parser.add_argument("--seed", metavar="S", default="0", help="another gives other episodes")
    options = parser.parse_intermixed_args(arguments)
    episodes = check("--episodes", options.episodes, Annotated[int, Range(1, 1e7)])
    seed, folder = check("--seed", options.seed, Natural), RunFolder.of_run(options.run)
    output = options.output.expanduser().absolute()
    if output.is_file() or any(output.glob("*")):
        raise SettingError("--output", f"{options.output} is there already. Name a new file, or an empty folder.")
    if options.baseline and (options.stochastic or options.best):
        raise SettingError("--stochastic" if options.stochastic else "--best", "is unused with --baseline.")
    if output.suffix.lower() in (".parquet", ".npz", ".tsv", ".xlsx"):
        raise SettingError("--output", f"must be a .csv file or a folder, not {options.output}.")
    if output.suffix.lower() != ".csv":
        require_extra("minari", "record", "writing a data set")
    load_libraries("rltrain.run.record")
    from rltrain.run.evaluate import Evaluation, saved_run
    from rltrain.run.record import record_episodes

    run = saved_run(folder, options.overrides, options.best)
    steps, mean = record_episodes(Evaluation(*run, episodes, seed, bool(options.stochastic)), options.baseline, output)
    print(f"Wrote {episodes:,} episodes, with {steps:,} steps and a mean return of {significant(mean)}.")
    print(f"To learn from them: rltrain agent=iql data.source={shown_path(output)}")


def export(arguments: list[str]) -> None:
    description = "Writes the greedy policy as one file, from raw observation to env action."
    parser = _parser("export", description, "a run's folder, or one of its .npz files")
    formats = "F.onnx, F.pt2 for torch.export, or NAME.c for C99 with a header NAME.h"
    parser.add_argument("--output", metavar="FILE", type=Path, required=True, help=formats)
    parser.add_argument("--agent", metavar="NAME", help="one of a team. Default: each, as FILE with _NAME in its name")
    parser.add_argument("--opset", metavar="N", help="of the ONNX file. Default: torch's own")
    options = parser.parse_args(arguments)
    opset = check("--opset", options.opset, Annotated[int, Range(7, 99)] | None)
    source = options.run if Path(options.run).expanduser().is_file() else RunFolder.of_run(options.run).path
    output = checked_output("--output", options.output, [".onnx", ".pt2", ".c"])
    if output.suffix.lower() == ".onnx":
        require_extra("onnx", "--output", "ONNX")
    elif opset:
        raise SettingError("--opset", "is unused, since the output is no ONNX file.")

    load_libraries("rltrain.policy.c_export")
    from rltrain.policy.c_export import export_c
    from rltrain.policy.export import export_policy
    from rltrain.policy.loading import read_policy

    for path, saved in _files(read_policy(source, options.best), output, options.agent).items():
        if path.suffix.lower() == ".c":
            lines = export_c(saved, path)
        else:
            lines = export_policy(saved, path, opset)
            lines.insert(0, f"Wrote {path}, and checked it against the policy from {position_of(saved)}.")
        print(*lines, sep="\n")


def _files(saved: dict[str, Any], output: Path, agent: str | None) -> dict[Path, dict[str, Any]]:
    """The policy for each file. A team has a file for each agent."""
    from rltrain.policy.models import agents_of, policy_of_agent

    if agent is not None:
        return {output: policy_of_agent(saved, agent, "--agent")}
    stems = {name: f"{output.stem}_{re.sub('[^A-Za-z0-9]', '_', name)}" for name in agents_of(saved)}
    if len({stem.lower() for stem in stems.values()}) < len(stems):
        raise SettingError("--agent", "is needed, since two agents' names would give the same file name.")
    files = {output.with_stem(stem): policy_of_agent(saved, name, "--agent") for name, stem in stems.items()}
    return files or {output: saved}


def checked_output(flag: str, path: Path, suffixes: list[str]) -> Path:
    path = path.expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise SettingError(flag, f"must be a file that ends in {' or '.join(suffixes)}, not {path}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _parser(command: str, description: str, run: str = "a run's folder") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"rltrain {command}", description=description)
    parser.add_argument("run", metavar="RUN", help=run)
    parser.add_argument("--best", action="store_true", help="the policy with the best evaluation, not the last")
    return parser


def playing_parser(command: str, description: str, baseline_use: str) -> argparse.ArgumentParser:
    parser, baselines = _parser(command, description), "random, module:function, module:Class or a run's folder"
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="env.* or trainer.eval_* keys")
    parser.add_argument("--stochastic", action=argparse.BooleanOptionalAction, help="sample actions, as in training")
    parser.add_argument("--baseline", metavar="RULE", help=f"{baselines}, {baseline_use}")
    return parser
