"""Infers spaces from data that states none, and compares those that data states with an env's."""

import itertools
import logging
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.datasets.dataset import KEY, Column, ValueRange, is_one_hot
from rltrain.specs.actions import ActionPart
from rltrain.specs.spaces import EnvSpec, Space, integer_bounds, leaf_name, space_tree
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import walk

log = logging.getLogger(__name__)

# Whole numbers are taken for discrete values if they span fewer than this many, in an array of floats and of integers.
_MOST_FLOAT_VALUES, _MOST_DISCRETE_VALUES = 32, 1024
# A space is float64 if float32 would move a value by more than this share of its column's range.
PRECISION = 1e-4


def observation_space(*columns: Column) -> Space:
    """`columns` are the observations, and the next observations if there are any."""
    shape, dtype = columns[0].shape[1:], columns[0].dtype
    if dtype.kind in "iu" and columns[0].width == 1:
        values = ValueRange(chunk.ravel() for chunk in itertools.chain(*(column.chunks() for column in columns)))
        if values.low >= 0 and values.high < _MOST_DISCRETE_VALUES:
            return spaces.Discrete(int(values.high) + 1)
    if dtype == np.uint8 and len(shape) > 1:
        return spaces.Box(0, 255, shape, np.uint8)
    precision = np.float32 if np.can_cast(dtype, np.float32) else _float_type(ValueRange(columns[0].chunks()))
    return spaces.Box(-np.inf, np.inf, shape or (1,), precision)


def action_space(column: Column, bounds: list[float] | None) -> Space:
    shape, values = column.shape[1:] or (1,), ValueRange(column.chunks())
    low, high = values.low, values.high
    if bounds:
        return continuous_action_space(column, bounds)
    if len(shape) == 1 and shape[0] > 1 and all(is_one_hot(chunk).all() for chunk in column.chunks()):
        log.info("The logged actions are one-hot, so the policy gives the position of the 1.")
        return spaces.Discrete(shape[0])
    most_values = _MOST_FLOAT_VALUES if column.dtype.kind == "f" else _MOST_DISCRETE_VALUES
    if values.are_whole and (high - low < most_values).all():
        counts, start = (high - low + 1).astype(np.int64), low.astype(np.int64)
        if counts.size == 1:
            return spaces.Discrete(counts.item(), start=start.item())
        return spaces.MultiDiscrete(counts, start=start)
    # Actions that fill D4RL's range of -1 to 1 get that range. Otherwise the policy is kept to the logged range.
    if low.min() >= -1 and high.max() <= 1 and low.max() < -0.9 and high.min() > 0.9:
        return spaces.Box(-1, 1, shape, np.float32)
    return continuous_action_space(column, None)


def continuous_action_space(column: Column, bounds: list[float] | None) -> Space:
    """Within `bounds`, or else within the logged range."""
    shape, values = column.shape[1:] or (1,), ValueRange(column.chunks())
    precision = _float_type(values)
    if bounds:
        return spaces.Box(bounds[0], bounds[1], shape, precision)
    low, high = (side.reshape(shape).astype(precision) for side in (values.low, values.high))
    return spaces.Box(low, high, dtype=precision)


def check_same_spaces(data: EnvSpec, env: EnvSpec, frame_stack: int, has_own_bounds: bool) -> None:
    """An observation's bounds and dtype may differ, and so may an action's under `env.action_bounds`."""

    def layout(leaf: Any) -> Any:
        return leaf is not None and (leaf.shape, np.ravel(integer_bounds(leaf) or []).tolist())

    def is_alike(first: ActionPart, second: ActionPart) -> bool:
        bounds = [first.low, first.high], [second.low, second.high]
        is_same_kind = (first.space.shape, first.discrete_sizes) == (second.space.shape, second.discrete_sizes)
        return is_same_kind and ((has_own_bounds and not first.discrete_sizes) or np.allclose(*bounds, 1e-6, atol=0))

    ours, theirs = (dict(walk(space_tree(spec.observation_space))) for spec in (data, env.unstacked(frame_stack)))
    for path in ours | theirs:
        if layout(ours.get(path)) != layout(theirs.get(path)):
            mine, other = ours.get(path, "missing"), theirs.get(path, "missing")
            raise SettingError(
                KEY, f"the spaces differ: {leaf_name(path)} is {mine} in the data, and {other} in the env."
            )
    ours, theirs = (dict(walk(spec.actions.parts)) for spec in (data, env))
    if ours.keys() != theirs.keys() or not all(is_alike(ours[path], theirs[path]) for path in ours):
        raise SettingError(
            KEY, f"the action spaces differ: it is {data.action_space} in the data, and {env.action_space} in the env."
        )


def _float_type(values: ValueRange) -> Any:
    return np.float64 if values.loses_precision(PRECISION).any() else np.float32
