"""Evaluates a policy in each cell of a grid of env settings."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from rltrain.config.grids import Cell
from rltrain.run.evaluate import Evaluation
from rltrain.run.fresh_process import in_fresh_process
from rltrain.storage.traces import Evaluated, Trace
from rltrain.utils.errors import RltrainError
from rltrain.utils.numbers import significant
from rltrain.utils.overrides import as_typed

log = logging.getLogger(__name__)


def evaluate_cells(
    cells: Sequence[tuple[Cell, Evaluation]], baseline: str | None, scratch: Path | None
) -> list[Evaluated]:
    """With `scratch`, the steps are recorded there.

    Envs may keep state in their class or their module, such as a cache. So each cell plays in a process where no env
    has run yet, and scores as it would alone. This process serves for the last.
    """
    results = []
    for number, (cell, evaluation) in enumerate(cells, 1):
        traces = {player: Trace(scratch / f"{number}-{player}") for player in ("policy", "baseline")} if scratch else {}
        job, name = functools.partial(evaluation.scores, baseline, traces), as_typed(cell.varied)
        try:
            scores = job() if number == len(cells) else in_fresh_process(job, "this cell")
        except RltrainError as error:
            raise RltrainError(f"With {name}: {error}") if cell.varied else error from None
        if cell.varied:
            scores["overrides"] = cell.overrides
            log.info(
                "%d/%d: the policy scores %s with %s.", number, len(cells), significant(scores["return_mean"]), name
            )
        results.append(Evaluated(cell.varied, scores, traces))
    return results
