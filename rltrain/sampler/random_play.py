"""Uniformly random actions, on the scale that agents use."""

import numpy as np

from rltrain.base.trees import Array
from rltrain.data.spaces import EnvSpec


def random_actions(spec: EnvSpec, size: int, masks: Array | None, random: np.random.Generator) -> Array:
    if masks is not None:
        return random_legal_actions(masks, random)
    draws = random.random((size, spec.action_size), np.float32)
    actions: Array = draws.argmax(axis=1) if spec.is_discrete else 2 * draws - 1
    return actions


def random_legal_actions(masks: Array, random: np.random.Generator) -> Array:
    """One draw for each row, since a game may have hundreds of actions of which a few are legal."""
    legal = np.flatnonzero(masks.view(np.bool_))
    edges = legal.searchsorted(np.arange(0, masks.size + 1, masks.shape[1]))
    actions: Array = legal[edges[:-1] + (random.random(len(masks)) * np.diff(edges)).astype(np.int64)] % masks.shape[1]
    return actions
