"""Writes, replaces and links files, as far as each system and file system allows."""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, BinaryIO, TypeVar

T = TypeVar("T")

HOME_VARIABLE = "USERPROFILE" if sys.platform == "win32" else "HOME"
UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
"""How file systems say that they lack a call."""

_PATIENCE_SECONDS = 10.0 if sys.platform == "win32" else 0.0


def patiently(action: Callable[[], T]) -> T:
    """Windows refuses to replace a file that a reader or a virus scanner has open, or to open one being replaced."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(0.02)
    return action()


def sync(file: IO[bytes]) -> None:
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            sync(file)
        patiently(lambda: partial.replace(path))
    finally:
        partial.unlink(missing_ok=True)
    # Windows cannot open a folder, and many network file systems cannot sync one. The file is whole either way.
    with contextlib.suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def remove_unless_open(path: Path) -> None:
    """Windows keeps a file that any process has open or mapped."""
    with contextlib.suppress(PermissionError):
        path.unlink()


def link_or_copy(source: Path, target: Path) -> None:
    """On Windows, making a link takes a privilege."""
    try:
        target.symlink_to(source, source.is_dir())
    except OSError:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)


def memory_file() -> IO[bytes]:
    """A file for processes to map. The system frees it when the last one that holds it is gone."""
    return tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
