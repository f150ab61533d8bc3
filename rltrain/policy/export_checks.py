"""The inputs on which an exported file is compared with its policy, and how closely their actions must agree."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.learning.model import Model
from rltrain.networks.inputs import is_measurement
from rltrain.specs.spaces import space_tree
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import Array, leaves

CHECKED_STEPS, EPISODE_STEPS = 200, 50
# Rounding may tip a near tie between two discrete actions.
_TIES_ALLOWED = 2
# A `Box` that is wider than this gives no hint of its real values.
_WIDEST_SAMPLED = 1e6
_WILD_SHARE = 0.1


def sample_inputs(model: Model, size: int) -> list[Array]:
    random, inputs = np.random.default_rng(size), []
    for position, space in enumerate(copy.deepcopy(leaves(space_tree(model.spec.observation_space)))):
        moments = model.state["normalizer"].get(f"observation{position}")
        if isinstance(space, spaces.Box) and is_measurement(space):
            inputs.append(_measurements(space, moments, model.normalizer.signed_log, random, size))
        else:
            space.seed(size)
            inputs.append(np.array([space.sample() for _ in range(size)], space.dtype))
    if model.has_masks:
        dims = [random.random((size, n)) for n in model.spec.actions.layout.discrete_sizes]
        inputs.append(np.hstack([(draws < 0.5) | (draws == draws.max(axis=1, keepdims=True)) for draws in dims]))
    return [*inputs, np.zeros((size, model.memory_size), np.float32)] if model.memory_size else inputs


def _measurements(
    space: spaces.Box, moments: dict[str, Any] | None, signed_log: bool, random: np.random.Generator, size: int
) -> Array:
    """Drawn around what the normaliser has seen, or else within the bounds. Saturated inputs would test nothing."""
    low, high, shape = space.low.astype(np.float64), space.high.astype(np.float64), (size, *space.shape)
    if moments and moments["count"]:
        drawn = random.normal(moments["mean"].numpy(), np.sqrt(moments["variance"].numpy()), shape)
        if "low" in moments and space.dtype.kind == "f":
            # The policy treats a reading beyond its fences in another way, and such a code often ignores the bounds.
            below, above = moments["low"].numpy(), moments["high"].numpy()
            is_wild = (random.random(shape) < _WILD_SHARE) & (above - below < np.finfo(np.float32).max)
            wild = np.where(random.random(shape) < 0.5, below - (above - below) / 2, above + (above - below) / 2)
            drawn, largest = np.where(is_wild, wild, drawn), min(1e30, float(np.finfo(space.dtype.name).max))
            low, high = np.where(is_wild, -largest, low), np.where(is_wild, largest, high)
        drawn = np.sign(drawn) * np.expm1(np.abs(drawn).clip(max=700)) if signed_log else drawn
    else:
        is_narrow, nearest = high / 2 - low / 2 < _WIDEST_SAMPLED / 2, np.clip(0, low, high)
        first, last = np.maximum(low, nearest - 3), np.minimum(high, nearest + 3)
        drawn = random.uniform(np.where(is_narrow, low, first), np.where(is_narrow, high, last), shape)
    return np.asarray((drawn if space.dtype.kind == "f" else drawn.round()).clip(low, high), space.dtype)


def check_actions(actions: list[Array], wanted: list[Array], model: Model) -> None:
    for part, got, expected in zip(leaves(model.spec.actions.parts), actions, wanted, strict=True):
        if got.shape != expected.shape:
            is_same = False
        elif part.is_whole:
            is_same = (got != expected).sum() <= _TIES_ALLOWED * expected.size // CHECKED_STEPS
        else:
            # Relative to the range and not to the value, since a range may lie far from 0.
            tolerance = 1e-3 * (part.radius + np.abs(expected - part.centre)) + 2 * np.abs(np.spacing(expected))
            is_same = bool((np.abs(got - expected) <= tolerance).all())
        if not is_same:
            raise RltrainError(
                f"The export acts differently from the policy on a batch of {len(expected)}. No file was written."
            )


def check_memories(memories: Array, wanted: Array) -> None:
    """One row for each step. A memory holds the last action, so it differs wherever a near tie was tipped."""
    if (~np.isclose(memories, wanted, rtol=1e-3, atol=1e-3).all(axis=1)).sum() > _TIES_ALLOWED:
        raise RltrainError("The export's memory differs from the policy's. No file was written.")
