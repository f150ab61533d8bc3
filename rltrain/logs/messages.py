"""Sends the package's log messages to the terminal, and to a run's `train.log`."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from rltrain.system.terminal import terminal

_PACKAGE = logging.getLogger("rltrain")


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if terminal.job and record.levelno == logging.DEBUG:
            return
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        job = f"[{terminal.job}] " if terminal.job else ""
        line = f"{prefix}{job}{record.getMessage()}\n"
        # The streams are looked up each time, since the progress bar replaces them.
        with contextlib.suppress(OSError):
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
    """What users' own modules log goes there too."""
    handler = _File(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    root = logging.getLogger()
    # Python shows a warning by itself only while there is no handler.
    others = [handler] if root.handlers or logging.lastResort is None else [handler, logging.lastResort]
    level, handlers = root.level, [*root.handlers]
    _PACKAGE.addHandler(handler)
    root.handlers = [*handlers, *others]
    root.setLevel(min(level, logging.INFO))
    try:
        yield
    finally:
        _PACKAGE.removeHandler(handler)
        root.handlers = [kept for kept in root.handlers if kept not in others]
        root.setLevel(level)
        with contextlib.suppress(OSError):
            handler.close()
