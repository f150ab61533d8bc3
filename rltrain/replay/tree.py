"""The sum tree over the ring's slots. `kernels` describes its layout."""

import math

import numpy as np

from rltrain.replay import kernels
from rltrain.replay.intrinsics import WIDTH
from rltrain.utils.trees import Array


class PriorityTree:
    def __init__(self, size: int) -> None:
        widths = [WIDTH * math.ceil(size / WIDTH)]
        while widths[0] > WIDTH:
            widths.insert(0, WIDTH * math.ceil(widths[0] / WIDTH / WIDTH))
        self._levels = np.cumsum([0, WIDTH, *widths])
        # Aligned, so that a node's 16 children fill exactly two cache lines.
        padded = np.zeros(self._levels[-1] + 8)
        self._sums = padded[-padded.ctypes.data % 64 // 8 :]
        self._minima = np.zeros(self._levels[-2])
        self.leaves = self._sums[self._levels[-2] : self._levels[-2] + size]

    @property
    def total(self) -> float:
        return float(self._sums.item(0))

    def repair(self, slots: Array, count: int) -> None:
        """Call after changing the leaves `slots[:count]`."""
        kernels.repair(self._sums, self._minima, self._levels, slots, count)

    def rebuild(self) -> None:
        slots = np.arange(0, len(self.leaves), WIDTH)
        self.repair(slots, len(slots))

    def draw(self, uniform: Array, slots: Array, beta: float, within_batch: bool, weights: Array) -> None:
        """Fills `slots` and `weights`, and uses up `uniform`."""
        smallest = math.inf if within_batch else self._minima.item(0)
        kernels.draw(self._sums, self._levels, uniform, slots, smallest, beta, weights)
