"""Runs ordinary Gymnasium envs, one after another."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np

from rltrain.envs.compat import discrete_action
from rltrain.envs.engine import BadOutputError, Engine, EngineBuilder, Fault, Traits, agreed_spec
from rltrain.envs.local import LocalEngine
from rltrain.envs.outputs import BY_METHOD, IN_INFO, ObservationWriter, checked_mask
from rltrain.envs.team import TeamEnv
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import MASK_KEY, EnvSpec, has_mask_key
from rltrain.utils.trees import Tree, tree_map

Env: TypeAlias = gym.Env[Any, Any]
EnvBuilder: TypeAlias = Callable[[], Env]


class ScoreKeeper(gym.Wrapper[Any, Any, Any, Any]):
    """Sums the rewards beneath a user's wrappers. The engine clears it, since a wrapper may reset the env by itself."""

    score = 0.0

    def step(self, action: Any) -> Any:
        result = super().step(action)
        self.score += np.asarray(result[1]).sum(dtype=np.float64)
        return result


class GymEngine(LocalEngine):
    def attach(self, out: BatchOutMinimalBuffers | None = None) -> None:
        super().attach(out)
        # Setting one item of a memoryview is several times faster than setting one of an array.
        fields = (
            self.out.rewards,
            self.out.terminated,
            self.out.truncated,
            self.out.decision_id,
            self.out.engine_status,
        )
        self._views: list[Any] = [field.data for field in fields]

    def step(self, actions: Tree) -> Sequence[Fault]:
        by_env: Iterable[Tree]
        if self._is_discrete:
            by_env = map(discrete_action, actions.tolist())
        elif isinstance(actions, np.ndarray):
            by_env = actions
        else:
            by_env = [tree_map(operator.itemgetter(row), actions) for row in range(self.num_envs)]
        self._infos = [{}] * self.num_envs
        faults: list[Fault] = []
        for row, action in enumerate(by_env):
            faults += self._guard(row, self._write_step, self._envs[row].step, action)
        return faults

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> Sequence[Fault]:
        faults: list[Fault] = []
        for row, seed in zip(rows, seeds, strict=True):
            faults += self._guard(row, self._write_reset, self._reset_env, row, seed)
        return faults

    def traits(self) -> dict[int, Traits]:
        traits = replace(super().traits()[0], wraps_rewards=bool(self._keepers(0)))
        if team := TeamEnv.among(self.layers(0)):
            warnings = [*traits.warnings, *team.warnings]
            traits = replace(traits, masked_agents=sorted(team.masked_agents), warnings=warnings)
        return {0: traits}

    def inner_score(self, row: int) -> float:
        """The episode's return beneath the user's wrappers."""
        return float(sum(keeper.score for keeper in self._keepers(row)))

    def _inspect_envs(self) -> EnvSpec:
        spec = agreed_spec([EnvSpec.without_mask(e.observation_space, e.action_space) for e in self._envs.values()])
        spec = team.joint_spec if (team := TeamEnv.among(self.layers(0))) else spec
        self._observations = ObservationWriter(spec.observation_space)
        self._is_discrete = isinstance(spec.action_space, gym.spaces.Discrete)
        return spec

    def _keepers(self, row: int) -> list[ScoreKeeper]:
        return [layer for layer in self.layers(row) if type(layer) is ScoreKeeper]

    def _reset_env(self, row: int, seed: int) -> Any:
        self._rebuild_if_broken(row)
        self._hosted[row].begin_episode(seed)
        for keeper in self._keepers(row):
            keeper.score = 0.0
        return self._envs[row].reset(seed=seed)

    def _write_reset(self, row: int, result: Any) -> None:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise BadOutputError("reset() must return (observation, info).")
        (observation, info), env, out = result, self._envs[row], self.out
        self._observations.write(observation, out.obs, row)
        if self.spec.mask_size and not self._masks.source:
            has_key = has_mask_key(env.observation_space, env.action_space)
            self._masks.search(self.layers(row), observation, info, has_key, env.has_wrapper_attr("action_masks"))
        out.masks[row] = self._mask(row, observation, info, is_final=False) if self._masks.source else 1
        out.decision_id[row] = out.engine_status[row] = 0

    def _write_step(self, row: int, result: Any) -> None:
        if len(result) != 5:
            raise BadOutputError("step() must return (observation, reward, terminated, truncated, info).")
        (observation, reward, terminated, truncated, info), out = result, self.out
        self._observations.write(observation, out.obs, row)
        rewards, terminations, truncations, decisions, statuses = self._views
        try:
            rewards[row] = reward if isinstance(reward, (float, int)) else float(np.asarray(reward).item())
        except (TypeError, ValueError):
            raise BadOutputError(f"its reward must be one number, not {reward!r}.") from None
        if self._masks.source:
            out.masks[row] = self._mask(row, observation, info, is_final=terminated or truncated)
        if info:
            self._masks.refuse_late_mask(info)
            self._take_info(row, info, terminated or truncated)
        terminations[row], truncations[row], statuses[row] = terminated, truncated, 0
        decisions[row] += 1

    def _mask(self, row: int, observation: Any, info: dict[str, Any], is_final: bool) -> Any:
        if self._masks.source == BY_METHOD:
            mask = self._envs[row].get_wrapper_attr("action_masks")()
        else:
            mask = (info if self._masks.source == IN_INFO else observation).get(MASK_KEY)
        return 1 if mask is None and is_final else checked_mask(self.spec, mask)


@dataclass(frozen=True)
class BuilderPerEnv(EngineBuilder):
    builders: Sequence[EnvBuilder]

    def build_engine(self, rows: range, timeout_seconds: float | None) -> Engine:
        return GymEngine([self.builders[row] for row in rows], len(rows), timeout_seconds)
