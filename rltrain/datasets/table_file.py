"""One CSV or Parquet file, read by DuckDB: its column names, and a query for its rows.

No column's name enters a query, since columns are selected by position. Paths and other text enter as quoted literals.
"""

import contextlib
import difflib
import glob
import re
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np

from rltrain.datasets.dataset import KEY
from rltrain.utils.csv_files import inert
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array

_SEPARATORS = ",;\t|"
_TITLE_ROWS, _HEAD_ROWS, _HEAD_BYTES, _STAGED_CELLS = 100, 200, 1 << 20, 2_000_000


class Engine(NamedTuple):
    connection: duckdb.DuckDBPyConnection
    scratch: Path


@contextlib.contextmanager
def open_engine() -> Iterator[Engine]:
    """DuckDB would otherwise download an extension whenever a path or a function calls for one."""
    with tempfile.TemporaryDirectory(prefix="rltrain-") as scratch:
        settings: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        with duckdb.connect(config=settings | {"threads": 1, "temp_directory": scratch}) as connection:
            connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            # By default it keeps what it has read from Parquet files in memory.
            connection.execute("SET enable_external_file_cache = false")
            yield Engine(connection, Path(scratch))


class TableFile:
    def __init__(self, engine: Engine, path: Path, wanted: Sequence[str]) -> None:
        """Reads only the file's beginning. The header is the row that has most of the `wanted` names."""
        self.path, self._engine = path, engine
        self.separator = ""
        self.rows: str
        """A query whose columns are `c0`, `c1` and so on, with the SQL types in `types`."""
        if path.suffix.lower() == ".parquet":
            self._open_parquet()
        else:
            self._open_csv(wanted)
        self._positions: dict[str, list[int]] = {}
        for at, name in enumerate(self.names):
            self._positions.setdefault(_folded(name), []).append(at)

    def position(self, name: str) -> int | None:
        """Case, spaces and underscores count only where two columns differ in nothing else."""
        alike = self._positions.get(_folded(name), [])
        found = [at for at in alike if self.names[at] in (name, inert(name))] or alike
        if len(found) > 1:
            raise self.fault(f"has {len(found)} columns named {name!r}. Rename all but one")
        return found[0] if found else None

    def require(self, key: str, name: str) -> int:
        if (position := self.position(name)) is None:
            by_folded = {_folded(own): own for own in self.names if own}
            near = difflib.get_close_matches(_folded(name), by_folded) + [o for o in by_folded if _folded(name) in o]
            nearest = " or ".join(repr(by_folded[own]) for own in list(dict.fromkeys(near))[:3])
            hint = f"Did you mean {nearest}?" if near else self.listing()
            raise SettingError(key, f"{self.path} has no column {name!r}. {hint}")
        return position

    def listing(self) -> str:
        return f"Its columns are: {', '.join(filter(None, self.names))}."

    def fault(self, problem: str) -> SettingError:
        return SettingError(KEY, f"{self.path} {problem}.")

    def cell(self, position: int, row: int) -> str:
        """Quotes a cell and its place, for a message."""
        (text,) = self.fetch(f"SELECT c{position}::VARCHAR FROM ({self.rows}) LIMIT 1 OFFSET {row}")[0]
        return f"has {text!r} in column {self.names[position]!r}, data row {row + 1:,}"

    def texts(self, position: int) -> Array:
        query = f"SELECT coalesce(trim(c{position}::VARCHAR), '') AS text FROM ({self.rows})"
        with self._reading():
            return np.asarray(self._engine.connection.execute(query).fetchnumpy()["text"])

    def fetch(self, query: str) -> list[Any]:
        with self._reading():
            return self._engine.connection.execute(query).fetchall()

    @contextlib.contextmanager
    def staged(self, selected: dict[str, str]) -> Iterator[str]:
        """Writes these expressions to a temporary file, so that they can be fetched one column at a time."""
        with tempfile.TemporaryDirectory(dir=self._engine.scratch) as folder:
            path, columns = Path(folder, "staged"), ", ".join(f"{sql} AS {name}" for name, sql in selected.items())
            self.fetch(
                f"""COPY (SELECT {columns} FROM ({self.rows})) TO {literal(str(path))} (FORMAT parquet,
                COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0, ROW_GROUP_SIZE {_STAGED_CELLS // len(selected)})"""
            )
            yield f"read_parquet({_path(path)}, hive_partitioning = false)"

    def fetch_columns(self, staged: str, *expressions: str) -> Iterator[Array]:
        """Fetches as many columns at once as fit in a little memory, since each query has a fixed cost."""
        count = max(1, _STAGED_CELLS // max(1, self.estimated_rows))
        selected = [f"coalesce(({sql})::DOUBLE, 'nan') AS v{number}" for number, sql in enumerate(expressions)]
        for start in range(0, len(selected), count):
            with self._reading():
                result = self._engine.connection.execute(
                    f"SELECT {', '.join(selected[start : start + count])} FROM {staged}"
                )
                columns = result.fetchnumpy()
            yield from map(np.asarray, columns.values())

    def _open_parquet(self) -> None:
        source = f"read_parquet({_path(self.path)}, hive_partitioning = false)"
        self.names, self.types = (
            list(part) for part in zip(*(row[:2] for row in self.fetch(f"DESCRIBE FROM {source}")), strict=True)
        )
        self.rows = f"FROM {source} AS file({', '.join(f'c{at}' for at in range(len(self.names)))})"
        self.estimated_rows: int = self.fetch(f"SELECT count(*) FROM {source}")[0][0]

    def _open_csv(self, wanted: Sequence[str]) -> None:
        """DuckDB splits the first rows by each separator, since no option makes its own guess right for common exports.

        By default, a footer defeats it. With `null_padding`, it takes a title for the header, and splits `1,5;2,5` at the
        commas, which give more cells.
        """
        with self.path.open("rb") as file:
            lines = (beginning := file.read(_HEAD_BYTES)).splitlines()
        if not beginning.strip(b"\xef\xbb\xbf \r\n"):
            raise self.fault("is empty")
        self.estimated_rows = self.path.stat().st_size * len(lines) // len(beginning)
        folded = set(map(_folded, wanted))

        def likeness(row: Sequence[str | None]) -> tuple[int, int]:
            names = [_folded(cell) for cell in row if cell]
            return len(folded.intersection(names)), sum(any(map(str.isalpha, name)) for name in names)

        found = []
        for separator in _SEPARATORS:
            width = 1 + max(line.count(separator.encode()) for line in lines[:_HEAD_ROWS])
            if width > 1 or separator == ",":
                head = self.fetch(f"FROM {self._csv(separator, width)} LIMIT {_HEAD_ROWS}") or [()]
                found.append((max(head[:_TITLE_ROWS], key=likeness), head, separator))
        header, head, self.separator = max(found, key=lambda candidate: likeness(candidate[0]))
        self.names = [cell.strip() for cell in header if cell is not None] or [""]
        width, skipped = len(self.names), head.index(header) + 1
        self.types, body = ["VARCHAR"] * width, [row for row in head[skipped:] if any(row[1:])]
        # A row that is shorter than nine tenths of the others may be cut off within a number.
        lengths = sorted(min(width, len(row) - row.count(None)) for row in body) or [1]
        is_whole = f"c{lengths[len(lengths) // 10] - 1} NOT NULL"
        cases = [
            f"WHEN {test} THEN error('{problem}. The row begins: ' || left(concat_ws(' | ', c0, c1), 60))"
            for problem, test in self._broken_rows().items()
        ]
        cases += [f"WHEN trim(c{at}) != '' THEN true" for at in range(width)]
        self.rows = f"""SELECT {", ".join(f"CASE WHEN {is_whole} THEN c{at} END AS c{at}" for at in range(width))}
            FROM (FROM {self._csv(self.separator, width + 1)} OFFSET {skipped}) WHERE CASE {" ".join(cases)} END"""

    def _broken_rows(self) -> dict[str, str]:
        """For each fault that would put cells in the wrong columns or hide rows, the SQL that finds it in a row."""
        width, two_numbers = len(self.names), rf"[\r\n]([^\r\n]*\d[{self.separator}]){{2}}"
        holds_rows = (f"(strlen(c{at}) > {width} AND regexp_matches(c{at}, '{two_numbers}'))" for at in range(width))
        # The first cell of a second header may begin with a byte-order mark.
        named = {f"trim(c{at})": literal(name) for at, name in enumerate(self.names) if at and name}
        is_header = [f"{cell} IN ({', '.join(map(literal, filter(None, self.names)))})" for cell in list(named)[:2]]
        differs = " OR ".join(f"{cell} != {name}" for cell, name in named.items()) or "false"
        return {
            "a row has more cells than the header. Mend or delete it": f"trim(c{width}) != ''",
            "a cell opens a quote, and takes in the rows below. Delete the quote": " OR ".join(holds_rows),
            "a second header orders the columns differently. Split the file there, and use a glob": (
                f"CASE WHEN {' AND '.join(is_header) or 'false'} THEN {differs} END"
            ),
        }

    def _csv(self, separator: str, width: int) -> str:
        """All is read as text, since DuckDB would guess the order of a date. A cell is NULL only past its line's end."""
        columns = {f"c{at}": "VARCHAR" for at in range(width)}
        return f"""read_csv({_path(self.path)}, auto_detect = false, sep = '{separator}', columns = {columns},
            header = false, quote = '"', escape = '"', nullstr = chr(1), null_padding = true, strict_mode = false,
            parallel = false, hive_partitioning = false)"""

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            if "not utf-8" in str(error).lower():
                raise self.fault('is not UTF-8 text. Save it as UTF-8, which Excel calls "CSV UTF-8"') from None
            cause = re.split(r"\n\s*\n|Possible ", str(error))[0].removeprefix("Invalid Input Error: ")
            raise self.fault(f"cannot be read: {' '.join(cause.split())[:300].rstrip('.')}") from None


def _folded(name: str) -> str:
    return re.sub(r"^[#']|[\s_\"]", "", unicodedata.normalize("NFKC", name).casefold())


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _path(path: Path) -> str:
    """DuckDB takes any path for a glob."""
    return literal(glob.escape(str(path)))
