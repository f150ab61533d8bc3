"""Decides which of the ring's slots are drawn. `kernels` describes the layout of its sum tree."""

import math
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from rltrain.replay import kernels
from rltrain.replay.kernels import WIDTH
from rltrain.replay.per import PerConfig, WeightNormalizer
from rltrain.utils.errors import DivergedError
from rltrain.utils.trees import Array

Sizes = TypeVar("Sizes", Array, Tensor)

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
        self.largest = 1.0
        """The largest leaf so far, which each new transition gets."""
        widths = [WIDTH * math.ceil(size / WIDTH)]
        while widths[0] > WIDTH:
            widths.insert(0, WIDTH * math.ceil(widths[0] / WIDTH / WIDTH))
        self._levels = np.cumsum([0, WIDTH, *widths])
        # Aligned, so that a node's 16 children fill exactly two cache lines.
        padded = np.zeros(self._levels[-1] + 8)
        self.sums = padded[-padded.ctypes.data % 64 // 8 :]
        self._minima = np.zeros(self._levels[-2])
        self.leaves = self.sums[self._levels[-2] : self._levels[-2] + size]

    def draw(self, uniform: Array, slots: Array, weights: Array) -> None:
        """Fills `slots` and their importance `weights`. `uniform` is scratch space of the same length."""
        smallest = math.inf if self.weighs_in_batch else self._minima.item(0)
        uniform = self.random.random(out=uniform)
        kernels.draw(self.sums, self._levels, uniform, slots, smallest, self.beta(self.updates), weights)

    def update(self, steps: Array, indices: Array, errors: Array, epsilon: float, floor: float) -> None:
        """Sets each priority to max(|error| + `epsilon`, `floor`), unless its transition has been overwritten."""
        slots = indices.astype(np.int64)
        count, largest = kernels.reprioritize(
            steps, self.leaves, slots, errors.astype(np.float64), self.alpha, epsilon, floor
        )
        if count < 0:
            raise DivergedError("A TD error is NaN or infinite.")
        if self.alpha:
            kernels.repair(self.sums, self._minima, self._levels, slots, count)
        self.largest = max(self.largest, largest)
        self.updates += 1

    def relative(self, sizes: Sizes) -> Sizes:
        """A batch's absolute errors, as multiples of the relative floor."""
        multiples: Sizes = sizes / (self.relative_floor / len(sizes) * sizes.sum() + self.epsilon)
        return multiples

    def repair(self, slots: Array, count: int) -> None:
        """Call after changing the leaves `slots[:count]`."""
        kernels.repair(self.sums, self._minima, self._levels, slots, count)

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
        self.repair(slots, len(slots))
        self.largest, self.updates = state["largest_leaf"], state["priority_updates"]
        self.random.bit_generator.state = state["random"]
