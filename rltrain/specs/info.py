"""An env's `info`: as a step's columns and back, and as statistics. A nested key is named by its path: `cost/heat`.

In columns, a value is stored as float64 under "info/KEY". Beside it, "info/KEY:kind" says whether the value was absent,
a bool, an integer or a float, so that the env's own functions get back what they gave.
"""

import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, TypeAlias
from urllib.parse import quote, unquote

import numpy as np

from rltrain.utils.redaction import redacted
from rltrain.utils.trees import Array

INFO, KIND = "info/", ":kind"
SUCCESS_KEYS = ("is_success", "success")
_KINDS = {"b": 1, "i": 2, "u": 2, "f": 3}
_DTYPES = {1: np.bool_, 2: np.int64, 3: np.float64}
# Larger arrays, such as pictures, would take more room than the observations.
_LARGEST_ARRAY = 256
Info: TypeAlias = Mapping[Any, Any]


class InfoReadError(Exception):
    """A function read `info` when it was given none."""


def numeric_info(info: Mapping[Any, Any], prefix: str = INFO) -> dict[str, Array]:
    """The numbers and small numeric arrays in `info`, at any depth, by column name."""
    columns: dict[str, Array] = {}
    for key, value in info.items():
        name = prefix + quote(str(key), safe="")
        if isinstance(value, Mapping):
            columns |= numeric_info(value, f"{name}/")
        elif (is_numpy := isinstance(value, int | float | np.generic | np.ndarray | list | tuple)) or _is_scalar(value):
            try:
                array = np.asarray(value if is_numpy else as_number(value))
            except ValueError:
                continue
            if array.dtype.kind in _KINDS and 0 < array.size <= _LARGEST_ARRAY:
                columns |= {name: array.astype(np.float64), name + KIND: np.array(_KINDS[array.dtype.kind], np.uint8)}
    return columns


def infos_from(columns: Mapping[str, Array], count: int) -> list[dict[str, Any]]:
    """The `info` of each of `count` rows."""
    infos: list[dict[str, Any]] = [{} for _ in range(count)]
    for name in (name for name in columns if name + KIND in columns):
        *parents, key = map(unquote, name.removeprefix(INFO).split("/"))
        for kind, dtype in _DTYPES.items():
            rows = np.flatnonzero(columns[name + KIND] == kind)
            values: Array = columns[name][rows].astype(dtype)
            for row, value in zip(rows.tolist(), values.tolist() if values.ndim == 1 else values, strict=True):
                node = infos[row]
                for parent in parents:
                    node = node.setdefault(parent, {})
                node[key] = value
    return infos


class InfoTotals(dict[str, list[float]]):
    """The sum, count, minimum and maximum of each scalar in `info`, by its tag."""

    def add_info(self, prefix: str, info: Info) -> None:
        for key, value in info.items():
            if isinstance(value, float | int):
                self._merge(f"{prefix}{key}", value, 1, value, value)
            elif isinstance(value, Mapping):
                self.add_info(f"{prefix}{key}/", value)
            elif (number := as_number(value)) is not None:
                self._merge(f"{prefix}{key}", number, 1, number, number)

    def add_totals(self, *others: "InfoTotals") -> None:
        for totals in others:
            for tag, entry in totals.items():
                self._merge(tag, *entry)

    def means(self) -> dict[str, float]:
        return {tag: total / count for tag, (total, count, _, _) in self.items() if count}

    def _merge(self, tag: str, total: float, count: float, low: float, high: float) -> None:
        # A key may quote one of the env's arguments, as in `latency/URL`.
        entry = self.get(tag) or self.setdefault(redacted(tag), [0.0, 0, low, high])
        entry[0] += total
        entry[1] += count
        if low < entry[2]:
            entry[2] = low
        if high > entry[3]:
            entry[3] = high


def info_of_row(info: Info, row: int) -> dict[Any, Any]:
    """One env's part of a vector env's `info`, where `_key` says which rows have `key`."""
    own = {}
    for key, values in info.items():
        if not str(key).startswith("_") and (f"_{key}" not in info or info[f"_{key}"][row]):
            if isinstance(values, dict):
                own[key] = info_of_row(values, row)
            elif isinstance(values, np.ndarray) and values.ndim and len(values) > row:
                own[key] = values[row]
    return own


def as_number(value: Any) -> float | None:
    """`None` unless it is a single number, of any library's type."""
    if not (isinstance(value, float | int) or _is_scalar(value)):
        return None
    return float(value.item() if hasattr(value, "item") else value)


def _is_scalar(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real | Decimal) or (hasattr(value, "numel") and value.numel() == 1)
