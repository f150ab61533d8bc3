"""Lengths of time as users write them, such as `90s`, `30m` or `1h30m`."""

import re

from rltrain.utils.errors import SettingError

_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile("".join(rf"(?:(\d+(?:\.\d+)?){unit})?" for unit in _SECONDS), re.ASCII)
_MOST_DAYS = 365


def seconds_in(key: str, duration: object) -> float:
    """A bare number is refused, since Slurm would read it as minutes and most other programs as seconds."""
    if not (match := _DURATION.fullmatch(str(duration).lower())):
        raise SettingError(key, f"must be a time with a unit, such as 90s, 30m, 2h or 1h30m, not {duration!r}.")
    seconds = sum(float(count or 0) * unit for count, unit in zip(match.groups(), _SECONDS.values(), strict=True))
    if not 0 < seconds <= _MOST_DAYS * _SECONDS["d"]:
        raise SettingError(key, f"must be above 0s and at most {_MOST_DAYS}d, not {duration!r}.")
    return seconds


def as_duration(seconds: float) -> str:
    parts, rest = [], round(seconds, 3)
    for unit, length in _SECONDS.items():
        count, rest = divmod(rest, length) if length > 1 else (rest, 0)
        parts += [f"{count:g}{unit}"] if count else []
    return "".join(parts) or "0s"
