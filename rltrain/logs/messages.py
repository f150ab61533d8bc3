"""Sends the package's log messages to the terminal, and to a run's `train.log`."""

import contextlib
import logging
import sys
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Self

from rltrain.system.terminal import terminal
from rltrain.utils.redaction import redacted

_PACKAGE = logging.getLogger("rltrain")


def _without_secrets(record: logging.LogRecord, text: str) -> str:
    """Progress lines are exempt: they quote no secret, and a secret that is a number would blank their figures."""
    is_progress = record.name.partition(".")[0] == _PACKAGE.name and record.levelno < logging.WARNING
    return text if is_progress else redacted(text)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if terminal.job and record.levelno == logging.DEBUG:
            return
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        job = f"[{terminal.job}] " if terminal.job else ""
        line = f"{prefix}{job}{_without_secrets(record, record.getMessage())}\n"
        # The streams are looked up each time, since the progress bar replaces them.
        with contextlib.suppress(OSError):
            print(line, end="", file=sys.stderr if prefix else sys.stdout, flush=True)


class _File(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return f"{logging.Formatter().formatTime(record)} {_without_secrets(record, super().format(record))}"

    def handleError(self, record: logging.LogRecord) -> None:
        """A failure to log is ignored, since saving the run reports a full disk once and clearly."""


def show_messages() -> None:
    if not any(isinstance(handler, _Terminal) for handler in _PACKAGE.handlers):
        _PACKAGE.addHandler(_Terminal())
    _PACKAGE.setLevel(logging.DEBUG)
    _PACKAGE.propagate = False


class RunLog(MemoryHandler):
    """As a context manager it takes the package's messages, and what users' own modules log.

    They are held until `open`, since a run that is refused leaves no file.
    """

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def __enter__(self) -> Self:
        root = logging.getLogger()
        # Python shows a warning by itself only while there is no handler.
        self._added = [self] if root.handlers or logging.lastResort is None else [self, logging.lastResort]
        self._root_level = root.level
        root.setLevel(min(root.level, logging.INFO))
        root.handlers = [*root.handlers, *self._added]
        _PACKAGE.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        root = logging.getLogger()
        _PACKAGE.removeHandler(self)
        root.handlers = [handler for handler in root.handlers if handler not in self._added]
        root.setLevel(self._root_level)
        if self.target:
            with contextlib.suppress(OSError):
                self.target.close()

    def open(self, path: Path) -> None:
        self.setTarget(_File(path, encoding="utf-8", delay=True))
        self.flush()
