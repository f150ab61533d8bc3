"""How busy other processes keep this one's cores."""

import time

import psutil

from rltrain.system.resources import usable_cores

# In cores. Any machine has a little going on.
_NEGLIGIBLE = 0.35


class Load:
    def __init__(self) -> None:
        self._last = _reading()

    def leaves_cores(self, count: int) -> bool:
        """Whether this process could have had so many to itself since the last call."""
        before, self._last = self._last, _reading()
        elapsed, available = (now - then for now, then in zip(self._last, before, strict=True))
        return usable_cores() >= count and available > (count - _NEGLIGIBLE) * elapsed


def _reading() -> tuple[float, float]:
    """The clock, and the seconds that this process's cores have been idle or its own."""
    process, times = psutil.Process(), psutil.cpu_times(percpu=True)
    # macOS has no affinity.
    own = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(times))
    return time.monotonic(), time.process_time() + sum(times[core].idle for core in own if core < len(times))
