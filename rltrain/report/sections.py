"""Puts figures into words and pictures. The terminal and the page show the same sections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rltrain.report.aggregate import Ranges
from rltrain.report.charts import COLOURS, Chart, curves, intervals, learning_curve
from rltrain.report.ranking import Ranking


@dataclass
class Section:
    title: str
    rows: list[dict[str, str]]
    """A table's cells, by heading."""
    caption: str
    charts: list[Chart]
    verdicts: Sequence[str] = ()


def ranking_section(ranking: Ranking, number: int) -> Section:
    has_successes = any(row["success_rate"] is not None for row in ranking.rows)
    rows = [
        _first_cells(row, group.label, "")
        | {
            "best": _cell(row["best_mean"]),
            "reached": f"{row['reached']}/{row['n']}",
            "steps": _cell(row["steps_to_threshold"], ",.0f"),
            "seconds": _cell(row["seconds_to_threshold"], ",.1f"),
            "P(#1 beats it)": _cell(row["leader_beats"], ".0%"),
        }
        | ({"success": _cell(row["success_rate"], ".0%")} if has_successes else {})
        for row, group in zip(ranking.rows, ranking.groups, strict=True)
    ]
    caption = (
        "Mean, interquartile mean (IQM) and its interval are of final scores; best is the mean of each run's best "
        f"evaluation. Steps and seconds are medians to a return of {ranking.threshold:g}."
    )
    clock, charts = "updates" if ranking.groups[0].runs[0].budget.is_offline else "env steps", []
    for column, (name, axis) in enumerate({"steps": clock, "seconds": "seconds of training"}.items()):
        drawn = [(group.label, learning_curve(group.runs, column)) for group in ranking.groups[: len(COLOURS)]]
        charts.append(curves(f"curves-{number}-{name}", ranking.title, (axis, "return"), drawn, ranking.threshold))
    return Section(ranking.title, rows, caption, charts, ranking.verdicts)


def aggregate_section(aggregate: list[dict[str, Any]], ranges: Ranges) -> Section:
    leader, rows = aggregate[0], []
    for row in aggregate:
        odds = leader["improvement"].get(row["label"])
        cell = f"{odds['probability']:.0%} ({_interval(odds, '.0%')})" if odds else "-"
        rows.append(_first_cells(row, row["label"], ".2f") | {"P(#1 beats it)": cell})
    drawn = {row["label"]: row for row in aggregate[: len(COLOURS)]}
    parts = ("thresholds", "ci_low", "share", "ci_high")
    profiles = [(label, np.array([row["profile"][part] for part in parts])) for label, row in drawn.items()]
    charts = [
        intervals("iqm", "IQM of normalised scores", drawn, "iqm"),
        curves("profiles", "Performance profiles", ("normalised score", "share of runs above it"), profiles, None),
    ]
    if others := {label: odds for label, odds in leader["improvement"].items() if label in drawn}:
        title = f"Probability of improvement by {leader['label']}"
        charts.append(intervals("improvement", title, others, "probability"))
    used = [f"{name}: {' and '.join(map(_cell, ranges[name]))}" for name in leader["envs"]]
    caption = f"Final scores, normalised so that these are 0 and 1. {'; '.join(used)}."
    return Section(f"Over {len(used)} env{'s' * (len(used) > 1)}", rows, caption, charts)


def _first_cells(row: dict[str, Any], label: str, form: str) -> dict[str, str]:
    scores = {"mean": _cell(row["mean"], form), "IQM": _cell(row["iqm"], form), "95% interval": _interval(row, form)}
    return {"#": str(row["rank"]), "setting": label, "n": str(row["n"])} | scores


def _interval(row: dict[str, Any], form: str) -> str:
    return "-" if row["ci_low"] is None else f"{_cell(row['ci_low'], form)} to {_cell(row['ci_high'], form)}"


def _cell(value: float | None, form: str = "") -> str:
    if value is None:
        return "-"
    return format(value, form or (",.0f" if abs(value) >= 1000 else ".1f" if abs(value) >= 10 else ".3g"))
