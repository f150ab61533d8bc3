"""Randomness as an input, so that one compiled program serves every seed."""

import math

import torch
from torch import Tensor


class Noise:
    """Hands out successive slices of two vectors of random numbers.

    With no vectors it hands out constants, and `used` tells how long the vectors must be.
    """

    def __init__(self, vectors: dict[str, Tensor] | None = None, device: torch.device | None = None) -> None:
        self._vectors, self._device = vectors, device
        self.used = {"uniform": 0, "normal": 0}

    def uniform(self, *shape: int) -> Tensor:
        """Uniform on [0, 1)."""
        return self._take("uniform", shape)

    def normal(self, *shape: int) -> Tensor:
        return self._take("normal", shape)

    def _take(self, kind: str, shape: tuple[int, ...]) -> Tensor:
        start = self.used[kind]
        self.used[kind] += math.prod(shape)
        if self._vectors is None:
            return torch.full(shape, 0.5, device=self._device)
        return self._vectors[kind][start : self.used[kind]].view(shape)
