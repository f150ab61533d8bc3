"""Uniformly random actions, on the scale that agents use."""

import numpy as np

from rltrain.specs.actions import ActionLayout
from rltrain.utils.trees import Array


def random_draws(layout: ActionLayout, size: int, has_masks: bool, random: np.random.Generator) -> Array:
    """What `random_actions` needs. Given the same draws, it repeats its actions as far as the masks allow."""
    if has_masks and layout.is_discrete:
        return random.random(size)
    return random.random((size, layout.mask_size + layout.continuous_dims), np.float32)


def random_actions(layout: ActionLayout, draws: Array, masks: Array | None) -> Array:
    if masks is not None and layout.is_discrete:
        return _legal_actions(masks, draws)
    scores, continuous = np.split(draws, [layout.mask_size], axis=1)
    return layout.from_scores(scores if masks is None else np.where(masks, scores, -1), 2 * continuous - 1)


def random_legal_actions(masks: Array, random: np.random.Generator) -> Array:
    return _legal_actions(masks, random.random(len(masks)))


def _legal_actions(masks: Array, draws: Array) -> Array:
    """One draw for each row, since a game may have hundreds of actions of which a few are legal."""
    legal = np.flatnonzero(masks.view(np.bool_))
    edges = legal.searchsorted(np.arange(0, masks.size + 1, masks.shape[1]))
    actions: Array = legal[edges[:-1] + (draws * np.diff(edges)).astype(np.int64)] % masks.shape[1]
    return actions
