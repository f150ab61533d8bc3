"""An `.npz` file's arrays, read some rows at a time. NumPy would load each whole, and float64 is twice what replay keeps."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from rltrain.base.errors import SettingError
from rltrain.base.trees import Array
from rltrain.datasets.pieces import KEY


def columns_of(path: Path) -> dict[str, "Column"]:
    with _opened(path) as archive:
        return {name.removesuffix(".npy"): Column(path, name) for name in archive.namelist() if name.endswith(".npy")}


class Column:
    def __init__(self, path: Path, member: str) -> None:
        self._path, self._member = path, member
        with self._reading():
            self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    def chunks(self, rows: int) -> Iterator[Array]:
        with self._reading() as member:
            # A table that is stored by columns, as pandas gives it, has no row until its last column is read.
            whole = (
                np.frombuffer(member.read(), self.dtype).reshape(self.shape, order="F") if self._by_columns else None
            )
            for start in range(0, self.shape[0], rows):
                shape = (min(rows, self.shape[0] - start), *self.shape[1:])
                if whole is None:
                    yield np.frombuffer(member.read(shape[0] * self.row_bytes), self.dtype).reshape(shape)
                else:
                    yield whole[start : start + rows]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[zipfile.ZipExtFile]:
        with _opened(self._path) as archive, archive.open(self._member) as member:
            assert isinstance(member, zipfile.ZipExtFile)
            read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            self.shape, self._by_columns, self.dtype = read_header(member)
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
