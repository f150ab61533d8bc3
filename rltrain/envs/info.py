"""Statistics of the numbers in envs' `info`. A nested key is named by its path, as in `cost/heat`."""

import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np

Info: TypeAlias = Mapping[Any, Any]


class InfoTotals(dict[str, list[float]]):
    """The sum, count, minimum and maximum of each scalar in `info`, by its tag."""

    def add_info(self, prefix: str, info: Info) -> None:
        for key, value in info.items():
            if isinstance(value, float | int):
                self._merge(f"{prefix}{key}", value, 1, value, value)
            elif isinstance(value, Mapping):
                self.add_info(f"{prefix}{key}/", value)
            elif _is_scalar(value):
                number = float(value.item() if hasattr(value, "item") else value)
                self._merge(f"{prefix}{key}", number, 1, number, number)

    def add_totals(self, *others: "InfoTotals") -> None:
        for totals in others:
            for tag, entry in totals.items():
                self._merge(tag, *entry)

    def means(self) -> dict[str, float]:
        return {tag: total / count for tag, (total, count, _, _) in self.items() if count}

    def _merge(self, tag: str, total: float, count: float, low: float, high: float) -> None:
        entry = self.setdefault(tag, [0.0, 0, low, high])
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


def _is_scalar(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real | Decimal) or (hasattr(value, "numel") and value.numel() == 1)
