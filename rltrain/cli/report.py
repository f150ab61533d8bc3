"""`rltrain report DIR...`."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2
from rich import box
from rich.console import Console
from rich.table import Column, Table

from rltrain.base.settings import check
from rltrain.report import charts, tables
from rltrain.report.grouping import group_runs
from rltrain.report.ranking import Ranking, rank
from rltrain.report.runs import find_runs
from rltrain.storage.folder import shown_path
from rltrain.system.files import write_text

_MOST_ROWS = 30


def main(arguments: list[str]) -> int:
    description = "Compares runs, grouped over seeds. Writes report.html and report.csv into the first DIR."
    parser = argparse.ArgumentParser("rltrain report", description=description)
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path, help="a run, a sweep, or any folder above them")
    parser.add_argument("--threshold", metavar="RETURN", help="default: the early stop, or 90%% of the leader's gain")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    options = parser.parse_intermixed_args(arguments)
    threshold = check("--threshold", options.threshold, float | None)
    folders = [folder.expanduser() for folder in options.folders]
    found = find_runs(folders)
    rankings = [rank(groups, threshold) for groups in group_runs(found)]
    notes = []
    if len(rankings) > 1:
        notes.append("These runs differ in env, budget or opponent, so each kind is ranked apart.")
    if found.failed or found.unfinished:
        notes.append("Failed and unfinished runs count in no figure.")
    left_out = {"Failed runs": found.failed, "Unfinished runs": found.unfinished}
    template = jinja2.Template(resources.files("rltrain.report").joinpath("page.html").read_text(), autoescape=True)
    title = ", ".join(folder.resolve().name for folder in folders[:5])
    page = template.render(title=title, notes=notes, rankings=rankings, left_out=left_out, tables=tables, charts=charts)
    try:
        write_text(folders[0] / "report.html", page)
        write_text(folders[0] / "report.csv", tables.csv_text(rankings))
        ending = f"Page: {shown_path(folders[0] / 'report.html')}"
    except OSError as error:
        ending = f"No page was written to {shown_path(folders[0])}: {error.strerror}. Name a folder of your own first."
    if options.json:
        groups = [row.figures for ranking in rankings for row in ranking.rows]
        verdicts = [verdict for ranking in rankings for verdict in ranking.verdicts]
        listed = {"failed": list(map(str, found.failed)), "unfinished": list(map(str, found.unfinished))}
        print(json.dumps({"groups": groups, **listed, "notes": notes + verdicts}))
    else:
        _print(rankings, notes, left_out)
    print(ending, file=sys.stderr if options.json else sys.stdout)
    return 0


def _print(rankings: Sequence[Ranking], notes: Sequence[str], left_out: dict[str, dict[Path, str]]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    for ranking in rankings:
        columns = (
            Column(name, justify="left" if name == "setting" else "right", overflow="fold")
            for name in tables.headings(ranking)
        )
        table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False)
        for row in ranking.rows[:_MOST_ROWS]:
            table.add_row(*tables.cells(row, ranking))
        more = [f"The page has all {len(ranking.rows)} settings."] if len(ranking.rows) > _MOST_ROWS else []
        console.print(ranking.title, table, *more, tables.caption(ranking), *ranking.verdicts, "", sep="\n")
    for heading, runs in left_out.items():
        if runs:
            print(f"{heading}:", *(f"{folder}: {reason}" for folder, reason in runs.items()), sep="\n  ")
    for note in notes:
        print(note)
