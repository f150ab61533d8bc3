"""What a policy is compared with: random play, or the user's own rule."""

import inspect
import logging
from operator import itemgetter
from typing import Any

import numpy as np

from rltrain.base.errors import SettingError, describe
from rltrain.base.imports import locate
from rltrain.base.seeding import derive_seed
from rltrain.base.trees import Array, Tree, tree_map
from rltrain.data.spaces import MASK_KEY, EnvSpec
from rltrain.sampler.direct import BatchPolicy
from rltrain.sampler.random_play import random_actions, random_draws

log = logging.getLogger(__name__)

_KEY = "--baseline"


def build_baseline(name: str, spec: EnvSpec, num_envs: int, frame_stack: int, seed: int) -> BatchPolicy:
    if name.lower() != "random":
        return _Rule(name, spec, num_envs, frame_stack)
    layout, random = spec.actions.layout, np.random.default_rng(derive_seed(seed, "baseline"))
    return lambda _, masks: random_actions(layout, random_draws(layout, num_envs, masks is not None, random), masks)


class _Rule:
    """`function(observation)` gives the env's own action. It gets the `mask` too if it has that argument."""

    def __init__(self, name: str, spec: EnvSpec, num_envs: int, frame_stack: int) -> None:
        if ":" not in name and "." not in name:
            raise SettingError(_KEY, f"must be random or module:function, not {name!r}.")
        self._name, self._function = name, locate(_KEY, name)
        if not callable(self._function):
            raise SettingError(_KEY, f"{name} is no function.")
        self._takes_mask = "mask" in inspect.signature(self._function).parameters
        self._spec, self._num_envs, self._is_stacked = spec, num_envs, frame_stack > 1
        self._has_warned = False

    def __call__(self, observations: Tree, masks: Array | None) -> Array:
        rows = range(self._num_envs)
        # The rule was written for the env, which shows one frame at a time.
        own = [tree_map(itemgetter((row, -1) if self._is_stacked else row), observations) for row in rows]
        actions = np.array([self._act(own[row], None if masks is None else masks[row].astype(bool)) for row in rows])
        layout = self._spec.actions.layout
        if masks is not None and not layout.are_legal(actions, masks).all():
            raise SettingError(_KEY, f"{self._name} chose an action that the mask forbids. Give it an argument `mask`.")
        if layout.amounts:
            return actions
        return actions[:, 0].astype(np.int64) if layout.is_discrete else actions.astype(np.int64)

    def _act(self, observation: Tree, mask: Array | None) -> Array:
        observation = tree_map(lambda part: part.copy(), observation)
        if mask is not None and isinstance(observation, dict):
            observation[MASK_KEY] = mask
        try:
            action: Any = self._function(observation, mask=mask) if self._takes_mask else self._function(observation)
        except Exception as error:
            raise SettingError(_KEY, f"{self._name} failed with {describe(error)}") from error
        try:
            row = self._spec.actions.from_env(action)
        except ValueError as error:
            raise SettingError(_KEY, f"{self._name} gave {action!r}, but {error}.") from None
        amounts = row[len(self._spec.actions.layout.choices) :]
        if self._spec.actions.is_bounded and (np.abs(amounts) > 1 + 1e-6).any() and not self._has_warned:
            self._has_warned = True
            log.warning("%s gave %s, which is clipped to the policy's %s.", self._name, action, self._spec.action_space)
        return row
