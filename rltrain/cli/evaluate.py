"""`rltrain eval`."""

import json
from pathlib import Path
from typing import Annotated

from rltrain.cli.policies import playing_parser
from rltrain.config.arguments import checked_output
from rltrain.report.sentences import in_words
from rltrain.storage.folder import RunFolder
from rltrain.system.files import replacing
from rltrain.system.terminal import output_to_stderr
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import load_libraries
from rltrain.utils.settings import Natural, Range, check


def evaluate(arguments: list[str]) -> None:
    parser = playing_parser("eval", "Scores a saved policy.", "to compare with on the same episodes")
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
    print(json.dumps(scores) if options.json else "\n".join([*in_words(scores), *[f"Video: {video}"] * bool(video)]))
