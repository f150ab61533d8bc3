"""Makes the generators that Gymnasium gives an env while it is built follow from the run's seed."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
from gymnasium.utils import seeding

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
