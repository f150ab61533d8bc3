"""Starts, signals and ends processes."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import TypeAlias

if sys.platform == "win32":
    import msvcrt

    Connection: TypeAlias = connection.PipeConnection
else:
    Connection: TypeAlias = connection.Connection

# macOS can fork too, but not safely once its system libraries are loaded.
START_METHOD = "forkserver" if sys.platform == "linux" and hasattr(os, "fork") else "spawn"
_HAS_GROUPS = hasattr(os, "setsid") and hasattr(os, "killpg")
_PYTHON = (sys.executable, "-P", "-m")
_KILL_GROUP = 'trap "" INT TERM USR1 USR2; read _; kill -s KILL -- "-$0" 2>/dev/null'


class Child:
    """Runs a module in a fresh interpreter, which Ctrl-C does not reach, and which ends when this process does.

    The module gets the other end of `connection`, and the open `files`, from `inherited()`.
    """

    def __init__(self, module: str, files: Sequence[int]) -> None:
        self.connection, theirs = connection.Pipe()
        with theirs:
            if sys.platform == "win32":
                files = [msvcrt.get_osfhandle(file) for file in files]
            handles = [theirs.fileno(), *files]
            self._process = _start([*_PYTHON, module, *map(str, handles)], subprocess.DEVNULL, handles)
        # The guard's input closes when this process ends, even by a kill. It then kills the child and its descendants,
        # such as a worker that is stuck in an env, and the env's simulator.
        guard = ["/bin/sh", "-c", _KILL_GROUP] if _HAS_GROUPS else [*_PYTHON, "rltrain.system.guard"]
        self._guard = _start([*guard, str(self._process.pid)], subprocess.PIPE)

    def abort(self) -> None:
        """Ends the child. Except on Windows, its faulthandler first writes a traceback."""
        self._process.send_signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGABRT)

    def wait(self, seconds: float) -> int | None:
        """Its exit status, if it has ended by then."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode

    def kill(self) -> None:
        self._guard.communicate(b"\n")
        self.connection.close()
        self._process.wait()


def inherited() -> tuple[Connection, list[int]]:
    """In a `Child`: its connection, and its files' descriptors."""
    pipe, *files = map(int, sys.argv[1:])
    # A simulator that inherited the pipe would hide this process's death.
    _set_inheritable([pipe], False)
    if sys.platform == "win32":
        files = [msvcrt.open_osfhandle(handle, os.O_RDWR) for handle in files]
    return Connection(pipe), files


def signal_main_thread(number: int) -> None:
    """Sends a signal to this process's main thread, from any thread."""
    if sys.platform == "win32":
        # On Windows, `os.kill` ends the process without running a handler.
        signal.raise_signal(number)
    elif hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        os.kill(os.getpid(), number)


def pass_on_stop(worker: BaseProcess) -> None:
    """Asks a worker to stop. On Windows that would kill it, and the console signals all its processes anyway."""
    if sys.platform != "win32":
        worker.terminate()


def _start(command: list[str], stdin: int, handles: Sequence[int] = ()) -> subprocess.Popen[bytes]:
    if _HAS_GROUPS:
        return subprocess.Popen(command, stdin=stdin, pass_fds=handles, start_new_session=True)
    _set_inheritable(handles, True)
    try:
        flags = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
        return subprocess.Popen(command, stdin=stdin, close_fds=False, creationflags=flags)
    finally:
        _set_inheritable(handles, False)


def _set_inheritable(handles: Sequence[int], is_inheritable: bool) -> None:
    for handle in handles:
        if sys.platform == "win32":
            os.set_handle_inheritable(handle, is_inheritable)
        else:
            os.set_inheritable(handle, is_inheritable)
