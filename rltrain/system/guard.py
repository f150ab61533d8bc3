"""Where there are no process groups: a program that kills a process and its descendants once its own input ends."""

import contextlib
import os
import signal
import sys
import threading

import psutil

from rltrain.system.signals import stop_signals

_POLL_SECONDS = 1.0
# Windows has no name for it, and ends the process whatever the number.
_KILL = 9


def guard(pid: int) -> None:
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
    reader = threading.Thread(target=sys.stdin.buffer.readline)
    reader.start()
    family: set[psutil.Process] = set()
    with contextlib.suppress(psutil.Error):
        family.add(root := psutil.Process(pid))
        # Looked up all along, since the children of a process that has crashed can no longer be found.
        while True:
            is_over = not reader.is_alive()
            family = {process for process in family if process.is_running()} | {*root.children(recursive=True)}
            if is_over:
                break
            reader.join(_POLL_SECONDS)
    reader.join()
    for process in family:
        with contextlib.suppress(OSError):
            if process.is_running():
                os.kill(process.pid, _KILL)


if __name__ == "__main__":
    guard(int(sys.argv[1]))
