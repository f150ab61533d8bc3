"""Breaks the main thread out of an env call that takes too long."""

import functools
import signal
import threading
from types import FrameType
from typing import Any, ClassVar

from rltrain.system.processes import signal_main_thread

# SIGURG is ignored by default and used by no job scheduler, so a stray one does no harm. On Windows only SIGINT
# interrupts a sleep, so there the watchdog shares it with Ctrl-C.
SIGNAL: int = getattr(signal, "SIGURG", signal.SIGINT)
_HURRIED_SECONDS = 8.0


class EnvHung(BaseException):
    """Raised inside the env's own code. An `except Exception` there cannot swallow it."""


class Watchdog:
    """Set `call` to a new number before each env call, and to 0 after it."""

    is_hurried: ClassVar[bool] = False
    """The run has been asked to stop, so the timeout is shorter."""
    _overdue: ClassVar["tuple[Watchdog, int] | None"] = None

    def __init__(self, timeout_seconds: float | None) -> None:
        self.call = 0
        self._stopped = threading.Event()
        if timeout_seconds and threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(SIGNAL)
            if getattr(handler, "func", None) is not Watchdog._interrupt:
                signal.signal(SIGNAL, functools.partial(Watchdog._interrupt, handler))
            threading.Thread(target=self._watch, args=(timeout_seconds,), daemon=True).start()

    @classmethod
    def limit(cls, timeout_seconds: float) -> float:
        return min(timeout_seconds, _HURRIED_SECONDS) if cls.is_hurried else timeout_seconds

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, timeout_seconds: float) -> None:
        # Counting wake-ups, not reading a clock, keeps a suspended process from looking hung.
        pause = min(1.0, timeout_seconds / 4)
        watched, waited = 0, 0.0
        while not self._stopped.wait(pause):
            call = self.call
            waited = waited + pause if call and call == watched else 0.0
            watched = call
            if waited >= self.limit(timeout_seconds):
                Watchdog._overdue, waited = (self, call), 0.0
                signal_main_thread(SIGNAL)

    @staticmethod
    def _interrupt(earlier_handler: Any, number: int, frame: FrameType | None) -> None:
        overdue, Watchdog._overdue = Watchdog._overdue, None
        if overdue and overdue[0].call == overdue[1]:
            raise EnvHung
        if not overdue and callable(earlier_handler):
            earlier_handler(number, frame)
