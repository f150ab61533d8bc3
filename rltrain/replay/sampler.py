"""Decides which of the ring's slots are drawn. `kernels` describes the layout of its sum tree."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from rltrain.replay import kernels
from rltrain.replay.compiling import DIRECTLY, Run
from rltrain.replay.kernels import WIDTH
from rltrain.replay.per import PerConfig, WeightNormalizer
from rltrain.utils.errors import DivergedError
from rltrain.utils.trees import Array

BAD_ERROR = "A TD error is NaN or infinite."
_UNIFORM = PerConfig(alpha=0, beta_0=0, beta_final=0, epsilon=1)


class PrioritySampler:
    """Draws slots in proportion to their leaves, which are priority ** alpha. With no `per`, every leaf is 0 or 1."""

    def __init__(self, size: int, per: PerConfig | None, seed: int | None) -> None:
        per = per or _UNIFORM
        self.alpha, self.epsilon, self.beta = per.alpha, per.epsilon, per.beta
        self.relative_floor = per.relative_floor
        self.weighs_in_batch = per.normalize is WeightNormalizer.BATCH
        self.random = np.random.default_rng(seed)
        self.updates = 0
        """The clock of the schedule `beta`."""
        self.largest_leaf = np.ones(1)
        """The largest so far, which each new transition gets."""
        widths = [WIDTH * math.ceil(size / WIDTH)]
        while widths[0] > WIDTH:
            widths.insert(0, WIDTH * math.ceil(widths[0] / WIDTH / WIDTH))
        self._levels = np.cumsum([0, WIDTH, *widths])
        # Aligned, so that a node's 16 children fill exactly two cache lines.
        padded = np.zeros(self._levels[-1] + 8)
        self.sums = padded[-padded.ctypes.data % 64 // 8 :]
        self.total = self.sums[:1].data
        self._minima = np.zeros(self._levels[-2])
        self.leaves = self.sums[self._levels[-2] : self._levels[-2] + size]

    @property
    def largest(self) -> float:
        return float(self.largest_leaf[0])

    @largest.setter
    def largest(self, value: float) -> None:
        self.largest_leaf[0] = value

    def refill(self, feed: Array) -> Array:
        """With what a draw takes: a uniform number for each slot, and then beta."""
        self.random.random(out=feed[:-1])
        feed[-1] = self.beta(self.updates)
        return feed

    def draw(self, feed: Array, slots: Array, weights: Array, run: Run = DIRECTLY) -> None:
        """Fills `slots` and their importance `weights`, and uses up the `feed`."""
        run(kernels.draw, self.sums, self._minima, self._levels, feed, slots, self.weighs_in_batch, weights)

    def sizes(self, errors: Array, is_relative: bool, run: Run = DIRECTLY) -> Array:
        """A batch's absolute errors in float64, or these as multiples of the relative floor."""
        sizes = np.empty(len(errors))
        run(kernels.error_sizes, errors, float(self.relative_floor * is_relative), float(self.epsilon), sizes)
        return sizes

    def update(
        self, steps: Array, indices: Array, errors: Array, epsilon: float, floor: float, run: Run = DIRECTLY
    ) -> None:
        """Sets each priority to max(|error| + `epsilon`, `floor`), unless its transition has been overwritten.

        The errors are float64, and are used up.
        """
        changed, rule = np.empty(len(indices) + 1, np.int64), (float(self.alpha), float(epsilon), float(floor))
        if run(kernels.reprioritize, steps, self.leaves, indices, errors, *rule, self.largest_leaf, changed):
            raise DivergedError(BAD_ERROR)
        if self.alpha:
            self.repair(changed, run)

    def relative(self, sizes: Tensor) -> Tensor:
        """As `sizes`, for replay on a device."""
        return sizes / (self.relative_floor / len(sizes) * sizes.sum() + self.epsilon)

    def repair(self, changed: Array, run: Run = DIRECTLY) -> None:
        """Call after changing these leaves."""
        run(kernels.repair, self.sums, self._minima, self._levels, changed)

    def state_dict(self, filled: int) -> dict[str, Any]:
        return {
            "leaves": self.leaves[:filled],
            "largest_leaf": self.largest,
            "priority_updates": self.updates,
            "random": self.random.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.leaves[: len(state["leaves"])] = state["leaves"]
        slots = np.arange(0, len(self.leaves), WIDTH)
        self.repair(np.append(slots, len(slots)))
        self.largest, self.updates = state["largest_leaf"], state["priority_updates"]
        self.random.bit_generator.state = state["random"]
