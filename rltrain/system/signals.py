"""Turns Ctrl-C and termination signals into a request to stop at the next point where training can save."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from rltrain.system.terminal import terminal
from rltrain.system.watchdog import Watchdog

# A wrapper such as `uv run` forwards a Ctrl-C that the terminal has already delivered, so a quick repeat is ignored.
_ECHO_SECONDS = 0.02
_SHOW_CURSOR = b"\x1b[?25h\n"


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
