"""Presents a report: as sections that the terminal and the page both show, and as figures, CSV files and JSON."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.report import charts
from rltrain.report.aggregate import Ranges, aggregate
from rltrain.report.grouping import assign_code_versions, assign_evaluations, group_runs, other_differences
from rltrain.report.ranking import Ranking
from rltrain.report.runs import Found, as_text
from rltrain.report.tradeoffs import tradeoff_charts
from rltrain.utils.csv_files import write_csv

_LEFT_OUT = {"failed": "Failed runs", "unfinished": "Unfinished runs", "unscored": "Runs with no env, and so no score"}
_RUN_COLUMNS = ("env_steps", "eval_return", "best_eval_return", "success_rate", "train_seconds")
_LIMIT_COLUMNS = ("bound", "value", "ci_high", "met")


@dataclass
class Section:
    title: str
    rows: list[dict[str, str]]
    """A table's cells, by heading."""
    caption: str
    charts: list[charts.Chart]
    verdicts: Sequence[str] = ()


class Report:
    def __init__(self, folders: Sequence[Path], threshold: float | None, ranges: Ranges | None) -> None:
        self.title, self._found = ", ".join(folder.resolve().name for folder in folders[:5]), Found(folders)
        assign_code_versions(self._found.finished)
        versions = assign_evaluations(self._found.finished)
        by_task = group_runs(self._found)
        self._rankings = [Ranking(rivals, threshold) for rivals in by_task]
        groups = [group for rivals in by_task for group in rivals]
        self._aggregate, self._ranges, self.notes = aggregate(groups, ranges)
        self.overall = [_aggregate_section(self._aggregate, self._ranges)] if self._aggregate else []
        self.sections = [_ranking_section(ranking, number) for number, ranking in enumerate(self._rankings, 1)]
        self.left_out = {heading: self._found.left_out[kind] for kind, heading in _LEFT_OUT.items()}
        self.notes += versions
        if len(self._rankings) > 1:
            self.notes.append("These runs differ in env, evaluation or budget, so each kind is ranked apart.")
        self.notes += other_differences(groups)
        if self._found.left_out["failed"] or self._found.left_out["unfinished"]:
            self.notes.append("Failed and unfinished runs count in no figure.")

    def to_json(self) -> dict[str, Any]:
        return {
            "groups": [row for ranking in self._rankings for row in ranking.rows],
            "aggregate": self._aggregate,
            "ranges": self._ranges,
            **{kind: list(map(str, self._found.left_out[kind])) for kind in _LEFT_OUT},
            "notes": self.notes + [verdict for ranking in self._rankings for verdict in ranking.verdicts],
        }

    def files(self) -> dict[str, str]:
        """Each file's text, by its name."""
        files = {"report.html": charts.render("page.html", **vars(self))}
        for chart in (chart for section in self.overall + self.sections for chart in section.charts):
            files[f"report-{chart.file_name}.svg"] = charts.render("chart.svg", chart=chart)
        runs, points = [], []
        for ranking in self._rankings:
            for label, run in ((group.label, run) for group in ranking.groups for run in group.runs):
                about = {"run": str(run.folder), "env": run.settings.get("env.id"), "task": ranking.title}
                about |= {"setting": label, "seed": run.settings["seed"]}
                runs.append(
                    about | {name: run.summary.get(name) for name in _RUN_COLUMNS} | _limit_columns(run.summary)
                )
                points += [about | {"step": int(x), "seconds": time, "return": y} for x, time, y in run.curve.tolist()]
        tables = {"report": map(_flat, self.to_json()["groups"]), "report-runs": runs, "report-curves": points}
        return files | {f"{name}.csv": _as_csv(list(rows)) for name, rows in tables.items()}


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    infos = {f"{kind}/{key}": mean for kind in ("info", "info_per_step") for key, mean in row[kind].items()}
    infos |= _limit_columns(row)
    figures = {name: value for name, value in row.items() if not isinstance(value, dict | list)}
    return {"task": row["task"], **row["params"], **figures, **infos}


def _limit_columns(figures: dict[str, Any]) -> dict[str, Any]:
    verdicts = figures.get("limits", {})
    return {f"limits/{key}/{name}": verdicts[key][name] for key in verdicts for name in _LIMIT_COLUMNS}


