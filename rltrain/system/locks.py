"""An inter-process lock that is released even if its holder is killed."""

import contextlib
import errno
import socket
import sys
from pathlib import Path
from typing import IO

from rltrain.system.files import UNSUPPORTED

# Long enough for a second try, after the first has cleared a dead process's marker.
_MARKER_SECONDS = 0.1


class ProcessLock:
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
                if error.errno not in (errno.ENOLCK, *UNSUPPORTED):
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
