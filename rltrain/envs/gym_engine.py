"""Runs ordinary Gymnasium envs, one after another."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np

from rltrain.base.errors import EnvError
from rltrain.base.trees import Tree, tree_map
from rltrain.data.env_output import BatchOutMinimalBuffers
from rltrain.data.spaces import MASK_KEY, EnvSpec, has_mask_key
from rltrain.envs.engine import BadOutputError, Engine, EngineBuilder, Fault, InfoTotals
from rltrain.envs.faults import ENV_FAILURES, fault_from
from rltrain.envs.observations import LATE_MASK, ObservationWriter, checked_mask
from rltrain.system.watchdog import Watchdog

Env: TypeAlias = gym.Env[Any, Any]
EnvBuilder: TypeAlias = Callable[[], Env]


class ScoreKeeper(gym.Wrapper[Any, Any, Any, Any]):
    """Sits beneath a user's wrappers, so that scores stay the env's own when those reshape rewards."""

    ATTRIBUTE = "score_beneath_wrappers"

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.score_beneath_wrappers = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.score_beneath_wrappers = 0.0
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        result = super().step(action)
        self.score_beneath_wrappers += np.asarray(result[1]).sum(dtype=np.float64)
        return result


class GymEngine(Engine):
    def __init__(self, builders: Sequence[EnvBuilder], timeout_seconds: float | None = None) -> None:
        self.num_envs = len(builders)
        self._builders = builders
        self._envs = [build() for build in builders]
        self.spec = agreed_spec([EnvSpec.without_mask(e.observation_space, e.action_space) for e in self._envs])
        self._observations = ObservationWriter(self.spec.observation_space)
        self._is_discrete = isinstance(self.spec.action_space, gym.spaces.Discrete)
        self._mask_source: str | None = None
        self._decisions = [0] * self.num_envs
        self._broken: set[int] = set()
        self._info = InfoTotals()
        self._abandoned = False
        self._calls = itertools.count(1)
        self._watchdog = Watchdog(timeout_seconds)

    def step(self, actions: Tree, out: BatchOutMinimalBuffers) -> Sequence[Fault]:
        faults = []
        watchdog = self._watchdog
        for row, action in enumerate(self._by_env(actions)):
            try:
                watchdog.call = next(self._calls)
                result = self._envs[row].step(action)
                watchdog.call = 0
                if self._abandoned:
                    break
                self._write_step(row, result, out)
            except ENV_FAILURES as error:
                if self._abandoned:
                    break
                faults.append(self._fail(row, error, out))
        return faults

    def reset(self, rows: Sequence[int], seeds: Sequence[int], out: BatchOutMinimalBuffers) -> Sequence[Fault]:
        faults = []
        for row, seed in zip(rows, seeds, strict=True):
            try:
                self._watchdog.call = next(self._calls)
                if row in self._broken:
                    self._rebuild(row)
                result = self._envs[row].reset(seed=seed)
                self._watchdog.call = 0
                if self._abandoned:
                    break
                self._write_reset(row, result, out)
            except ENV_FAILURES as error:
                if self._abandoned:
                    break
                faults.append(self._fail(row, error, out))
        return faults

    def has_masks(self) -> bool:
        return self._mask_source is not None

    def raw_score(self, row: int) -> float:
        return float(self._envs[row].get_wrapper_attr(ScoreKeeper.ATTRIBUTE))

    def wraps_rewards(self) -> bool:
        return self._envs[0].has_wrapper_attr(ScoreKeeper.ATTRIBUTE)

    def drain_info(self) -> InfoTotals:
        totals, self._info = self._info, InfoTotals()
        return totals

    def render(self) -> Any:
        return self._envs[0].render()

    def mark_broken(self, row: int) -> None:
        self._broken.add(row)

    def abandon(self) -> None:
        self._abandoned = True

    def close(self) -> None:
        for row in range(self.num_envs):
            with contextlib.suppress(*ENV_FAILURES):
                self._watchdog.call = next(self._calls)
                self._envs[row].close()
        self._watchdog.stop()

    def _by_env(self, actions: Tree) -> Iterable[Tree]:
        if isinstance(actions, np.ndarray):
            return actions.tolist() if self._is_discrete else actions
        return [tree_map(operator.itemgetter(row), actions) for row in range(self.num_envs)]

    def _write_step(self, row: int, result: Any, out: BatchOutMinimalBuffers) -> None:
        if len(result) != 5:
            raise BadOutputError("step() must return (observation, reward, terminated, truncated, info).")
        observation, reward, terminated, truncated, info = result
        self._observations.write(observation, out.obs, row)
        try:
            out.rewards[row] = reward if isinstance(reward, float | int) else float(np.asarray(reward).item())
        except (TypeError, ValueError):
            raise BadOutputError(f"its reward must be one number, not {reward!r}.") from None
        out.terminated[row] = terminated
        out.truncated[row] = truncated
        if self._mask_source:
            self._write_mask(row, observation, info, out, is_final=bool(terminated or truncated))
        if info:
            if MASK_KEY in info and self.spec.mask_size and not self._mask_source:
                raise BadOutputError(LATE_MASK)
            self._info.add_info("info", info)
            if terminated or truncated:
                self._info.add_info("final_info", info)
        self._decisions[row] += 1
        out.decision_id[row] = self._decisions[row]
        out.engine_status[row] = 0

    def _write_reset(self, row: int, result: Any, out: BatchOutMinimalBuffers) -> None:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise BadOutputError("reset() must return (observation, info).")
        observation, info = result
        self._observations.write(observation, out.obs, row)
        self._mask_source = self._mask_source or self._find_mask(self._envs[row], info)
        if self._mask_source:
            self._write_mask(row, observation, info, out, is_final=False)
        else:
            out.masks[row] = 1
        self._decisions[row] = out.decision_id[row] = out.engine_status[row] = 0
        out.spec_hash[row] = self.spec.hash

    def _find_mask(self, env: Env, info: dict[str, Any]) -> str | None:
        if not self.spec.mask_size:
            return None
        if has_mask_key(env.observation_space, env.action_space):
            return "observation"
        if MASK_KEY in info:
            return "info"
        return "method" if env.has_wrapper_attr("action_masks") else None

    def _write_mask(
        self, row: int, observation: Any, info: dict[str, Any], out: BatchOutMinimalBuffers, is_final: bool
    ) -> None:
        if self._mask_source == "method":
            mask = self._envs[row].get_wrapper_attr("action_masks")()
        else:
            mask = (info if self._mask_source == "info" else observation).get(MASK_KEY)
        if mask is None and is_final:
            mask = np.ones_like(out.masks[row])
        out.masks[row] = checked_mask(self.spec, mask)

    def _fail(self, row: int, error: BaseException, out: BatchOutMinimalBuffers) -> Fault:
        self._watchdog.call = 0
        self._broken.add(row)
        fault = fault_from(row, error)
        out.engine_status[row] = fault.status
        return fault

    def _rebuild(self, row: int) -> None:
        with contextlib.suppress(Exception):
            self._envs[row].close()
        self._envs[row] = self._builders[row]()
        self._broken.discard(row)


@dataclass(frozen=True)
class BuilderPerEnv(EngineBuilder):
    builders: Sequence[EnvBuilder]

    def build_engine(self, rows: range, timeout_seconds: float | None) -> Engine:
        return GymEngine([self.builders[row] for row in rows], timeout_seconds)


def agreed_spec(specs: Sequence[EnvSpec]) -> EnvSpec:
    for spec in specs:
        if spec.hash != specs[0].hash:
            raise EnvError(f"The envs' spaces must agree (spec_hash), but one {specs[0]}, and another {spec}.")
    return specs[0]
