"""The inputs on which an exported file is compared with its policy, and how closely their actions must agree."""

import copy
from collections.abc import Callable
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
        inputs.append(sample_masks(model, random, size))
    return [*inputs, np.zeros((size, model.memory_size), np.float32)] if model.memory_size else inputs


def sample_masks(model: Model, random: np.random.Generator, size: int) -> Array:
    """Each allows about half of the values, and at least one in each discrete dimension."""
    dims = [random.random((size, n)) for n in model.spec.actions.layout.discrete_sizes]
    legal = [(draws < 0.5) | (draws == draws.max(axis=1, keepdims=True)) for draws in dims]
    return np.hstack([np.zeros((size, 0), np.bool_), *legal])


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


def check_episodes(
    in_file: Callable[[int, Array], list[Array]],
    in_policy: Callable[[int, Array], list[Array]],
    size: int,
    model: Model,
) -> None:
    """Each function takes a step's number and its memory, which it updates, and returns the action's arrays.

    The file's memory has `size` numbers, and begins with the policy's. The policy goes on from the file's, once the two
    are compared. Otherwise a near tie, or rounding that grows through feedback, would make the rest of an episode differ.
    """
    got, wanted, differing = [], [], 0
    for step in range(CHECKED_STEPS):
        if step % EPISODE_STEPS == 0:
            memory = np.zeros(size, np.float32)
        own = memory[: model.memory_size].copy()
        wanted.append(in_policy(step, own))
        got.append(in_file(step, memory))
        differing += not np.allclose(memory[: len(own)], own, rtol=1e-3, atol=1e-3)
    actions, expected = ([np.stack(part) for part in zip(*steps, strict=True)] for steps in (got, wanted))
    check_actions(actions, expected, model)
    # A memory holds the last action, so it differs wherever a near tie was tipped.
    if differing > _TIES_ALLOWED:
        raise RltrainError("The export's memory differs from the policy's. No file was written.")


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
