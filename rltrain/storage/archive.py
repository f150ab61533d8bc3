"""The file format of checkpoints and policies: a zip of one JSON tree and its `.npy` arrays, with no pickle."""

import json
import zipfile
from collections import deque
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from rltrain.storage.migrations import FORMAT
from rltrain.storage.migrations.checkpoints import migrate_checkpoint
from rltrain.system.files import replacing
from rltrain.utils.errors import CheckpointError
from rltrain.utils.trees import Array

_MAP_FROM_BYTES = 1 << 20
_TAGGED: dict[str, Callable[[Any], Any]] = {
    "@tuple": tuple,
    "@items": dict,
    "@set": set,
    "@scalar": lambda fields: np.dtype(fields[0]).type(fields[1]),
    "@deque": lambda fields: deque(*fields),
    "@tensor": lambda array: import_module("torch").from_numpy(np.array(array)),
}


class DamagedArchiveError(CheckpointError):
    pass


def write_archive(path: Path, parts: dict[str, Any]) -> None:
    arrays: list[Array] = []
    text = json.dumps({"format": FORMAT, "parts": _encode(parts, arrays)})
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("state.json", text)
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(array))
                # Straight from the array's own memory, so a large replay is never held twice.
                member.write(array.reshape(-1).view(np.uint8).data)


def read_archive(path: Path, parts: Sequence[str] | None = None) -> dict[str, Any]:
    """The chosen parts, each checked against its CRC-32. Large arrays are read-only maps of the file."""
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            saved = json.loads(archive.read("state.json"))
            if saved["format"] <= FORMAT:
                read = {name: _decode(saved["parts"][name], archive, file) for name in parts or saved["parts"]}
                return migrate_checkpoint(read, saved["format"], path)
        except MemoryError:
            raise
        # A flipped bit can surface as nearly any exception of the zip or array readers.
        except Exception as error:
            raise DamagedArchiveError(f"{path} is damaged ({error}).") from error
    raise CheckpointError(
        f"{path} has format {saved['format']}, and this rltrain reads up to {FORMAT}. Upgrade rltrain."
    )


def check_storable(value: Any) -> None:
    _encode(value, [])


def _encode(value: Any, arrays: list[Array]) -> Any:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays.append(np.asarray(value, order="C"))
        return {"@array": len(arrays) - 1}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("@") for key in value):
            return {key: _encode(item, arrays) for key, item in value.items()}
        return {"@items": _encode([list(pair) for pair in value.items()], arrays)}
    if isinstance(value, deque):
        return {"@deque": _encode([list(value), value.maxlen], arrays)}
    if isinstance(value, set):
        return {"@set": _encode(list(value), arrays)}
    if hasattr(value, "requires_grad"):
        return {"@tensor": _encode(value.numpy(force=True), arrays)}
    if isinstance(value, tuple):
        return {"@tuple": _encode(list(value), arrays)}
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        # As a Python number it would round differently in the arithmetic after a resume.
        return {"@scalar": [value.dtype.name, value.item()]}
    if value is None or isinstance(value, str | int | float):
        return value
    raise CheckpointError(
        f"A state_dict holds a {type(value).__name__}. Only numbers, text, arrays, tensors and containers of those can be saved."
    )


def _decode(value: Any, archive: zipfile.ZipFile, file: BinaryIO) -> Any:
    if isinstance(value, list):
        return [_decode(item, archive, file) for item in value]
    if not isinstance(value, dict):
        return value
    if "@array" in value:
        return _read_array(archive.getinfo(f"{value['@array']}.npy"), archive, file)
    for tag, kind in _TAGGED.items():
        if tag in value:
            return kind(_decode(value[tag], archive, file))
    return {key: _decode(item, archive, file) for key, item in value.items()}


def _read_array(entry: zipfile.ZipInfo, archive: zipfile.ZipFile, file: BinaryIO) -> Array:
    with archive.open(entry) as member:
        start = file.tell()
        # Reading to the end makes zipfile compare the checksum.
        while member.read(_MAP_FROM_BYTES):
            pass
    file.seek(start)
    npy.read_magic(file)
    shape, _, dtype = npy.read_array_header_1_0(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    if entry.file_size >= _MAP_FROM_BYTES:
        return np.memmap(file, dtype, "r", file.tell(), shape)
    return np.frombuffer(bytearray(file.read(start + entry.file_size - file.tell())), dtype).reshape(shape)
