"""Refuses a sweep that is too large, before Hydra lists its jobs."""

import math
from collections.abc import Iterable
from typing import Any

from hydra.core.override_parser.types import Override, RangeSweep

from rltrain.utils.errors import RltrainError

MOST_JOBS = 10_000


def count_values(override: Override) -> int:
    if not override.is_discrete_sweep():
        return 1
    sweep: Any = override.value()
    if isinstance(override.value(), RangeSweep):
        return max(0, math.ceil(float((sweep.stop - sweep.start) / sweep.step)))
    return sum(1 for _ in override.sweep_string_iterator())


def check_grid(overrides: Iterable[Override]) -> None:
    counts = {override.get_key_element(): count_values(override) for override in overrides}
    if (jobs := math.prod(counts.values())) > MOST_JOBS:
        swept = ", ".join(key for key, count in counts.items() if count > 1)
        raise RltrainError(f"{swept}: this sweep has {jobs:,} jobs, and the limit is {MOST_JOBS:,}.")
