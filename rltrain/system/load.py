"""Measures whether other processes leave this process's cores idle."""

import time

import psutil

from rltrain.system.resources import usable_cores

# Background load, in cores, that still counts as idle.
_NEGLIGIBLE = 0.35


class Load:
    def __init__(self) -> None:
        self._last = _reading()

    def leaves_cores(self, count: int) -> bool:
        """Whether `count` cores were idle, or used by this process alone, since the last call."""
        before, self._last = self._last, _reading()
        elapsed, available = (now - then for now, then in zip(self._last, before, strict=True))
        return usable_cores() >= count and available > (count - _NEGLIGIBLE) * elapsed


def _reading() -> tuple[float, float]:
    """The wall time, and the processor seconds that were idle or used by this process."""
    process, times = psutil.Process(), psutil.cpu_times(percpu=True)
    # macOS has no affinity.
    own = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(times))
    return time.monotonic(), time.process_time() + sum(times[core].idle for core in own if core < len(times))
