"""`rltrain report DIR...`."""

import argparse
import json
import sys
from pathlib import Path

from rltrain.cli.tables import plain_console, table_of
from rltrain.report.aggregate import read_ranges
from rltrain.report.building import Report
from rltrain.storage.folder import shown_path
from rltrain.system.files import write_text
from rltrain.utils.settings import check

_MOST_ROWS = 30


def report(arguments: list[str]) -> None:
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
    result = Report(folders, threshold, options.ranges and read_ranges(options.ranges.expanduser()))
    ending = _write(result, folders[0])
    if options.json:
        print(json.dumps(result.to_json()))
    else:
        _print(result)
    print(ending, file=sys.stderr if options.json else sys.stdout)


def _write(report: Report, folder: Path) -> str:
    files = report.files()
    # Every report has a report-runs.csv, so without one, a file of these names is the user's own.
    if (taken := [name for name in files if (folder / name).exists()]) and "report-runs.csv" not in taken:
        return f"No page was written, since {shown_path(folder / taken[0])} is not rltrain's. Move it, or name another folder first."
    try:
        for name, text in files.items():
            write_text(folder / name, text)
    except OSError as error:
        return f"No page was written to {shown_path(folder)}: {error.strerror}. Name a folder of your own first."
    return f"Page: {shown_path(folder / 'report.html')}"


def _print(report: Report) -> None:
    console = plain_console()
    for section in report.sections + report.overall:
        rows = section.rows
        table = table_of(rows[:_MOST_ROWS], ["setting"])
        more = [f"The page has all {len(rows)} settings."] if len(rows) > _MOST_ROWS else []
        console.print(section.title, table, *more, section.caption, *section.verdicts, "", sep="\n")
    for heading, runs in report.left_out.items():
        if runs:
            print(f"{heading}:", *(f"{folder}: {reason}" for folder, reason in runs.items()), sep="\n  ")
    for note in report.notes:
        print(note)
