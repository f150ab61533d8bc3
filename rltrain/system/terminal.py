"""Standard output and error: which job writes to them, and what happens when they close."""

import contextlib
import ctypes
import io
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class _Terminal:
    job: str = ""
    """In a sweep, each line begins with the job's name, and debug lines go to the log alone."""
    is_foreground: bool = True
    """Whether this process has the terminal to itself."""


terminal = _Terminal()


@contextlib.contextmanager
def writing_as(job: str, is_foreground: bool) -> Iterator[None]:
    terminal.job, terminal.is_foreground = job, is_foreground
    try:
        yield
    finally:
        terminal.job, terminal.is_foreground = "", True


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keeps what an env prints, from Python, native code or a worker, out of a command's standard output."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


class _DiscardsWhenClosed(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            # Native code and child processes write to the descriptor itself.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            return len(data)


def outlive_closed_output() -> None:
    """Discards output to a closed pipe or terminal, so that no `print` in rltrain or an env can fail the run."""
    # A closed standard descriptor would be handed to the next file that is opened, such as a checkpoint.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        # A Windows console takes Unicode only through Python's own stream.
        is_console = sys.platform == "win32" and os.isatty(descriptor)
        if getattr(sys, name) is getattr(sys, f"__{name}__") and not is_console:
            raw = io.BufferedWriter(_DiscardsWhenClosed(descriptor, "w", closefd=False))
            encoding = getattr(getattr(sys, name), "encoding", "utf-8")
            setattr(sys, name, io.TextIOWrapper(raw, encoding, errors="backslashreplace", line_buffering=True))
