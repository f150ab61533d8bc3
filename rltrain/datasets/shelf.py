"""Named vectors in a temporary file, so that a table takes no memory beside the replay that it fills."""

import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rltrain.datasets.dataset import Column
from rltrain.utils.trees import Array


class Shelf:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  # It is closed when the shelf is collected.
        weakref.finalize(self, self._file.close)
        self._parts: dict[str, list[tuple[int, int]]] = {}
        """For each name, the offset and the length of each part that was added."""

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def add(self, name: str, values: Array) -> None:
        """Appends them to that vector, as float64."""
        self._parts.setdefault(name, []).append((self._file.seek(0, 2), len(values)))
        self._file.write(np.ascontiguousarray(values, np.float64).data)

    def __getitem__(self, name: str) -> Array:
        parts = [self._read(*part) for part in self._parts[name]]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def matrix(self, names: Sequence[str], dtype: Any) -> Column:
        """These vectors side by side. Each must have been added in one part."""
        offsets, lengths = zip(*(self._parts[name][0] for name in names), strict=True)

        def read(rows: int) -> Iterator[Array]:
            for start in range(0, lengths[0], rows):
                parts = [self._read(offset + 8 * start, min(rows, lengths[0] - start)) for offset in offsets]
                yield np.ascontiguousarray(np.array(parts, dtype).T)

        return Column((lengths[0], len(names)), np.dtype(dtype), read)

    def _read(self, offset: int, length: int) -> Array:
        self._file.seek(offset)
        self._file.readinto((values := np.empty(length)).data)
        return values
