"""A ranking's table, for the terminal, the page and the CSV."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from rltrain.report.ranking import Ranking, Row, as_text

_HEADINGS = (
    "#",
    "setting",
    "n",
    "mean",
    "IQM",
    "95% interval",
    "best",
    "reached",
    "steps",
    "seconds",
    "P(#1 beats it)",
)


def headings(ranking: Ranking) -> list[str]:
    return [*_HEADINGS, "success"] if _has_successes(ranking) else list(_HEADINGS)


def cells(row: Row, ranking: Ranking) -> list[str]:
    figures = row.figures
    interval = "-" if figures["ci_low"] is None else f"{number(figures['ci_low'])} to {number(figures['ci_high'])}"
    return [
        str(figures["rank"]),
        row.label,
        str(figures["n"]),
        number(figures["mean"]),
        number(figures["iqm"]),
        interval,
        "-" if figures["best_mean"] is None else number(figures["best_mean"]),
        f"{figures['reached']}/{figures['n']}",
        _or_dash(figures["steps_to_threshold"], ",.0f"),
        _or_dash(figures["seconds_to_threshold"], ",.1f"),
        _or_dash(figures["leader_beats"], ".0%"),
        *([_or_dash(figures["success_rate"], ".0%")] if _has_successes(ranking) else []),
    ]


def caption(ranking: Ranking) -> str:
    return (
        "Mean, interquartile mean (IQM) and its interval are of final scores; best is the mean of each run's best "
        f"evaluation. Steps and seconds are medians to a return of {ranking.threshold:g}."
    )


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"


def csv_text(rankings: Sequence[Ranking]) -> str:
    rows = [row.figures for ranking in rankings for row in ranking.rows]
    info_keys = dict.fromkeys(key for row in rows for key in row["info"])
    flat = [
        {"task": row["task"]}
        | row["params"]
        | {k: v for k, v in row.items() if k not in ("params", "runs", "info")}
        | {f"info/{key}": row["info"].get(key) for key in info_keys}
        for row in rows
    ]
    file = io.StringIO()
    if flat:
        writer = csv.writer(file)
        writer.writerows(map(_inert, line) for line in (flat[0], *(row.values() for row in flat)))
    return file.getvalue()


def _has_successes(ranking: Ranking) -> bool:
    return any(row.figures["success_rate"] is not None for row in ranking.rows)


def _or_dash(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if value is None or isinstance(value, int | float):
        return value
    text = as_text(value)
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else text
