"""An `.npz` file with D4RL's names, or one that the `imitation` library wrote."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from rltrain.datasets.columns import ArrayColumn, Column
from rltrain.datasets.pieces import KEY
from rltrain.datasets.table import COLUMNS, Purpose, TableDataSet
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.trees import Array

_LOOK_ALIKES = {
    "observations": ("obs", "states"),
    "terminals": ("dones", "done", "terminated", "terminations", "is_terminal"),
    "timeouts": ("truncated", "truncations"),
    "next_observations": ("next_obs", "next_states"),
}
_IMITATION_ARRAYS = ("obs", "acts", "indices", "terminal")


def open_npz(path: Path, purpose: Purpose) -> TableDataSet:
    with _opened(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
    columns: dict[str, Column] = {name.removesuffix(".npy"): _StoredColumn(path, name) for name in members}
    if columns.keys() >= set(_IMITATION_ARRAYS):
        columns = _from_imitation(columns)
    needed = ("observations", "actions", "terminals", *["rewards"] * purpose.needs_outcomes)
    others = [name for name in columns if name not in COLUMNS]
    for name in (name for name in COLUMNS if name not in columns):
        near = [other for other in others if other in _LOOK_ALIKES.get(name, ()) or suggest(other, [name])]
        if name in needed or near:
            hint = f"If {near[0]} is that, rename it." if near else f"It has: {', '.join(columns) or 'none'}."
            if "is_first" in columns:
                hint += " Each row needs the action taken at its observation, which Dreamer logs in the next row."
            raise SettingError(KEY, f"{path} has no array named {name}. {hint}")
    return TableDataSet(columns, purpose)


def _from_imitation(columns: dict[str, Column]) -> dict[str, Column]:
    """There, `indices` splits `acts` into episodes, each has one more row of `obs`, and `terminal` has a flag for each."""
    stored = [columns.pop(name) for name in _IMITATION_ARRAYS]
    if any(column.dtype.kind not in "biuf" or not column.shape for column in stored):
        raise SettingError(KEY, f"{', '.join(_IMITATION_ARRAYS)} must be arrays of numbers.")
    observations, actions, indices, terminal = (
        next(column.chunks(max(1, column.shape[0])), np.zeros(0)) for column in stored
    )
    lengths = np.diff([0, *indices.astype(np.int64).ravel(), len(actions)])
    if lengths.min() < 1 or terminal.shape != lengths.shape or len(observations) != len(actions) + len(lengths):
        raise SettingError(KEY, "obs, acts, indices and terminal do not agree on the episodes' lengths.")
    rows = np.arange(len(actions)) + np.arange(len(lengths)).repeat(lengths)
    ends, is_terminal = np.diff(rows, append=rows[-1] + 2) > 1, terminal.astype(np.bool_).repeat(lengths)
    arrays = {
        "observations": observations[rows],
        "next_observations": observations[rows + 1],
        "actions": actions,
        "terminals": ends & is_terminal,
        "timeouts": ends & ~is_terminal,
    }
    others = {"rewards" if name == "rews" else name: column for name, column in columns.items()}
    return others | {name: ArrayColumn(array) for name, array in arrays.items()}


class _StoredColumn:
    """NumPy would load the array whole, and float64 takes twice the memory that replay needs for it."""

    def __init__(self, path: Path, member: str) -> None:
        self._path, self._member = path, member
        with self._reading():
            self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    def chunks(self, rows: int) -> Iterator[Array]:
        with self._reading() as member:
            if self._is_fortran:
                # Such an array, as pandas gives it, has no complete row until its last column is read.
                whole = np.frombuffer(member.read(), self.dtype).reshape(self.shape, order="F")
                yield from ArrayColumn(whole).chunks(rows)
                return
            for start in range(0, self.shape[0], rows):
                count = min(rows, self.shape[0] - start)
                yield np.frombuffer(member.read(count * self._row_bytes), self.dtype).reshape(count, *self.shape[1:])

    @contextlib.contextmanager
    def _reading(self) -> Iterator[zipfile.ZipExtFile]:
        with _opened(self._path) as archive, archive.open(self._member) as member:
            assert isinstance(member, zipfile.ZipExtFile)
            read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            self.shape, self._is_fortran, self.dtype = read_header(member)
            yield member


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except SettingError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise SettingError(KEY, f"{path} is damaged, or is not what numpy.savez writes: {error}.") from None
