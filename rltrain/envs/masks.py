"""Where an env shows its legal actions, and whether it seems to show them where they would be missed."""

import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import gymnasium as gym

from rltrain.envs.engine import BadOutputError
from rltrain.specs.spaces import MASK_KEY, EnvSpec
from rltrain.utils.trees import Array

MaskSource: TypeAlias = Literal["observation['action_mask']", "info['action_mask']", "action_masks()"]
IN_OBSERVATION: MaskSource = "observation['action_mask']"
IN_INFO: MaskSource = "info['action_mask']"
BY_METHOD: MaskSource = "action_masks()"

LATE_MASK = f"step() gives info[{MASK_KEY!r}], so reset() must give it too."
_LIKELY_NAME = re.compile(r"(^|_)masks?$|(legal|valid|avail|allowed)[a-z]*_?(action|move)|^legal$", re.IGNORECASE)


def checked_mask(spec: EnvSpec, mask: Any) -> Array:
    try:
        return spec.actions.flat_mask(mask)
    except ValueError as error:
        raise BadOutputError(f"its action mask, {mask!r}, does not fit {spec.action_space}: {error}.") from None


def mask_warnings(source: MaskSource | None, layers: list[Any], observation: Any, info: Mapping[Any, Any]) -> list[str]:
    if source is None:
        shown = {"observation": observation if isinstance(observation, Mapping) else {}, "info": info}
        likely = [f"{place}[{key!r}]" for place, keys in shown.items() for key in keys if _LIKELY_NAME.search(str(key))]
        for layer in layers:
            names = (name for name in dir(layer) if _LIKELY_NAME.search(name) and not name.startswith("_"))
            likely += [f"{type(layer).__name__}.{name}" for name in names]
        if not likely:
            return []
        advice = f"If it is one, show it as {IN_INFO}, {IN_OBSERVATION} or {BY_METHOD}."
        return [f"{likely[0]} looks like an action mask, but is not used as one. {advice}"]
    for layer in layers:
        if hasattr(type(layer), "action_masks" if source == BY_METHOD else "observation") and source != IN_INFO:
            break
        if isinstance(layer, gym.ActionWrapper) and type(layer).reset is gym.Wrapper.reset:
            return [
                f"The action mask in {source} comes from beneath {type(layer).__name__}, which changes actions. "
                "Unless it keeps their numbers, that wrapper must change the mask too."
            ]
    return []
