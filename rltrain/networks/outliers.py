"""Tells wild readings, such as a logger's code for a faulty sensor, from an input's real values."""

import math
from typing import Any

import numpy as np

from rltrain.utils.trees import Array

WILD = 2.0**100
"""For an agent that `reads_wild_marks`, a wild reading becomes a multiple of this: ±1 at a fence, and up to ±3."""

_MOST_ROWS, _LEAST_ROWS, _MOST_NUMBERS = 1024, 128, 2**19
_QUANTILES, _WIDTHS = (0.05, 0.95), 10
_GROWTH_BETWEEN_FITS = 1.1
_HASH = np.uint64(0x9E3779B97F4A7C15)


def usual_range(rows: Array) -> tuple[Array, Array, Array]:
    """The ends of each input's central 90% range, and the margin beyond them past which a reading is wild.

    The margin is ten times that range, so a normal input is wild at 35 standard deviations. An input that is constant
    in 90% of steps, such as an alarm, reports events and not faults, so its margin is infinite.
    """
    low, high = np.quantile(rows, _QUANTILES, axis=0, method="nearest")
    return low, high, np.where(high > low, _WIDTHS * (high - low), np.inf)


class Fences:
    """Tukey's fences around each number of an observation, from a uniform sample of all that were seen."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._rows = np.zeros((min(_MOST_ROWS, _MOST_NUMBERS // math.prod(shape)), *shape))
        self.seen = self._fitted_at = 0
        self._low, self._high = np.full(shape, -np.inf), np.full(shape, np.inf)
        self._least, self._most = np.full(shape, np.inf), np.full(shape, -np.inf)

    @staticmethod
    def can_hold(shape: tuple[int, ...]) -> bool:
        """A sample of images would be too large."""
        return 0 < math.prod(shape) <= _MOST_NUMBERS // _LEAST_ROWS

    def add(self, values: Array) -> bool:
        """Reservoir sampling, with a hash of each row's number as its draw. Returns whether the fences were refitted."""
        numbers = np.arange(self.seen, self.seen + len(values), dtype=np.uint64)
        slots = numbers
        if self.seen + len(values) > len(self._rows):
            slots = np.where(numbers < len(self._rows), numbers, (numbers * _HASH >> 24) % (numbers + 1))
        is_kept = slots < len(self._rows)
        self._rows[slots[is_kept]] = values[is_kept]
        self.seen += len(values)
        self._least, self._most = np.minimum(self._least, values.min(0)), np.maximum(self._most, values.max(0))
        if self.seen < max(_LEAST_ROWS, _GROWTH_BETWEEN_FITS * self._fitted_at):
            return False
        low, high, margin = usual_range(self._rows[: self.seen])
        self._low, self._high, self._fitted_at = low - margin, high + margin, self.seen
        return True

    @property
    def is_fitted(self) -> bool:
        return self._fitted_at > 0

    def median(self) -> Array:
        median: Array = np.median(self._rows[: self.seen], axis=0)
        return median

    def are_wild(self, values: Array) -> Array:
        wild: Array = (values < self._low) | (values > self._high)
        return wild

    def for_faulty_inputs(self) -> tuple[Array, Array]:
        """The fences of the inputs that have had a reading beyond them. The others get none."""
        is_faulty = (self._least < self._low) | (self._most > self._high)
        return np.where(is_faulty, self._low, -np.inf), np.where(is_faulty, self._high, np.inf)

    def moments(self) -> tuple[Array, Array]:
        """The sample's mean and variance within the fences. The variance is NaN where there are none."""
        rows = self._rows[: self.seen]
        is_real = ~self.are_wild(rows)
        return rows.mean(0, where=is_real), np.where(np.isfinite(self._low), rows.var(0, where=is_real), np.nan)

    def state_dict(self) -> dict[str, Any]:
        return {name: np.asarray(value) for name, value in vars(self).items()} | {"_rows": self._rows[: self.seen]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seen, self._fitted_at = int(state["seen"]), int(state["_fitted_at"])
        self._rows[: self.seen] = state["_rows"]
        vars(self).update({name: np.array(state[name]) for name in ("_low", "_high", "_least", "_most")})
