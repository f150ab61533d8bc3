"""One CSV or Parquet file, read by DuckDB: its column names, and any of its columns as float64 with NaN for no reading.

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

from rltrain.datasets import cells
from rltrain.datasets.dataset import KEY
from rltrain.utils.csv_files import inert
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array

_SEPARATORS = ",;\t|"
_TITLE_ROWS, _HEAD_ROWS, _HEAD_BYTES, _STAGED_CELLS = 100, 200, 1 << 20, 2_000_000
_SAMPLED_ROWS, _SAMPLED_CELLS = 100_000, 2000
_MISFIT = -1.2345678e308
"""Stands for a cell that holds a value in another format than the one tried."""
_HASH = "CASE WHEN {0} NOT NULL THEN hash({0}) >> 11 END"
"""Of a text, in the 53 bits that a float64 holds."""
_NUMBER_TYPES = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\([\d, ]+\)|BOOLEAN")
_TIME_TYPES = re.compile(r"(DATE|TIME|INTERVAL)[\w ]*")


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


class Times(NamedTuple):
    """A file's time column, whose dates may be in either order until the other files have been seen."""

    readings: dict[str, Array]
    """By each order of day and month that fits. A column of plain numbers has the one key `number`."""
    example: str = ""
    """A date that the orders disagree on, if there is one."""


