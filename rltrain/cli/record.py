"""`rltrain record RUN --episodes N --output DIR`."""

from pathlib import Path
from typing import Annotated

from rltrain.cli.evaluate import playing_parser
from rltrain.config.schema import Config
from rltrain.storage.folder import RunFolder, shown_path
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import load_libraries, require_extra
from rltrain.utils.numbers import significant
from rltrain.utils.seeding import derive_seed
from rltrain.utils.settings import Natural, Range, check


def main(arguments: list[str]) -> int:
    description = "Writes a saved policy's episodes, or a baseline's, as a Minari data set."
    parser = playing_parser("record", description, "in place of the policy")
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
    from rltrain.run.record import record

    config, policy = saved_run(folder, options.overrides, options.best)
    if not Config.from_dict(folder.config()).has_env:
        raise SettingError("RUN", "it had no env, so its spaces are not an env's own. Name the env when you train.")
    # Neither training nor evaluation has played these episodes.
    seed = derive_seed(config.seed, "recording", seed)
    steps, mean = record(Evaluation(config, policy, episodes, seed, bool(options.stochastic)), options.baseline, output)
    print(f"Wrote {episodes:,} episodes, with {steps:,} steps and a mean return of {significant(mean)}.")
    print(f"To learn from them: rltrain agent=iql data.source={shown_path(output)}")
    return 0
