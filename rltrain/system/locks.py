"""File locks, which the kernel frees however the process ends."""

import fcntl
from typing import IO


def try_lock(file: IO[str]) -> bool:
    """Against other processes. Unlike `wait_for_lock`'s, it is not inherited by a simulator that an env forks."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def wait_for_lock(file: IO[str]) -> None:
    """Against other processes and threads."""
    fcntl.flock(file, fcntl.LOCK_EX)