class TableFile:
    def __init__(self, engine: Engine, path: Path, wanted: Sequence[str], missing_texts: Sequence[str]) -> None:
        """Reads only the file's beginning. The header is the row that has most of the `wanted` names."""
        self.path, self._engine = path, engine
        self._missing_texts, self._separator = ", ".join(map(_literal, missing_texts)), ""
        self.decimal_marks: set[str] = set()
        """Those of the columns that have been scanned."""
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

    @contextlib.contextmanager
    def scan(self, numbers: Sequence[int], labels: Sequence[int] = (), time: int | None = None) -> Iterator["Scan"]:
        """Passes over the file once for these columns, and a second time if any is not in the file's usual format."""
        self.decimal_marks |= self._decimal_marks([*numbers, *([] if time is None else [time])])
        usual = cells.COMMA if self.decimal_marks == {","} else cells.POINT
        # Semicolons come with a locale in which 1.239 is a whole number.
        is_in_doubt = len(self.decimal_marks) > 1 or (self._separator == ";" and not self.decimal_marks)
        selected = {f"n{at}": self._number(at, usual) for at in numbers}
        selected |= {f"l{at}": f"nullif(trim(c{at}::VARCHAR), '')" for at in labels}
        selected |= {} if time is None else self._time_parts(time, usual)
        with contextlib.ExitStack() as cleanup:
            first, texts = cleanup.enter_context(self._staged(selected)), self._text_columns(numbers)
            unusual = texts if is_in_doubt else self._unusual(first, texts)
            formats = list(enumerate(cells.NUMBER_FORMATS))
            tried = {f"n{at}_{number}": self._number(at, text) for at in unusual for number, text in formats}
            second = cleanup.enter_context(self._staged(tried)) if tried else ""
            yield Scan(self, first, second, unusual)

    def cell(self, position: int, row: int) -> str:
        """For a message."""
        (text,) = self.fetch(f"SELECT c{position}::VARCHAR FROM ({self._rows}) LIMIT 1 OFFSET {row}")[0]
        return f"has {text!r} in column {self.names[position]!r}, data row {row + 1:,}"

    def texts(self, position: int) -> Array:
        query = f"SELECT coalesce(trim(c{position}::VARCHAR), '') AS text FROM ({self._rows})"
        with self._reading():
            return np.asarray(self._engine.connection.execute(query).fetchnumpy()["text"])

    def fetch(self, query: str) -> list[Any]:
        with self._reading():
            return self._engine.connection.execute(query).fetchall()

    def fetch_columns(self, staged: str, *expressions: str) -> Iterator[Array]:
        """As many at once as take little memory, since each query has a fixed cost."""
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
        self.names, self._types = (
            list(part) for part in zip(*(row[:2] for row in self.fetch(f"DESCRIBE FROM {source}")), strict=True)
        )
        self._rows = f"FROM {source} AS file({', '.join(f'c{at}' for at in range(len(self.names)))})"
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
        header, head, self._separator = max(found, key=lambda candidate: likeness(candidate[0]))
        self.names = [cell.strip() for cell in header if cell is not None] or [""]
        width, skipped = len(self.names), head.index(header) + 1
        self._types, body = ["VARCHAR"] * width, [row for row in head[skipped:] if any(row[1:])]
        # A row that is shorter than nine tenths of the others may be cut off within a number.
        lengths = sorted(min(width, len(row) - row.count(None)) for row in body) or [1]
        is_whole = f"c{lengths[len(lengths) // 10] - 1} NOT NULL"
        cases = [
            f"WHEN {test} THEN error('{problem}. The row begins: ' || left(concat_ws(' | ', c0, c1), 60))"
            for problem, test in self._broken_rows().items()
        ]
        cases += [f"WHEN trim(c{at}) != '' THEN true" for at in range(width)]
        self._rows = f"""SELECT {", ".join(f"CASE WHEN {is_whole} THEN c{at} END AS c{at}" for at in range(width))}
            FROM (FROM {self._csv(self._separator, width + 1)} OFFSET {skipped}) WHERE CASE {" ".join(cases)} END"""

    def _broken_rows(self) -> dict[str, str]:
        """For each fault that would put cells in the wrong columns or hide rows, the SQL that finds it in a row."""
        width, two_numbers = len(self.names), rf"[\r\n]([^\r\n]*\d[{self._separator}]){{2}}"
        holds_rows = (f"(strlen(c{at}) > {width} AND regexp_matches(c{at}, '{two_numbers}'))" for at in range(width))
        # The first cell of a second header may begin with a byte-order mark.
        named = {f"trim(c{at})": _literal(name) for at, name in enumerate(self.names) if at and name}
        is_header = [f"{cell} IN ({', '.join(map(_literal, filter(None, self.names)))})" for cell in list(named)[:2]]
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

    def _text(self, position: int) -> str:
        text = f"c{position}::VARCHAR"
        return f"CASE WHEN trim({text}) NOT IN ({self._missing_texts}) THEN {text} END" if self._missing_texts else text

    def _text_columns(self, positions: Sequence[int]) -> list[int]:
        return [at for at in positions if not _NUMBER_TYPES.fullmatch(self._types[at])]

    def _decimal_marks(self, positions: Sequence[int]) -> set[str]:
        """Only a number that fits one mark and not the other shows which it is. Other columns may hold anything."""
        if not (texts := ", ".join(map(self._text, self._text_columns(positions)))):
            return set()
        point, comma = (f"{sql.format('cell')} NOT NULL" for sql in (cells.GROUPED_POINT, cells.GROUPED_COMMA))
        found = self.fetch(
            f"""SELECT DISTINCT if({point}, '.', ',') FROM (
                FROM (SELECT unnest([{texts}]) AS cell FROM ({self._rows} LIMIT {_SAMPLED_ROWS}))
                WHERE regexp_matches(cell, '^[^:]*[.,][^:]*$') LIMIT {_SAMPLED_CELLS}) WHERE ({point}) != ({comma})"""
        )
        return {mark for (mark,) in found}

    def _number(self, position: int, number_format: str) -> str:
        if not self._text_columns([position]):
            return f"c{position}::DOUBLE"
        number, is_misfit = (sql.format(self._text(position)) for sql in (number_format, cells.HOLDS_A_VALUE))
        return f"coalesce(({number})::DOUBLE, CASE WHEN {is_misfit} THEN {_MISFIT} END)"

    def _time_parts(self, position: int, number_format: str) -> dict[str, str]:
        text = self._text(position)
        if _TIME_TYPES.fullmatch(self._types[position]):
            return {
                "number": "NULL::DOUBLE",
                "day": f"CASE WHEN c{position} NOT NULL THEN '' END",
                "seconds": f"epoch(c{position})",
            }
        number = f"CASE WHEN NOT contains({text}, ':') THEN {number_format.format(text)} END"
        has_day = f"contains({text}, ':') OR ({number} IS NULL AND trim({text}) != '')"
        day = f"CASE WHEN {has_day} THEN {cells.DAY.format(text)} END"
        return {"number": number, "day": day, "seconds": cells.SECONDS_OF_DAY.format(text)}

    def _unusual(self, staged: str, texts: list[int]) -> list[int]:
        """The columns that have a cell which the usual format does not fit, or none that it does."""
        tests = ", ".join(f"min(n{at}) <= {_MISFIT}" for at in texts)
        found = self.fetch(f"SELECT {tests} FROM {staged}")[0] if texts else ()
        return [at for at, has_misfit in zip(texts, found, strict=True) if has_misfit is not False]

    @contextlib.contextmanager
    def _staged(self, selected: dict[str, str]) -> Iterator[str]:
        """Writes these expressions to a temporary file, so that they can be fetched one column at a time."""
        with tempfile.TemporaryDirectory(dir=self._engine.scratch) as folder:
            path, columns = Path(folder, "staged"), ", ".join(f"{sql} AS {name}" for name, sql in selected.items())
            self.fetch(
                f"""COPY (SELECT {columns} FROM ({self._rows})) TO {_literal(str(path))} (FORMAT parquet,
                COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0, ROW_GROUP_SIZE {_STAGED_CELLS // len(selected)})"""
            )
            yield f"read_parquet({_path(path)}, hive_partitioning = false)"

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            if "not utf-8" in str(error).lower():
                raise self.fault('is not UTF-8 text. Save it as UTF-8, which Excel calls "CSV UTF-8"') from None
            cause = re.split(r"\n\s*\n|Possible ", str(error))[0].removeprefix("Invalid Input Error: ")
            raise self.fault(f"cannot be read: {' '.join(cause.split())[:300].rstrip('.')}") from None


