"""Writes, replaces, links and locks files, as far as each system and file system allows."""

import contextlib
import errno
import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, BinaryIO, TypeVar

T = TypeVar("T")

HOME_VARIABLE = "USERPROFILE" if sys.platform == "win32" else "HOME"
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
"""The error numbers with which a file system reports that it does not support a call."""

_RETRY_SECONDS = 10.0 if sys.platform == "win32" else 0.0
# Long enough for a second try, after the first has cleared a dead process's marker.
_MARKER_SECONDS = 0.1


def patiently(action: Callable[[], T]) -> T:
    """Retries on Windows, which cannot replace a file that is open elsewhere, or open one that is being replaced."""
    deadline = time.monotonic() + _RETRY_SECONDS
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
        if error.errno not in _UNSUPPORTED:
            raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes atomically: the file replaces `path` only once it is complete and synced to disk."""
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
    """Windows cannot delete a file that a process has open or memory-mapped, so it is left there."""
    with contextlib.suppress(PermissionError):
        path.unlink()


def link_or_copy(source: Path, target: Path) -> None:
    """Copies if a symbolic link cannot be made, since that needs a privilege on Windows."""
    try:
        target.symlink_to(source, source.is_dir())
    except OSError:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)


def memory_file() -> IO[bytes]:
    """An unnamed file for shared memory, which the system frees when the last process closes it."""
    return tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)


class ProcessLock:
    """It is released even if its holder is killed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.spans_machines = True
        """False once the file system has turned out to have no locks."""
        self._held = contextlib.ExitStack()

    def try_acquire(self) -> bool:
        with contextlib.ExitStack() as held:
            file = held.enter_context(self.path.open("ab"))
            try:
                is_ours = _try_system_lock(file)
            except OSError as error:
                if error.errno not in (errno.ENOLCK, *_UNSUPPORTED):
                    raise
                self.spans_machines = False
                is_ours = self._try_marker(held)
            if is_ours:
                self._held = held.pop_all()
            return is_ours

    def release(self) -> None:
        self._held.close()

    def _try_marker(self, held: contextlib.ExitStack) -> bool:
        """A marker file for each machine, since a stale marker of another machine would block a job that has moved."""
        import filelock

        marker = filelock.SoftFileLock(f"{self.path}-{socket.gethostname()}", _MARKER_SECONDS, thread_local=False)
        try:
            held.enter_context(marker)
        except filelock.Timeout:
            return False
        return True


def _try_system_lock(file: IO[bytes]) -> bool:
    if sys.platform != "win32":
        # filelock uses `flock`, and a simulator that forks in native code would inherit that lock and keep it.
        with contextlib.suppress(ImportError):
            import fcntl

            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return False
            return True
    import filelock

    return filelock.lock_descriptor(file.fileno(), blocking=False)
