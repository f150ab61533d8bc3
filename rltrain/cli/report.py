"""`rltrain report DIR...`."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from rltrain.report import tables
from rltrain.report.aggregate import read_ranges
from rltrain.report.building import Report, build_report, files_of
from rltrain.storage.folder import shown_path
from rltrain.system.files import write_text
from rltrain.utils.settings import check

_MOST_ROWS = 30


def main(arguments: list[str]) -> int:
    description = "Compares runs, grouped over seeds. Writes a page, SVG figures and CSV files into the first DIR."
    parser = argparse.ArgumentParser("rltrain report", description=description)
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path, help="a run, a sweep, or any folder above them")
    parser.add_argument("--threshold", metavar="RETURN", help="default: the early stop, or 90%% of the leader's gain")
    parser.add_argument(
        "--ranges", metavar="F.csv", type=Path, help="lines of env,low,high: the scores that count as 0 and 1"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    options = parser.parse_intermixed_args(arguments)
    threshold = check("--threshold", options.threshold, float | None)
    folders = [folder.expanduser() for folder in options.folders]
    report = build_report(folders, threshold, options.ranges and read_ranges(options.ranges.expanduser()))
    ending = _write(report, folders[0])
    if options.json:
        groups = [row.figures for ranking in report.rankings for row in ranking.rows]
        verdicts = [verdict for ranking in report.rankings for verdict in ranking.verdicts]
        failed, unfinished, unscored = (list(map(str, runs)) for runs in report.left_out.values())
        figures = {"groups": groups, "aggregate": report.aggregate.rows, "ranges": report.aggregate.ranges}
        print(
            json.dumps(
                figures
                | {"failed": failed, "unfinished": unfinished, "unscored": unscored, "notes": report.notes + verdicts}
            )
        )
    else:
        _print(report)
    print(ending, file=sys.stderr if options.json else sys.stdout)
    return 0


def _write(report: Report, folder: Path) -> str:
    try:
        for name, text in files_of(report).items():
            write_text(folder / name, text)
    except OSError as error:
        return f"No page was written to {shown_path(folder)}: {error.strerror}. Name a folder of your own first."
    return f"Page: {shown_path(folder / 'report.html')}"


def _print(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000

    def show(title: str, headings: Sequence[str], rows: list[list[str]], *lines: str) -> None:
        columns = (Column(name, justify="left" if name == "setting" else "right", overflow="fold") for name in headings)
        table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False)
        for cells in rows[:_MOST_ROWS]:
            table.add_row(*cells)
        more = [f"The page has all {len(rows)} settings."] if len(rows) > _MOST_ROWS else []
        console.print(title, table, *more, *lines, "", sep="\n")

    for ranking in report.rankings:
        rows = [tables.cells(row, ranking) for row in ranking.rows]
        show(ranking.title, tables.headings(ranking), rows, tables.caption(ranking), *ranking.verdicts)
    if (overall := report.aggregate).rows:
        rows = [tables.aggregate_cells(row, overall) for row in overall.rows]
        show(f"Over {len(overall.ranges)} envs", tables.AGGREGATE_HEADINGS, rows, tables.aggregate_caption(overall))
    for heading, runs in report.left_out.items():
        if runs:
            print(f"{heading}:", *(f"{folder}: {reason}" for folder, reason in runs.items()), sep="\n  ")
    for note in report.notes:
        print(note)
