"""The wall time of the run that this process is working on, with its start-up and its earlier starts."""

import time

_started = time.perf_counter()


def restart() -> None:
    """Call as early as possible in a command, or in a job that shares its process with others."""
    global _started
    _started = time.perf_counter()


def add(seconds: float) -> None:
    global _started
    _started -= seconds


def seconds() -> float:
    return time.perf_counter() - _started
