"""The spaces of a run that has no env, and whose data states none."""

import itertools
import logging
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.datasets.columns import Column, ValueRange, chunks_of, fits_float32, is_one_hot
from rltrain.specs.spaces import Space

log = logging.getLogger(__name__)

# Whole numbers are taken for discrete values if they span fewer than this. Floats must span fewer than integers.
_MOST_FLOAT_VALUES, _MOST_DISCRETE_VALUES = 32, 1024
# A space is float64 if float32 would move a value by more than this share of its column's range.
_PRECISION = 1e-4


def observation_space(*columns: Column) -> Space:
    """`columns` are the observations, and the next observations if there are any."""
    shape, dtype = columns[0].shape[1:], columns[0].dtype
    if dtype.kind in "iu" and math.prod(shape) == 1:
        values = ValueRange(chunk.ravel() for chunk in itertools.chain(*map(chunks_of, columns)))
        if values.low >= 0 and values.high < _MOST_DISCRETE_VALUES:
            return spaces.Discrete(int(values.high) + 1)
    if dtype == np.uint8 and len(shape) > 1:
        return spaces.Box(0, 255, shape, np.uint8)
    precision = np.float32 if fits_float32(dtype) else _float_type(ValueRange(chunks_of(columns[0])))
    return spaces.Box(-np.inf, np.inf, shape or (1,), precision)


def action_space(column: Column, bounds: list[float] | None) -> Space:
    shape, values = column.shape[1:] or (1,), ValueRange(chunks_of(column))
    low, high, precision = values.low, values.high, _float_type(values)
    if bounds:
        return spaces.Box(bounds[0], bounds[1], shape, precision)
    if len(shape) == 1 and shape[0] > 1 and all(is_one_hot(chunk).all() for chunk in chunks_of(column)):
        log.info("The logged actions are one-hot, so the policy gives the position of the 1.")
        return spaces.Discrete(shape[0])
    if (
        values.are_whole
        and (high - low < (_MOST_FLOAT_VALUES if column.dtype.kind == "f" else _MOST_DISCRETE_VALUES)).all()
    ):
        counts, start = (high - low + 1).astype(np.int64), low.astype(np.int64)
        if counts.size == 1:
            return spaces.Discrete(counts.item(), start=start.item())
        return spaces.MultiDiscrete(counts, start=start)
    # That is D4RL's range. A policy is kept to what the data shows, where that is a much smaller part of it.
    if low.min() >= -1 and high.max() <= 1 and low.max() < -0.9 and high.min() > 0.9:
        return spaces.Box(-1, 1, shape, np.float32)
    return spaces.Box(low.reshape(shape).astype(precision), high.reshape(shape).astype(precision), dtype=precision)


def _float_type(values: ValueRange) -> Any:
    return np.float64 if values.is_blurred_by_float32(_PRECISION).any() else np.float32
