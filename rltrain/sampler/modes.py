"""Where envs run."""

import enum


class SamplerExecutionMode(enum.StrEnum):
    INLINE = "inline"
    """In the caller's thread. The fastest for cheap envs."""
    THREADS = "threads"
    """For envs that wait, or that release the GIL."""
    PROCESSES = "processes"
    """For envs that compute in Python, or that may crash."""
