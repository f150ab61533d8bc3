"""Writes CSV whose numbers read back exactly, and whose text a spreadsheet cannot take for a formula."""

import codecs
import csv
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from rltrain.utils.trees import Array

_ROWS_AT_ONCE = 2048


def write_csv(file: IO[bytes], header: Sequence[str], blocks: Iterable[Sequence[Array | Sequence[Any]]]) -> None:
    """A block is some rows, as one column for each name: a numeric vector, or a list of text, numbers and `None`.

    In a vector, a bool is written as 0 or 1, and NaN as an empty cell.
    """
    writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
    writer.writerows([_cells(header)] if header else [])
    for columns in blocks:
        for start in range(0, max(map(len, columns), default=0), _ROWS_AT_ONCE):
            writer.writerows(zip(*(_cells(column[start : start + _ROWS_AT_ONCE]) for column in columns), strict=True))


def inert(text: str) -> str:
    """Puts an apostrophe before text that begins like a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else text


def _cells(column: Array | Sequence[Any]) -> list[Any]:
    if not isinstance(column, np.ndarray):
        return [inert(value) if isinstance(value, str) else value for value in column]
    if column.dtype.kind != "f":
        return list((column.view(np.uint8) if column.dtype.kind == "b" else column).tolist())
    # NumPy gives the shortest text that reads back as the same value of the column's own dtype.
    return list(np.where(np.isnan(column), "", column.astype(str)).tolist())
