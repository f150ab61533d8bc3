"""The fixed lists of formats by which a table's text becomes numbers and dates.

A number format is SQL around the placeholder `{0}`, and gives NULL for a cell that it does not fit.
"""

import contextlib
import re
from collections.abc import Sequence
from datetime import UTC, datetime

POINT = "try_cast({0} AS DOUBLE)"
COMMA = "CASE WHEN NOT contains({0}, '.') THEN try_cast(replace({0}, ',', '.') AS DOUBLE) END"
# Typographic minus signs, and the spaces and apostrophes that separate thousands.
_TIDIED = "trim(translate({0}, '\u2212\u00a0\u202f\u2019''', '-    '))"


def _with_thousands(plain: str, mark: str) -> str:
    is_grouped = f"regexp_full_match({_TIDIED}, '[+-]?[1-9]\\d?\\d?([{mark} ]\\d\\d\\d)+([^{mark}\\d ]\\d*)?')"
    joined = f"replace(replace({_TIDIED}, '{mark}', ''), ' ', '')"
    return f"CASE WHEN {is_grouped} THEN {plain.format(joined)} ELSE {plain.format(_TIDIED)} END"


_TRUTH = "CASE WHEN lower(trim({0})) IN ('true', 'yes', 'on') THEN 1 WHEN lower(trim({0})) IN ('false', 'no', 'off') THEN 0 END"
GROUPED_POINT, GROUPED_COMMA = _with_thousands(POINT, ","), _with_thousands(COMMA, ".")
NUMBER_FORMATS = (POINT, COMMA, GROUPED_POINT, GROUPED_COMMA, _TRUTH)

HOLDS_A_VALUE = r"regexp_matches({0}, '^[^\pL#]*\pN')"
"""Text such as `Bad` or `#DIV/0!` stands for no reading. But to drop `(3.5)` or `12 kg` would be to misread the file."""

_CLOCK_AT = "greatest(strpos({0}, ':') - 2, 1)"
_CLOCK = f"substr({{0}}, {_CLOCK_AT})"
DAY = f"CASE WHEN contains({{0}}, ':') THEN left({{0}}, {_CLOCK_AT} - 1) ELSE {{0}} END"
"""A timestamp's text before the time of day. A log has few different days, so each is parsed only once."""
SECONDS_OF_DAY = f"""CASE WHEN NOT contains({{0}}, ':') THEN 0
    WHEN {_CLOCK} LIKE '__:__:__' THEN epoch(try_cast({_CLOCK} AS TIME))
    WHEN upper(right(trim({{0}}), 2)) IN ('AM', 'PM') THEN epoch(try_strptime(
        translate({_CLOCK}, ' \u202f', ''), ['%I:%M:%S%p', '%I:%M%p', '%I:%M:%S.%n%p']) - TIMESTAMP '1900-01-01')
    ELSE try(epoch(CAST('1970-01-01 ' ||
        replace(replace(replace(trim({_CLOCK}), ',', '.'), ' +', '+'), ' -', '-') AS TIMESTAMPTZ))) END"""

_DATES: tuple[str, ...] = ("%Y %m %d", "%Y.%m.%d", "%Y%m%d", "%d.%m.%Y", "%d.%m.%y")
_DATES += ("%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%a %d %b %Y", "%A %d %B %Y", "%A %B %d %Y")
DATE_ORDERS = {"day first": (*_DATES, "%d %m %Y", "%d %m %y"), "month first": (*_DATES, "%m %d %Y", "%m %d %y")}
SHORT_YEAR_FIRST = ("%y %m %d", "%y.%m.%d")


def seconds_of_date(text: str, patterns: Sequence[str]) -> float | None:
    """Since 1970, or `None` if no format fits. A time of day with no date is on day 0."""
    if not (words := re.sub(r"[-/,\s]+", " ", text.removesuffix("T")).strip()):
        return 0.0
    for pattern in patterns:
        with contextlib.suppress(ValueError):
            return datetime.strptime(words, pattern).replace(tzinfo=UTC).timestamp()
    return None
