"""How many cores and how much memory this process may use."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from rltrain.utils.errors import SettingError

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *_cgroup_quotas()]))


def memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    if sys.platform == "linux":
        limits += [psutil.Process().rlimit(psutil.RLIMIT_AS)[0], *_cgroup_limits()]
    return min(limit for limit in limits if limit > 0)


def _cgroup_limits() -> Iterator[int]:
    for folder in _cgroup_folders("memory"):
        limit = (_text_of(folder / "memory.max") or _text_of(folder / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            yield int(limit)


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
