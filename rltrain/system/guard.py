"""Kills a process and its descendants when standard input closes, on systems without process groups."""

import contextlib
import os
import signal
import sys
import threading

import psutil

from rltrain.system.signals import stop_signals

_POLL_SECONDS = 1.0
# SIGKILL, which Windows does not define. There any signal number ends the process.
_KILL = 9


def guard(pid: int) -> None:
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
    reader = threading.Thread(target=sys.stdin.buffer.readline)
    reader.start()
    descendants: set[psutil.Process] = set()
    with contextlib.suppress(psutil.Error):
        descendants.add(root := psutil.Process(pid))
        # Descendants are polled for, because they cannot be found after their parent has crashed.
        while True:
            is_over = not reader.is_alive()
            descendants = set(filter(psutil.Process.is_running, descendants)).union(root.children(recursive=True))
            if is_over:
                break
            reader.join(_POLL_SECONDS)
    reader.join()
    for process in descendants:
        with contextlib.suppress(OSError):
            if process.is_running():
                os.kill(process.pid, _KILL)


if __name__ == "__main__":
    guard(int(sys.argv[1]))
