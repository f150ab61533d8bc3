"""`rltrain eval RUN`."""

import argparse
import json
from pathlib import Path

from rltrain.base.errors import SettingError
from rltrain.base.imports import load_libraries
from rltrain.base.numbers import significant
from rltrain.base.settings import Count, Natural, check
from rltrain.config.arguments import checked_output
from rltrain.sampler.games.outcomes import describe_rates
from rltrain.storage.folder import RunFolder
from rltrain.system.terminal import output_to_stderr


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("rltrain eval", description="Scores a saved policy, acting greedily.")
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--episodes", metavar="N", help="default: the run's trainer.eval_episodes")
    parser.add_argument("--seed", metavar="S", help="default: the run's, which reproduces its own evaluation")
    parser.add_argument("--best", action="store_true", help="the policy with the best evaluation, not the last")
    parser.add_argument(
        "--opponent", metavar="NAME_OR_RUN", help="in a game: random, heuristic, minimax, or a run's folder"
    )
    parser.add_argument("--video", metavar="F.gif", type=Path, help="also film one episode")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    options = parser.parse_args(arguments)
    episodes, seed = check("--episodes", options.episodes, Count | None), check("--seed", options.seed, Natural | None)
    folder = RunFolder.of_run(options.run)
    if options.video:
        options.video = checked_output("--video", options.video, [".gif"])
    load_libraries()
    from rltrain.api.evaluate import evaluate

    try:
        with output_to_stderr():
            scores = evaluate(folder, episodes, seed, options.best, options.opponent, options.video)
    except SettingError as error:
        is_typed = options.opponent and error.key == "trainer.eval_opponent"
        raise SettingError("--opponent" if is_typed else error.key, error.problem) from None
    if options.json:
        print(json.dumps(scores))
    else:
        print(
            f"The policy from step {scores['env_steps']:,} scores {significant(scores['return_mean'])} "
            f"(standard deviation {significant(scores['return_std'])}) over {scores['episodes']} episodes."
        )
        if "opponent" in scores:
            print(describe_rates(scores, scores["opponent"]))
        if options.video:
            print(f"Video: {options.video}")
    return 0
