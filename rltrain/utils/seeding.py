"""Derives every random stream of a run from its one seed."""

import hashlib
import pickle
import random
from typing import Any

import numpy as np


def derive_seed(*parts: int | str) -> int:
    """A 31-bit seed, which every env accepts. Hashing keeps neighbouring seeds from sharing streams."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=4).digest(), "little") >> 1


def episode_seed(seed: int, env: int, episode: int, evaluation: bool) -> int:
    """Even for training and odd for evaluation, so that evaluation never replays a training episode."""
    return derive_seed(seed, "episode", env, episode, evaluation) & ~1 | evaluation


def seed_globals(seed: int) -> None:
    """Seeds the global generators of Python and NumPy, which users' code may draw from."""
    random.seed(seed)
    np.random.seed(seed)


def globals_state() -> dict[str, Any]:
    return {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}


def globals_digest() -> str:
    return hashlib.blake2b(pickle.dumps(globals_state())).hexdigest()


def restore_globals(state: dict[str, Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(state["numpy"])
