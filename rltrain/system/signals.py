"""Turns Ctrl-C and termination signals into a request to stop, and breaks out of an env call that takes too long."""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ClassVar

from rltrain.system.processes import signal_main_thread
from rltrain.system.terminal import terminal

# A wrapper such as `uv run` forwards a Ctrl-C that the terminal has already delivered, so a quick repeat is ignored.
_ECHO_SECONDS = 0.02
_SHOW_CURSOR = b"\x1b[?25h\n"
# SIGURG is ignored by default and used by no job scheduler, so a stray one does no harm. On Windows only SIGINT
# interrupts a sleep, so there the watchdog shares it with Ctrl-C.
SIGNAL: int = getattr(signal, "SIGURG", signal.SIGINT)
_HURRIED_SECONDS = 8.0


def signals_named(*names: str) -> list[signal.Signals]:
    """The named signals that exist on this system."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def stop_signals() -> list[signal.Signals]:
    # Under `nohup` a hang-up stays ignored.
    hang_up = [number for number in signals_named("SIGHUP") if signal.getsignal(number) is not signal.SIG_IGN]
    return [*signals_named("SIGINT", "SIGTERM", "SIGBREAK"), *hang_up]


class Stopped(BaseException):
    """A signal ended the job and its sweep. It is no `Exception`, so handlers of env failures let it pass."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.status = 128 + number


class StopRequest:
    """Training acts on it at the next point where it can save."""

    def __init__(self, first: Callable[[], None] | None = None) -> None:
        """`first` runs before `Stopped` is raised."""
        self.signal, self._first = 0, first
        self.is_deferred = False
        """While false there is nothing to save, and a signal raises `Stopped` at once."""
        self._received_at = 0.0

    def is_set(self) -> bool:
        return self.signal != 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = stop_signals() if on_main_thread else []
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            Watchdog.is_hurried = False
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._received_at = number, time.monotonic()
            if (self.is_deferred or self._first) and terminal.is_foreground:
                with contextlib.suppress(OSError):
                    os.write(2, b"\nSaving, then stopping. Press Ctrl-C again to exit at once.\n")
            if self._first:
                self._first()
            if not self.is_deferred:
                raise Stopped(number)
            Watchdog.is_hurried = True
        elif (
            number == signal.SIGINT and terminal.is_foreground and time.monotonic() - self._received_at > _ECHO_SECONDS
        ):
            if sys.stdout.isatty():
                os.write(1, _SHOW_CURSOR)
            os._exit(128 + number)


class EnvHung(BaseException):
    """Raised inside the env's own code. An `except Exception` there cannot swallow it."""


class Watchdog:
    """Interrupts the main thread. Set `call` to a new number before each env call, and to 0 after it."""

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
