"""An `.npz` file with D4RL's names, or one that the `imitation` library wrote."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from rltrain.datasets.dataset import KEY, Column
from rltrain.datasets.table import COLUMNS, ReadRules, TableDataSet
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.trees import Array

_LOOK_ALIKES = {
    "observations": ("obs", "states"),
    "terminals": ("dones", "done", "terminated", "terminations", "is_terminal"),
    "timeouts": ("truncated", "truncations"),
    "next_observations": ("next_obs", "next_states"),
}
_IMITATION_ARRAYS = ("obs", "acts", "indices", "terminal")


def open_npz(path: Path, rules: ReadRules) -> TableDataSet:
    with _opened(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
    columns = {name.removesuffix(".npy"): _stored_column(path, name) for name in members}
    if columns.keys() >= set(_IMITATION_ARRAYS):
        columns = _from_imitation(columns)
    needed = ("observations", "actions", "terminals", *["rewards"] * rules.needs_outcomes)
    others = [name for name in columns if name not in COLUMNS]
    for name in (name for name in COLUMNS if name not in columns and name != "action_masks"):
        near = [other for other in others if other in _LOOK_ALIKES.get(name, ()) or suggest(other, [name])]
        if name in needed or near:
            hint = f"If {near[0]} is that, rename it." if near else f"It has: {', '.join(columns) or 'none'}."
            if "is_first" in columns:
                hint += " Each row needs the action taken at its observation, which Dreamer logs in the next row."
            raise SettingError(KEY, f"{path} has no array named {name}. {hint}")
    return TableDataSet(columns, rules)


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
    return others | {name: Column.of(array) for name, array in arrays.items()}


def _stored_column(path: Path, name: str) -> Column:
    """`numpy.load` would read the array whole, and float64 takes twice the memory that replay needs for it."""
    with _opened(path) as archive, archive.open(name) as member:
        read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        (shape, is_fortran, dtype), offset = read_header(member), member.tell()

    def read(rows: int) -> Iterator[Array]:
        with _opened(path) as archive, archive.open(name) as member:
            member.read(offset)
            if is_fortran:
                # Such an array, as pandas gives it, has no complete row until its last column is read.
                yield from Column.of(np.frombuffer(member.read(), dtype).reshape(shape, order="F")).chunks(rows)
                return
            for start in range(0, shape[0], rows):
                part = (min(rows, shape[0] - start), *shape[1:])
                yield np.frombuffer(member.read(math.prod(part) * dtype.itemsize), dtype).reshape(part)

    return Column(shape, dtype, read)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except SettingError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise SettingError(KEY, f"{path} is damaged, or is not what numpy.savez writes: {error}.") from None
