"""A whole report, and the files that it is written as."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from rltrain.report import charts, tables
from rltrain.report.aggregate import Aggregate, aggregate, env_name
from rltrain.report.grouping import by_env, group_runs, other_differences
from rltrain.report.ranking import Ranking, rank
from rltrain.report.runs import find_runs
from rltrain.report.tasks import assign_evaluations

_MOST_DIFFERENCES = 8


@dataclass
class Report:
    title: str
    rankings: list[Ranking]
    aggregate: Aggregate
    notes: list[str]
    left_out: dict[str, dict[Path, str]]


def build_report(
    folders: Sequence[Path], threshold: float | None, ranges: Mapping[str, tuple[float, float]] | None
) -> Report:
    found = find_runs(folders)
    versions = assign_evaluations(found.finished)
    tasks = group_runs(found)
    rankings = [rank(groups, threshold) for groups in tasks]
    groups = [group for groups in tasks for group in groups]
    overall = aggregate(groups, ranges)
    notes = overall.notes + versions
    if len(rankings) > 1:
        notes.append("These runs differ in env, evaluation or budget, so each kind is ranked apart.")
    for alike in by_env(groups):
        if differences := other_differences(alike):
            more = (
                f"; and {len(differences) - _MOST_DIFFERENCES} more keys"
                if len(differences) > _MOST_DIFFERENCES
                else ""
            )
            notes.append(
                f"On {env_name(alike[0])}, the settings also differ in {'; '.join(differences[:_MOST_DIFFERENCES])}{more}."
            )
    if found.failed or found.unfinished:
        notes.append("Failed and unfinished runs count in no figure.")
    title = ", ".join(folder.resolve().name for folder in folders[:5])
    return Report(
        title,
        rankings,
        overall,
        notes,
        {
            "Failed runs": found.failed,
            "Unfinished runs": found.unfinished,
            "Runs with no env, and so no score": found.unscored,
        },
    )


def files_of(report: Report) -> dict[str, str]:
    """Each file's text, by its name."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("rltrain", "report"), autoescape=True)
    curves = [charts.curve_charts(ranking, number) for number, ranking in enumerate(report.rankings, 1)]
    overall = charts.aggregate_charts(report.aggregate)
    page = templates.get_template("page.html").render(
        **vars(report), curve_charts=curves, aggregate_charts=overall, tables=tables, charts=charts
    )
    files = {"report.html": page, "report.csv": tables.csv_text(report.rankings)}
    files |= {
        "report-runs.csv": tables.runs_csv(report.rankings),
        "report-curves.csv": tables.curves_csv(report.rankings),
    }
    for chart in (*overall, *(chart for pair in curves for chart in pair)):
        files[f"report-{chart.name}.svg"] = templates.get_template("chart.svg").render(chart=chart, charts=charts)
    return files
