"""Finds where an env gives its action mask, and warns of one that would be missed or misread."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym

from rltrain.envs.engine import BadOutputError
from rltrain.specs.spaces import MASK_KEY, EnvSpec
from rltrain.utils.trees import Array

IN_OBSERVATION, IN_INFO, BY_METHOD = "observation['action_mask']", "info['action_mask']", "action_masks()"
_LIKELY_NAME = re.compile(r"(^|_)masks?$|(legal|valid|avail|allowed)[a-z]*_?(action|move)|^legal$", re.IGNORECASE)


class MaskFinder:
    source: str | None = None
    warnings: list[str] | None = None
    """`None` before the first search, and so for envs that have no discrete actions."""

    def search(self, layers: list[Any], observation: Any, info: Iterable[Any], has_key: bool, has_method: bool) -> None:
        """Takes the output of a reset. `has_key` says that the observation space holds the mask."""
        found = {IN_OBSERVATION: has_key, IN_INFO: MASK_KEY in info, BY_METHOD: has_method}
        self.source = next((source for source, is_there in found.items() if is_there), None)
        if self.warnings is None:
            self.warnings = _stale_mask(self.source, layers) if self.source else _missed_mask(layers, observation, info)

    def refuse_late_mask(self, info: Mapping[Any, Any]) -> None:
        if MASK_KEY in info and not self.source and self.warnings is not None:
            raise BadOutputError(f"step() gives {IN_INFO}, so reset() must give it too.")


def checked_mask(spec: EnvSpec, mask: Any) -> Array:
    try:
        return spec.actions.flat_mask(mask)
    except ValueError as error:
        raise BadOutputError(f"its action mask, {mask!r}, does not fit {spec.action_space}: {error}.") from None


def _missed_mask(layers: list[Any], observation: Any, info: Iterable[Any]) -> list[str]:
    keys = {"observation": observation if isinstance(observation, Mapping) else {}, "info": info}
    likely = [f"{place}[{key!r}]" for place in keys for key in keys[place] if _LIKELY_NAME.search(str(key))]
    for layer in layers:
        names = (name for name in dir(layer) if _LIKELY_NAME.search(name) and not name.startswith("_"))
        likely += [f"{type(layer).__name__}.{name}" for name in names]
    advice = f"If it is one, show it as {IN_INFO}, {IN_OBSERVATION} or {BY_METHOD}."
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
