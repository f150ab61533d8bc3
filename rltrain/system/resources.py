"""How many cores and how much memory this process may use, and whether other processes leave its cores idle."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from rltrain.utils.errors import SettingError

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Background load, in cores, that still counts as idle.
_NEGLIGIBLE = 0.35


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *_cgroup_quotas()]))


def memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
        for folder in _cgroup_folders("memory"):
            text = (_text_of(folder / "memory.max") or _text_of(folder / "memory.limit_in_bytes")).strip()
            if text.isdigit():
                limits.append(int(text))
    return min(limit for limit in limits if limit > 0)


def _cgroup_quotas() -> Iterator[int]:
    """In whole cores, as `docker --cpus` sets them."""
    for folder in _cgroup_folders("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = " ".join(_text_of(folder / name) for name in names).split()
        if len(words) == 2 and words[0].isdigit():
            yield int(words[0]) // int(words[1])


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Slurm sets a limit some levels above the process's own group, and a container shows it at the root."""
    for line in _text_of(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / folder for folder in (group, *group.parents))


def _text_of(file: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""


def check_memory(key: str, subject: str, needed_bytes: float) -> None:
    """Refuses a size in advance, since Linux overcommits memory and would kill the process later."""
    if needed_bytes > (limit := memory_limit()):
        raise SettingError(
            key, f"{subject} would need {needed_bytes / 1e9:,.1f} GB of memory, and there are {limit / 1e9:.1f} GB."
        )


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
