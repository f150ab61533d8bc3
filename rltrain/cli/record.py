"""`rltrain record RUN --episodes N --output DIR`."""

import argparse
from pathlib import Path
from typing import Annotated

from rltrain.storage.folder import RunFolder, shown_path
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import load_libraries, require_extra
from rltrain.utils.numbers import significant
from rltrain.utils.settings import Natural, Range, check


def main(arguments: list[str]) -> int:
    description = "Writes a saved policy's episodes, or a baseline's, as a Minari data set."
    parser = argparse.ArgumentParser("rltrain record", description=description)
    parser.add_argument("run", metavar="RUN", help="a run's folder, which also gives the env")
    parser.add_argument("overrides", metavar="env.KEY=VALUE", nargs="*", default=[], help="as for rltrain eval")
    parser.add_argument("--episodes", metavar="N", required=True)
    parser.add_argument("--output", metavar="DIR", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--baseline", metavar="RULE", help="random or module:function, in place of the policy")
    parser.add_argument("--stochastic", action="store_true", help="sample actions, as in training")
    parser.add_argument("--best", action="store_true", help="the policy with the best evaluation, not the last")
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
    from rltrain.run.record import Request, record

    as_typed = {name: getattr(options, name) for name in ("overrides", "best", "stochastic", "baseline")}
    steps, mean = record(folder, Request(episodes=episodes, seed=seed, output=output, **as_typed))
    print(f"Wrote {episodes:,} episodes, with {steps:,} steps and a mean return of {significant(mean)}.")
    print(f"To learn from them: rltrain agent=iql data.source={shown_path(output)}")
    return 0