def _as_csv(rows: Sequence[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        return value if value is None or isinstance(value, int | float) else as_text(value)

    file, header = io.BytesIO(), list(dict.fromkeys(name for row in rows for name in row))
    write_csv(file, header, [[[cell(row.get(name)) for row in rows] for name in header]])
    return file.getvalue().decode()


def _ranking_section(ranking: Ranking, number: int) -> Section:
    has_successes = any(row["success_rate"] is not None for row in ranking.rows)
    limited = dict.fromkeys(key for row in ranking.rows for key in row.get("limits", ()))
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
        | {f"limit on {key}": _limit_cell(row, key) for key in limited}
        for row, group in zip(ranking.rows, ranking.groups, strict=True)
    ]
    caption = (
        "Mean, interquartile mean (IQM) and its interval are of final scores; best is the mean of each run's best "
        f"evaluation. Steps and seconds are medians to a return of {ranking.threshold:g}."
    )
    if limited:
        caption += " A limit shows its mean value, the highest of the runs' 95% upper bounds, and how many runs met it."
    clock, plots = "updates" if ranking.groups[0].runs[0].budget.is_offline else "env steps", []
    for column, (name, axis) in enumerate({"steps": clock, "seconds": "seconds of training"}.items()):
        drawn = [
            (group.label, charts.learning_curve(group.runs, column)) for group in ranking.groups[: len(charts.COLOURS)]
        ]
        plots.append(
            charts.curves(f"curves-{number}-{name}", ranking.title, (axis, "return"), drawn, ranking.threshold)
        )
    plots += tradeoff_charts(ranking.groups, ranking.title, number)
    return Section(ranking.title, rows, caption, plots, ranking.verdicts)


def _limit_cell(row: dict[str, Any], key: str) -> str:
    if not (verdict := row.get("limits", {}).get(key)):
        return "-"
    value, high = (_cell(verdict[name], ".4g") for name in ("value", "ci_high"))
    return f"{value} ({high}) of {verdict['bound']:g}, met {verdict['runs_met']}/{row['n']}"


def _aggregate_section(aggregate: list[dict[str, Any]], ranges: Ranges) -> Section:
    leader, rows = aggregate[0], []
    for row in aggregate:
        odds = leader["improvement"].get(row["label"])
        cell = f"{odds['probability']:.0%} ({_interval(odds, '.0%')})" if odds else "-"
        rows.append(_first_cells(row, row["label"], ".2f") | {"P(#1 beats it)": cell})
    drawn = {row["label"]: row for row in aggregate[: len(charts.COLOURS)]}
    parts = ("thresholds", "ci_low", "share", "ci_high")
    profiles = [(label, np.array([row["profile"][part] for part in parts])) for label, row in drawn.items()]
    plots = [
        charts.intervals("iqm", "IQM of normalised scores", drawn, "iqm"),
        charts.curves(
            "profiles", "Performance profiles", ("normalised score", "share of runs above it"), profiles, None
        ),
    ]
    if others := {label: odds for label, odds in leader["improvement"].items() if label in drawn}:
        title = f"Probability of improvement by {leader['label']}"
        plots.append(charts.intervals("improvement", title, others, "probability"))
    used = [f"{name}: {' and '.join(map(_cell, ranges[name]))}" for name in leader["envs"]]
    caption = f"Final scores, normalised so that these are 0 and 1. {'; '.join(used)}."
    return Section(f"Over {len(used)} env{'s' * (len(used) > 1)}", rows, caption, plots)


def _first_cells(row: dict[str, Any], label: str, form: str) -> dict[str, str]:
    scores = {"mean": _cell(row["mean"], form), "IQM": _cell(row["iqm"], form), "95% interval": _interval(row, form)}
    return {"#": str(row["rank"]), "setting": label, "n": str(row["n"])} | scores


def _interval(row: dict[str, Any], form: str) -> str:
    return "-" if row["ci_low"] is None else f"{_cell(row['ci_low'], form)} to {_cell(row['ci_high'], form)}"


def _cell(value: float | None, form: str = "") -> str:
    if value is None:
        return "-"
    return format(value, form or (",.0f" if abs(value) >= 1000 else ".1f" if abs(value) >= 10 else ".3g"))
