"""Checks a component's settings against its annotations, so that each range is stated once."""

import enum
import functools
import inspect
import math
import numbers
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, ParamSpec

from rltrain.utils.errors import SettingError


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf
    excludes_low: bool = False

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high and not (self.excludes_low and value == self.low)

    def __str__(self) -> str:
        low = f"above {self.low:g}" if self.excludes_low else f"of at least {self.low:g}"
        return low if self.high == math.inf else f"{low} and at most {self.high:,.15g}"


MOST_WORKERS = 1024

Count = Annotated[int, Range(1, 1e12)]
Natural = Annotated[int, Range(0, 2**64)]
EnvCount = Annotated[int, Range(1, 100_000)]
WorkerCount = Annotated[int, Range(1, MOST_WORKERS)]
Episodes = Annotated[int, Range(0, 1e6)]
Repeats = Annotated[int, Range(1, 10_000)]
"""A count for each step or batch, such as epochs or the n of n-step returns."""
Width = Annotated[int, Range(0, 65_536)]
Positive = Annotated[float, Range(0, excludes_low=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Rate = Annotated[float, Range(0, 1, excludes_low=True)]

P = ParamSpec("P")


class _MismatchError(Exception):
    """The value is not of this kind. The argument says what would be."""


def check(key: str, value: Any, annotation: Any) -> Any:
    """`value` in its clean form (1e6 as an int, "All" as its enum member), or a `SettingError`."""
    try:
        return _convert(value, annotation)
    except _MismatchError as wanted:
        shown = "null" if value is None else repr(value)
        raise SettingError(key, f"must be {wanted}, not {shown}.") from None


def checked(init: Callable[P, None]) -> Callable[P, None]:
    """Makes a constructor pass each of its arguments through `check`."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            bound.arguments[name] = check(name, value, signature.parameters[name].annotation)
        init(*bound.args, **bound.kwargs)

    return wrapper


def _convert(value: Any, annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return _first_match(value, arguments)
    if origin is Annotated:
        return _number(value, *arguments)
    if annotation in (int, float):
        return _number(value, annotation)
    if origin is Literal:
        return _choice(value, {word: word for word in arguments})
    if isinstance(annotation, enum.EnumMeta):
        members: Mapping[str, Any] = annotation.__members__
        return _choice(value, {member.value: member for member in members.values()})
    if origin is Sequence:
        if not isinstance(value, list | tuple):
            raise _MismatchError("a list in square brackets")
        try:
            return [_convert(item, arguments[0]) for item in value]
        except _MismatchError as wanted:
            raise _MismatchError(f"a list with each item {wanted}") from None
    plain = {bool: "true or false", str: "text", type(None): "null", Mapping: "a mapping in braces"}
    kind = origin or annotation
    if kind in plain and not isinstance(value, kind):
        raise _MismatchError(plain[kind])
    return value


def _first_match(value: Any, alternatives: Sequence[Any]) -> Any:
    wanted = []
    for alternative in alternatives:
        try:
            return _convert(value, alternative)
        except _MismatchError as mismatch:
            wanted.append(str(mismatch))
    raise _MismatchError(", or ".join(wanted))


def _number(value: Any, kind: type, bounds: Range | None = None) -> Any:
    # A count's upper bound is mentioned only if the value exceeds it.
    is_too_high = bounds and isinstance(value, int | float) and value > bounds.high
    shown = replace(bounds, high=math.inf) if bounds and bounds.high > 1 and not is_too_high else bounds
    wanted = _MismatchError(f"{'a whole' if kind is int else 'a finite'} number {shown or ''}".strip())
    if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
        raise wanted
    try:
        number = float(value)
    except (ValueError, OverflowError):
        raise wanted from None
    if not math.isfinite(number) or (bounds and number not in bounds):
        raise wanted
    if kind is float:
        return number
    if not number.is_integer():
        raise wanted
    return int(value) if isinstance(value, numbers.Integral) else int(number)


def _choice(value: Any, choices: Mapping[str, Any]) -> Any:
    if isinstance(value, str) and value.lower() in choices:
        return choices[value.lower()]
    raise _MismatchError(f"one of {', '.join(choices)}" if len(choices) > 1 else next(iter(choices)))
