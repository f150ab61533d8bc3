"""An env's `info` as a step's columns, and back.

A value is stored as float64 under "info/KEY". Beside it, "info/KEY:kind" says whether the value was absent, a bool, an
integer or a float, so that the env's own functions get back what they gave.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from rltrain.utils.trees import Array

INFO, KIND = "info/", ":kind"
_KINDS = {"b": 1, "i": 2, "u": 2, "f": 3}
_DTYPES = {1: np.bool_, 2: np.int64, 3: np.float64}
# Larger arrays, such as pictures, would take more room than the observations.
_LARGEST_ARRAY = 256


class InfoReadError(Exception):
    """A function read `info` when it was given none."""


def numeric_info(info: Mapping[Any, Any], prefix: str = INFO) -> dict[str, Array]:
    """The numbers and small numeric arrays in `info`, at any depth, by column name."""
    columns: dict[str, Array] = {}
    for key, value in info.items():
        name = prefix + quote(str(key), safe="")
        if isinstance(value, Mapping):
            columns |= numeric_info(value, f"{name}/")
        elif isinstance(value, int | float | np.generic | np.ndarray | list | tuple):
            try:
                array = np.asarray(value)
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
