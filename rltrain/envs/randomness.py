"""Makes every generator that Gymnasium gives an env follow from the run's seed."""

import contextlib
import copy
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding

from rltrain.utils.users_code import is_library_code

_seeds: ContextVar[np.random.Generator | None] = ContextVar("seeds", default=None)
_np_random = seeding.np_random


def _np_random_from_our_seeds(seed: int | None = None) -> tuple[np.random.Generator, int]:
    seeds = _seeds.get()
    return _np_random(int(seeds.integers(2**31)) if seed is None and seeds else seed)


@contextlib.contextmanager
def seeded_construction(seed: int) -> Iterator[None]:
    """A constructor that draws, say to lay out a map, would otherwise get a generator seeded by the system."""
    # It stays in place, since other threads may be building too. Outside this context it changes nothing.
    seeding.np_random = _np_random_from_our_seeds
    token = _seeds.set(np.random.default_rng(seed))
    try:
        yield
    finally:
        _seeds.reset(token)


class EpisodeGenerator(np.random.Generator):
    """What an env's spaces draw from during one episode."""


class EpisodeSeeder:
    """Call before each reset. It seeds the env's spaces, and its `np_random` if its `reset` does not."""

    def __init__(self, layers: list[Any]) -> None:
        self._spaces: list[Any] = []
        self._core = next((layer for layer in reversed(layers) if isinstance(layer, gym.Env)), None)
        self._given: np.random.Generator | None = None
        self._is_needed = not all(is_library_code(type(layer)) for layer in layers)
        if not self._is_needed:
            return
        for name in ("action_space", "observation_space"):
            # Spaces are often shared by every instance of a class. One that is a property stays as it is.
            with contextlib.suppress(AttributeError):
                setattr(self._core, name, copy.deepcopy(getattr(self._core, name)))
        for layer in layers:
            self._spaces += [part for value in vars(layer).values() for part in _spaces_in(value)]

    def __call__(self, seed: int) -> None:
        if not self._is_needed:
            return
        # One generator for them all costs far less than each one's `seed`.
        random = EpisodeGenerator(np.random.PCG64([seed, 1]))
        for space in self._spaces:
            space._np_random = random
        if self._core is not None and (self._given is None or self._core.np_random is self._given):
            self._core.np_random = self._given = np.random.default_rng(seed)


def _spaces_in(value: Any) -> Iterator[Any]:
    if isinstance(value, gym.Space):
        yield value
        parts = getattr(value, "spaces", ())
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _spaces_in(part)
