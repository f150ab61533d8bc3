"""Who is writing to the terminal."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass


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
    """Whatever an env prints, from Python, native code or a worker, stays out of the result."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)
