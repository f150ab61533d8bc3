"""`rltrain eval`."""

import argparse
import contextlib
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from rltrain.cli.policies import checked_output, playing_parser
from rltrain.config.grids import grid_cells
from rltrain.report.sentences import caveats, conditions, grid_caption, grid_rows, headline, in_words
from rltrain.specs.spaces import EnvSpec
from rltrain.storage.folder import RunFolder
from rltrain.storage.traces import Evaluated, write_steps
from rltrain.system.files import replacing, write_text
from rltrain.system.terminal import output_to_stderr
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import load_libraries
from rltrain.utils.settings import Natural, Range, check


def evaluate(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    episodes = check("--episodes", options.episodes, Annotated[int, Range(1, 1e6)] | None)
    seed, replay = check("--seed", options.seed, Natural | None), check("--replay", options.replay, Natural | None)
    folder, cells = RunFolder.of_run(options.run), grid_cells(options.overrides)
    if options.video and (cells[0].varied or replay is not None):
        raise SettingError("--video", "records an episode of its own, so it cannot go with a grid or --replay.")
    video = options.video and checked_output("--video", options.video, [".gif"])
    trace = options.trace and checked_output("--trace", options.trace, [".csv"])
    page = options.html and checked_output("--html", options.html, [".html", ".htm"])
    load_libraries("rltrain.run.grid")
    from rltrain.run.evaluate import Evaluation, saved_run
    from rltrain.run.grid import evaluate_cells
    from rltrain.run.tracing import warn_of_pictures

    with contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rltrain-"))) if trace or page else None
        try:
            with output_to_stderr():
                # Every cell's config is checked before any plays. They share one policy, as the run may still be training.
                runs = (saved_run(folder, cell.overrides, options.best, True, options.opponent) for cell in cells)
                config, policy = next(runs)
                evaluations = [
                    Evaluation(own, policy, episodes, seed, options.stochastic, replay)
                    for own in (config, *(other for other, _ in runs))
                ]
                if scratch:
                    warn_of_pictures(EnvSpec.from_json(policy["spec"]).unstacked(policy["env"]["frame_stack"]))
                results = evaluate_cells(list(zip(cells, evaluations, strict=True)), options.baseline, scratch)
                if video:
                    with replacing(video) as file:
                        file.write(evaluations[0].video())
        except SettingError as error:
            is_typed = options.opponent and error.key == "trainer.eval_opponent"
            raise SettingError("--opponent" if is_typed else error.key, error.problem) from None
        # The figures come first, so that a file which cannot be written does not lose them.
        _print(results, options.json)
        if trace:
            with replacing(trace) as file:
                write_steps(file, results)
        if page:
            from rltrain.report.evidence import evidence_page

            about = {"Run": folder.path.resolve().name, "Changes to the run's settings": " ".join(options.overrides)}
            about |= {"Seed of the evaluation": str(evaluations[0].seed)}
            envs = dict.fromkeys(str(own.config.env.id or own.config.env.target) for own in evaluations)
            notes = list(conditions(policy["env"], bool(options.baseline)))
            write_text(page, evidence_page(", ".join(envs), about, results, notes))
    for name, path in {"Video": video, "Trace": trace, "Page": page}.items():
        if path and not options.json:
            print(f"{name}: {path}")


def _parser() -> argparse.ArgumentParser:
    description = "Scores a saved policy. Several values for a key, as in env.kwargs.mass=1,2,3, give a table."
    parser = playing_parser("eval", description, "to compare with on the same episodes")
    parser.add_argument("--episodes", metavar="N", help="default: as many as in the run's own evaluation")
    parser.add_argument("--seed", metavar="S", help="default: the run's, which reproduces its own evaluation")
    parser.add_argument("--replay", metavar="SEED", help="report only the episode with this seed, such as the worst")
    parser.add_argument("--opponent", metavar="NAME_OR_RUN", help="in a game: random, heuristic, minimax, or a run")
    parser.add_argument("--trace", metavar="F.csv", type=Path, help="also write every step as a table")
    parser.add_argument("--html", metavar="F.html", type=Path, help="also write a page with the verdict and plots")
    parser.add_argument("--video", metavar="F.gif", type=Path, help="also record a video of one episode")
    parser.add_argument("--json", action="store_true", help="print only JSON: an object, or for a grid a list of them")
    return parser


def _print(results: Sequence[Evaluated], as_json: bool) -> None:
    first = results[0]
    if as_json:
        print(json.dumps([result.scores for result in results] if first.cell else first.scores))
    elif first.cell:
        from rltrain.cli.tables import plain_console, table_of

        rows = grid_rows(results)
        table = table_of(rows, [*list(rows[0])[: len(first.cell)], "verdict"])
        plain_console().print(table, grid_caption(results), *caveats(results), headline(results), sep="\n")
    else:
        print(*in_words(first.scores), sep="\n")
