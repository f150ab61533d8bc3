"""Casts a table file's columns to float64 numbers and times, with NaN for no reading, by the formats in `cells.py`."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rltrain.datasets import cells
from rltrain.datasets.table_file import TableFile, literal
from rltrain.utils.trees import Array

_SAMPLED_ROWS, _SAMPLED_CELLS = 100_000, 2000
_MISFIT = -1.2345678e308
"""Stands for a cell that holds a value in another format than the one tried."""
_HASH = "CASE WHEN {0} NOT NULL THEN hash({0}) >> 11 END"
"""A text's hash, in the 53 bits that a float64 holds."""
_NUMBER_TYPES = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\([\d, ]+\)|BOOLEAN")
_TIME_TYPES = re.compile(r"(DATE|TIME|INTERVAL)[\w ]*")


class Times(NamedTuple):
    """A file's time column, whose dates may be in either order until the other files have been seen."""

    readings: dict[str, Array]
    """By each order of day and month that fits. A column of plain numbers has the one key `number`."""
    example: str = ""
    """A date that the orders disagree on, if there is one."""


class Caster:
    def __init__(self, file: TableFile, missing: Sequence[float | str]) -> None:
        self.file = file
        self._missing_texts = ", ".join(literal(code) for code in missing if isinstance(code, str))
        numbers = (code for code in (np.nan, *missing) if not isinstance(code, str))
        self._missing_numbers = ", ".join(f"'{float(code)}'::DOUBLE" for code in numbers)
        self.decimal_marks: set[str] = set()
        """The marks that the columns scanned so far have shown."""

    @contextlib.contextmanager
    def scan(self, numbers: Sequence[int], labels: Sequence[int] = (), time: int | None = None) -> Iterator["Scan"]:
        """Passes over the file once for these columns, and a second time if any may not be in the file's usual format."""
        shown = self._shown_marks([*numbers, *([] if time is None else [time])])
        self.decimal_marks |= {mark for _, mark in shown}
        mark, usual = (",", cells.COMMA) if self.decimal_marks == {","} else (".", cells.POINT)
        # A locale in which 1.239 is a whole number may separate cells by anything but commas.
        is_in_doubt = len(self.decimal_marks) > 1 or not (self.decimal_marks or self.file.separator == ",")
        texts = self._text_columns(numbers)
        unsettled = [at for at in texts if (at, mark) not in shown]
        selected = {f"n{at}": self._number(at, usual) for at in numbers}
        selected |= {f"marked{at}": f"contains(c{at}::VARCHAR, '{mark}')" for at in unsettled}
        # A row of totals has no time, and may be written in another style.
        selected["is_step"] = "true" if time is None else rf"regexp_matches(c{time}::VARCHAR, '\d')"
        selected |= {f"l{at}": f"nullif(trim(c{at}::VARCHAR), '')" for at in labels}
        selected |= {} if time is None else self._time_parts(time, usual)
        with contextlib.ExitStack() as cleanup:
            first = cleanup.enter_context(self.file.staged(selected))
            unusual = texts if is_in_doubt else self._unusual(first, texts, unsettled)
            formats = list(enumerate(cells.NUMBER_FORMATS))
            tried = {f"n{at}_{number}": self._number(at, text) for at in unusual for number, text in formats}
            second = cleanup.enter_context(self.file.staged(tried)) if tried else ""
            yield Scan(self.file, first, second, unusual)

    def _text(self, position: int) -> str:
        text = f"c{position}::VARCHAR"
        return f"CASE WHEN trim({text}) NOT IN ({self._missing_texts}) THEN {text} END" if self._missing_texts else text

    def _text_columns(self, positions: Sequence[int]) -> list[int]:
        return [at for at in positions if not _NUMBER_TYPES.fullmatch(self.file.types[at])]

    def _shown_marks(self, positions: Sequence[int]) -> set[tuple[int, str]]:
        """Each column with each decimal mark that its first rows show, by a number that fits that mark and not the other."""
        if not (texts := self._text_columns(positions)):
            return set()
        point, comma = (f"{sql.format('cell')} NOT NULL" for sql in (cells.GROUPED_POINT, cells.GROUPED_COMMA))
        found = self.file.fetch(
            f"""SELECT DISTINCT place, if({point}, '.', ',') FROM (
                FROM (SELECT unnest({texts}) AS place, unnest([{", ".join(map(self._text, texts))}]) AS cell
                    FROM ({self.file.rows} LIMIT {_SAMPLED_ROWS}))
                WHERE regexp_matches(cell, '^[^:]*[.,][^:]*$') LIMIT {_SAMPLED_CELLS}) WHERE ({point}) != ({comma})"""
        )
        return set(found)

    def _number(self, position: int, number_format: str) -> str:
        if not self._text_columns([position]):
            return f"c{position}::DOUBLE"
        number, is_misfit = (sql.format(self._text(position)) for sql in (number_format, cells.HOLDS_A_VALUE))
        return f"coalesce(({number})::DOUBLE, CASE WHEN {is_misfit} THEN {_MISFIT} END)"

    def _time_parts(self, position: int, number_format: str) -> dict[str, str]:
        text = self._text(position)
        if _TIME_TYPES.fullmatch(self.file.types[position]):
            return {
                "number": "NULL::DOUBLE",
                "day": f"CASE WHEN c{position} NOT NULL THEN '' END",
                "seconds": f"epoch(c{position})",
            }
        number = f"CASE WHEN NOT contains({text}, ':') THEN {number_format.format(text)} END"
        has_day = f"contains({text}, ':') OR ({number} IS NULL AND trim({text}) != '')"
        day = f"CASE WHEN {has_day} THEN {cells.DAY.format(text)} END"
        return {"number": number, "day": day, "seconds": cells.SECONDS_OF_DAY.format(text)}

    def _unusual(self, staged: str, texts: list[int], unsettled: list[int]) -> list[int]:
        """The columns that have a cell which the usual format does not fit, or none that it does.

        A column is also unusual if it has not shown its decimal mark, and has both 987 and 1.239. Decimals have a fixed
        number of places or trimmed zeros, and neither looks like that. Thousands from another locale do.
        """

        def test(at: int) -> str:
            is_whole = f"NOT marked{at} AND is_step AND abs(n{at}) < 1000 AND n{at} NOT IN ({self._missing_numbers})"
            has_both = f"coalesce(bool_or(marked{at}) AND bool_or(CASE WHEN {is_whole} THEN true END), false)"
            return f"min(n{at}) <= {_MISFIT}" + f" OR {has_both}" * (at in unsettled)

        found = self.file.fetch(f"SELECT {', '.join(map(test, texts))} FROM {staged}")[0] if texts else ()
        return [at for at, is_unusual in zip(texts, found, strict=True) if is_unusual is not False]


class Scan:
    """The columns that `Caster.scan` has staged."""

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
                    f"{file.cell(position, row)}, which is ambiguous: it may be {chosen[row]:g} or {values[row]:g}. Write "
                    "the column with no thousands separators, or if these are decimals, with a point and four places"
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