class Scan:
    """The columns that one pass over a file has read."""

    def __init__(self, file: TableFile, first: str, second: str, unusual: list[int]) -> None:
        self._file, self._first, self._second, self._unusual = file, first, second, unusual

    def numbers(self, positions: Sequence[int]) -> Iterator[Array]:
        usual = self._file.fetch_columns(self._first, *(f"n{at}" for at in positions if at not in self._unusual))
        return (self._by_any_format(at) if at in self._unusual else next(usual) for at in positions)

    def _by_any_format(self, position: int) -> Array:
        file, chosen, furthest = self._file, None, -1
        for values in file.fetch_columns(self._second, *(f"n{position}_{n}" for n in range(len(cells.NUMBER_FORMATS)))):
            if (is_misfit := values == _MISFIT).any():
                furthest = max(furthest, int(is_misfit.argmax()))
            elif chosen is None or np.isnan(chosen).all():
                chosen = values
            elif (differs := np.abs(values - chosen) > 0).any():
                row = int(differs.argmax())
                raise file.fault(
                    f"{file.cell(position, row)}, which is ambiguous: it may be {chosen[row]:g} or {values[row]:g}. Save "
                    "the file with decimal points and no thousands separators"
                )
        if chosen is None:
            raise file.fault(
                f"{file.cell(position, furthest)}, which is not a number in the format of the rest. Write it as a plain "
                "number, or if it stands for no reading, add it to data.missing"
            )
        return chosen

    def labels(self, position: int) -> Array:
        """A number for each different text."""
        return next(self._file.fetch_columns(self._first, _HASH.format(f"l{position}")))

    def times(self, position: int) -> Times:
        file = self._file
        numbers = next(file.fetch_columns(self._first, "number"))
        days = file.fetch(
            f"SELECT DISTINCT {_HASH.format('day')}, day FROM {self._first} WHERE day NOT NULL ORDER BY 1"
        )
        *in_orders, year_first = (
            np.array([cells.seconds_of_date(day, patterns) for _, day in days], np.float64)
            for patterns in (*cells.DATE_ORDERS.values(), cells.SHORT_YEAR_FIRST)
        )
        dates = dict(zip(cells.DATE_ORDERS, in_orders, strict=True))
        # A row for units or totals has words in place of a time.
        is_words = np.array([bool(re.match(r"[\W_]*([^\W\d]|$)", day)) for _, day in days], np.bool_)
        if np.isnan(in_orders).all() and is_words.all():
            return Times({"number": numbers})
        keys, seconds = file.fetch_columns(self._first, _HASH.format("day"), "seconds")
        has_day = ~np.isnan(keys)
        which = np.array([key for key, _ in days], np.float64).searchsorted(keys).clip(max=len(days) - 1)
        readings, furthest = {}, 0
        for order, found in dates.items():
            midnights = np.where(has_day, found[which], np.nan)
            is_misfit = np.where(np.isnan(midnights), has_day & ~is_words[which], np.isnan(seconds))
            if (is_misfit := is_misfit | ~np.isnan(numbers)).any():
                furthest = max(furthest, int(is_misfit.argmax()))
            else:
                readings[order] = midnights + seconds
        if not readings:
            raise file.fault(
                f"{file.cell(position, furthest)}, which is not a time in the format of the rest. Write times as "
                "2025-03-31 21:00:00"
            )
        # Nearly any such date fits the year first too, but the wrong order puts consecutive days a year apart.
        if (~is_words).any() and all(np.ptp(year_first[~is_words]) < np.ptp(dates[o][~is_words]) for o in readings):
            row = int((has_day & ~is_words[which]).argmax())
            raise file.fault(f"{file.cell(position, row)}, where the year may come first. Write dates as YYYY-MM-DD")
        differing = np.flatnonzero(np.abs(in_orders[0] - in_orders[1]) > 0)
        return Times(readings, days[differing[0]][1].strip() if len(differing) else "")


def _folded(name: str) -> str:
    return re.sub(r"^[#']|[\s_\"]", "", unicodedata.normalize("NFKC", name).casefold())


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _path(path: Path) -> str:
    """DuckDB takes any path for a glob."""
    return _literal(glob.escape(str(path)))
