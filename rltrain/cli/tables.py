"""Prints tables in the terminal."""

from collections.abc import Collection, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table


def plain_console() -> Console:
    """It takes no text for markup, and does not wrap lines that go to a file."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    return console


def table_of(rows: Sequence[dict[str, str]], text_columns: Collection[str]) -> Table:
    """A row has its cells by heading."""
    columns = (Column(name, justify="left" if name in text_columns else "right", overflow="fold") for name in rows[0])
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False)
    for row in rows:
        table.add_row(*row.values())
    return table
