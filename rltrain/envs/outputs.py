"""Reads the observations and action masks that a Gymnasium env returns, and checks them against its spaces."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.engine import BadOutputError
from rltrain.specs.spaces import MASK_KEY, EnvSpec, Space, cast_problem, integer_bounds, leaf_name, space_tree
from rltrain.utils.trees import Array, Tree, descend, walk

IN_OBSERVATION, IN_INFO, BY_METHOD = "observation['action_mask']", "info['action_mask']", "action_masks()"
_LIKELY_NAME = re.compile(r"(^|_)masks?$|(legal|valid|avail|allowed)[a-z]*_?(action|move)|^legal$", re.IGNORECASE)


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
            if dtype.kind != "f" and value.dtype != dtype and (problem := cast_problem(value, dtype)):
                raise BadOutputError(f"{leaf_name(path)} {problem}")
            if bounds and not ((bounds[0] <= value) & (value < bounds[1])).all():
                raise BadOutputError(f"{leaf_name(path)} is {value}, which is outside its space.")
            (descend(targets, path) if path else targets)[rows] = value[rows] if self._is_batched else value


class MaskFinder:
    """Finds where an env gives its action mask, and warns of one that would be missed or misread."""

    source: str | None = None
    warnings: list[str] | None = None
    """`None` before the first search, and so for envs that have no discrete actions."""

    def search(self, layers: list[Any], observation: Any, info: Iterable[Any], has_key: bool, has_method: bool) -> None:
        """Takes the output of a reset. `has_key` says that the observation space holds the mask."""
        found = {IN_OBSERVATION: has_key, IN_INFO: MASK_KEY in info, BY_METHOD: has_method}
        self.source = next((source for source, is_there in found.items() if is_there), None)
        if self.warnings is None:
            self.warnings = _stale_mask(self.source, layers) if self.source else missed_mask(layers, observation, info)

    def refuse_late_mask(self, info: Mapping[Any, Any]) -> None:
        if MASK_KEY in info and not self.source and self.warnings is not None:
            raise BadOutputError(f"step() gives {IN_INFO}, so reset() must give it too.")


def checked_mask(spec: EnvSpec, mask: Any) -> Array:
    try:
        return spec.actions.flat_mask(mask)
    except ValueError as error:
        raise BadOutputError(f"its action mask, {mask!r}, does not fit {spec.action_space}: {error}.") from None


def missed_mask(
    layers: list[Any],
    observation: Any,
    info: Iterable[Any],
    sources: str = f"{IN_INFO}, {IN_OBSERVATION} or {BY_METHOD}",
) -> list[str]:
    keys = {"observation": observation if isinstance(observation, Mapping) else {}, "info": info}
    likely = [f"{place}[{key!r}]" for place in keys for key in keys[place] if _LIKELY_NAME.search(str(key))]
    for layer in layers:
        names = (name for name in dir(layer) if _LIKELY_NAME.search(name) and not name.startswith("_"))
        likely += [f"{type(layer).__name__}.{name}" for name in names]
    advice = f"If it is one, show it as {sources}."
    return [f"{name} looks like an action mask, but is not used as one. {advice}" for name in likely[:1]]


def _stale_mask(source: str, layers: list[Any]) -> list[str]:
    for layer in layers:
        if hasattr(type(layer), "action_masks" if source == BY_METHOD else "observation") and source != IN_INFO:
            break
        if isinstance(layer, gym.ActionWrapper) and type(layer).reset is gym.Wrapper.reset:
            return [
                f"The action mask in {source} comes from beneath {type(layer).__name__}, which changes actions. "
                "Unless it keeps their numbers, that wrapper must change the mask too."
            ]
    return []
