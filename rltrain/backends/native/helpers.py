"""Threads that take a share of large products and loops. Whether they do changes no bit of the results."""

import ctypes
import functools
import os
import threading
import time

from rltrain.system.resources import Load

_CHECK_SECONDS, _LONGEST_REST = 0.25, 16
"""After losing its core, a helper waits at most so many checks before it tries again."""


class Helpers:
    """`trainer.threads` asks for `threads - 1` of them. With none asked for, there is one while a core is idle."""

    def __init__(self, function: int, threads: int) -> None:
        """`function` is the address of the runtime's `help`."""
        self._function, self._count = function, max(threads - 1, 1)
        self._are_wanted, self._load, self._rest = threads > 1, Load(), 1
        # Launchers and schedulers say with this how many cores a job may take.
        may_be_spare = threads == 1 and os.environ.get("OMP_NUM_THREADS") != "1"
        self._check_at = time.monotonic() + _CHECK_SECONDS if may_be_spare else float("inf")

    def wake(self) -> bool:
        """Returns whether they are to help with the call that follows."""
        if (now := time.monotonic()) >= self._check_at:
            were_wanted, self._are_wanted = self._are_wanted, self._load.leaves_cores(2)
            self._check_at = now + _CHECK_SECONDS * (self._rest if were_wanted and not self._are_wanted else 1)
            if were_wanted:
                # Exponential backoff, or two jobs that both see one idle core would keep taking it from each other.
                self._rest = 1 if self._are_wanted else min(2 * self._rest, _LONGEST_REST)
        if self._are_wanted:
            for number in range(self._count):
                _alarm_of(self._function, number, os.getpid()).set()
        return self._are_wanted


@functools.cache
def _alarm_of(function: int, number: int, process: int) -> threading.Event:
    """Each mailbox of a loaded runtime has one thread, which serves every run of the process."""
    alarm, take_work = threading.Event(), ctypes.CFUNCTYPE(None, ctypes.c_longlong)(function)

    def serve() -> None:
        while alarm.wait():
            alarm.clear()
            take_work(number)

    threading.Thread(target=serve, name="rltrain helper", daemon=True).start()
    return alarm
