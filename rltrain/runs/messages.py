"""Sends the package's log messages to the terminal, and to a run's `train.log`."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = logging.getLogger("rltrain")


@dataclass
class _Voice:
    job: str = ""
    """In a sweep, each line begins with the job's name, and debug lines go to the log alone."""
    is_in_front: bool = True
    """Whether this process has the terminal to itself."""


voice = _Voice()


@contextlib.contextmanager
def speaking_for(job: str, is_in_front: bool) -> Iterator[None]:
    voice.job, voice.is_in_front = job, is_in_front
    try:
        yield
    finally:
        voice.job, voice.is_in_front = "", True


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if voice.job and record.levelno == logging.DEBUG:
            return
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        line = f"{prefix}{f'[{voice.job}] ' * bool(voice.job)}{record.getMessage()}\n"
        # A closed pipe or terminal is no reason to lose a run.
        with contextlib.suppress(OSError):
            # The streams are looked up each time, since the progress bar replaces them.
            print(line, end="", file=sys.stderr if prefix else sys.stdout, flush=True)


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by whatever cannot do without it."""


def show_messages() -> None:
    if not any(isinstance(handler, _Terminal) for handler in _PACKAGE.handlers):
        _PACKAGE.addHandler(_Terminal())
    _PACKAGE.setLevel(logging.DEBUG)
    _PACKAGE.propagate = False


@contextlib.contextmanager
def also_to_file(path: Path) -> Iterator[None]:
    handler = _File(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    job = voice.job
    # Fused jobs have their files open at the same time.
    handler.addFilter(lambda _: voice.job == job)
    _PACKAGE.addHandler(handler)
    try:
        yield
    finally:
        _PACKAGE.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()
