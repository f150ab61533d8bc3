"""Tables, for the terminal, the page and the CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from rltrain.report.aggregate import Aggregate
from rltrain.report.ranking import Ranking, Row, as_text
from rltrain.report.runs import Run

AGGREGATE_HEADINGS = ("#", "setting", "n", "mean", "IQM", "95% interval", "P(#1 beats it)")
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


def aggregate_cells(row: dict[str, Any], aggregate: Aggregate) -> list[str]:
    leader = aggregate.rows[0]["improvement"].get(row["label"])
    chance = f"{leader['probability']:.0%} ({leader['ci_low']:.0%} to {leader['ci_high']:.0%})" if leader else "-"
    interval = f"{row['ci_low']:.2f} to {row['ci_high']:.2f}"
    return [str(row["rank"]), row["label"], str(row["n"]), f"{row['mean']:.2f}", f"{row['iqm']:.2f}", interval, chance]


def aggregate_caption(aggregate: Aggregate) -> str:
    ranges = "; ".join(f"{name}: {number(low)} and {number(high)}" for name, (low, high) in aggregate.ranges.items())
    return f"Final scores, normalised so that these are 0 and 1. {ranges}."


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"


def csv_text(rankings: Sequence[Ranking]) -> str:
    rows = [row.figures for ranking in rankings for row in ranking.rows]
    infos = ("info", "info_per_step")
    info_keys = dict.fromkeys((kind, key) for kind in infos for row in rows for key in row[kind])
    flat = [
        {"task": row["task"]}
        | row["params"]
        | {k: v for k, v in row.items() if k not in ("params", "runs", *infos)}
        | {f"{kind}/{key}": row[kind].get(key) for kind, key in info_keys}
        for row in rows
    ]
    return _as_csv(flat)


def runs_csv(rankings: Sequence[Ranking]) -> str:
    """A line for each run."""
    names = ("env_steps", "eval_return", "best_eval_return", "success_rate", "train_seconds")
    return _as_csv([about | {name: run.summary.get(name) for name in names} for about, run in _runs(rankings)])


def curves_csv(rankings: Sequence[Ranking]) -> str:
    """A line for each evaluation of each run."""
    points = ((about, point) for about, run in _runs(rankings) for point in run.curve.tolist())
    return _as_csv(
        [about | {"step": int(step), "seconds": seconds, "return": score} for about, (step, seconds, score) in points]
    )


def _runs(rankings: Sequence[Ranking]) -> Iterator[tuple[dict[str, Any], Run]]:
    for ranking in rankings:
        for row in ranking.rows:
            for run in row.runs:
                about = {"run": str(run.folder), "env": run.settings.get("env.id"), "task": ranking.title}
                yield about | {"setting": row.label, "seed": run.settings["seed"]}, run


def _as_csv(rows: Sequence[dict[str, Any]]) -> str:
    file = io.StringIO()
    if rows:
        csv.writer(file).writerows(map(_inert, line) for line in (rows[0], *(row.values() for row in rows)))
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
