"""Lets a policy that learned with no env act in one. Its spaces were read off its data, and may be narrower."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.compat import discrete_action
from rltrain.specs.spaces import MASK_KEY, EnvSpec, has_mask_key, space_tree
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import descend, tree_map, walk


class AsInData(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], spec: dict[str, Any], dropped_keys: Sequence[str]) -> None:
        if dropped_keys and isinstance(env.observation_space, gym.spaces.Dict):
            env = gym.wrappers.FilterObservation(env, [key for key in env.observation_space if key not in dropped_keys])
        super().__init__(env)
        policy, own = EnvSpec.from_json(spec), EnvSpec.without_mask(env.observation_space, env.action_space)
        if not _fits(policy, own):
            raise SettingError("env.id", f"the policy {policy}, but this env {own}. Name the env when you train.")
        self._leaves, self._parts = space_tree(policy.observation_space), own.actions.parts
        self.observation_space, self.action_space = policy.observation_space, policy.action_space
        if has_mask_key(env.observation_space, env.action_space):
            parts: Any = (policy.observation_space, env.observation_space)
            self.observation_space = gym.spaces.Dict([*parts[0].items(), (MASK_KEY, parts[1][MASK_KEY])])

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        return self._reshaped(observation), info

    def step(self, action: Any) -> Any:
        own = tree_map(
            lambda part, value: np.asarray(value, part.space.dtype).reshape(part.space.shape)[()], self._parts, action
        )
        is_discrete = isinstance(self.env.action_space, gym.spaces.Discrete)
        observation, *others = self.env.step(discrete_action(int(own)) if is_discrete else own)
        return self._reshaped(observation), *others

    def _reshaped(self, observation: Any) -> Any:
        if isinstance(self._leaves, gym.spaces.Discrete) and observation >= self._leaves.start + self._leaves.n:
            raise ValueError(f"the data never showed the state {observation}. Name the env when you train.")
        return observation if isinstance(self._leaves, dict | tuple) else np.reshape(observation, self._leaves.shape)


def _fits(policy: EnvSpec, env: EnvSpec) -> bool:
    ours, theirs = (
        {path: np.prod(leaf.shape) for path, leaf in walk(space_tree(spec.observation_space))} for spec in (policy, env)
    )
    parts = dict(walk(policy.actions.parts))
    if ours != theirs or parts.keys() != dict(walk(env.actions.parts)).keys():
        return False
    for path, part in parts.items():
        other = descend(env.actions.parts, path)
        if part.size != other.size or (other.discrete_sizes and not part.discrete_sizes):
            return False
        if (part.low.ravel() < other.low.ravel() - 1e-6).any() or (part.high.ravel() > other.high.ravel() + 1e-6).any():
            return False
    return True
