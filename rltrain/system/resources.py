"""How many cores and how much memory this process may use."""

import os
import resource
from pathlib import Path

from rltrain.base.errors import SettingError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_limit() -> int:
    limits = [Path(file).read_text().strip() for file in _CONTAINER_LIMITS if os.access(file, os.R_OK)]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    capped = [limit for limit in resource.getrlimit(resource.RLIMIT_AS)[:1] if limit > 0]
    return min([physical, *capped, *(int(limit) for limit in limits if limit.isdigit())])


def check_memory(key: str, subject: str, needed_bytes: float) -> None:
    """Refuses a size before it is allocated, since the kernel would sooner kill the process than say no."""
    if needed_bytes > (limit := memory_limit()):
        raise SettingError(
            key, f"{subject} would need {needed_bytes / 1e9:,.1f} GB of memory, and there are {limit / 1e9:.1f} GB."
        )
