"""Checks an env's observations against their space on the way into the buffers."""

from typing import Any

import numpy as np

from rltrain.envs.engine import BadOutputError
from rltrain.specs.casting import cast_problem
from rltrain.specs.spaces import Space, integer_bounds, leaf_name, space_tree
from rltrain.utils.trees import Tree, descend, walk


class ObservationWriter:
    def __init__(self, space: Space, *leading: int) -> None:
        """`leading` is the number of envs, where an observation covers them all."""
        self._is_batched = bool(leading)
        self._leaves = [
            (path, (*leading, *leaf.shape), leaf.dtype, integer_bounds(leaf)) for path, leaf in walk(space_tree(space))
        ]

    def write(self, observation: Tree, targets: Tree, rows: Any) -> None:
        for path, shape, dtype, bounds in self._leaves:
            try:
                value = np.asarray(descend(observation, path) if path else observation)
            except (KeyError, IndexError, TypeError, ValueError):
                raise BadOutputError(f"{leaf_name(path)} is missing or is no array.") from None
            # NumPy would silently broadcast a scalar over the whole row, and truncate 0.7 to 0.
            if value.shape != shape:
                raise BadOutputError(f"{leaf_name(path)} has shape {value.shape}, but its space has {shape}.")
            if value.dtype != dtype and dtype.kind != "f" and (problem := cast_problem(value, dtype)):
                raise BadOutputError(f"{leaf_name(path)} {problem}")
            if bounds and not ((bounds[0] <= value) & (value < bounds[1])).all():
                raise BadOutputError(f"{leaf_name(path)} is {value}, which is outside its space.")
            (descend(targets, path) if path else targets)[rows] = value[rows] if self._is_batched else value
