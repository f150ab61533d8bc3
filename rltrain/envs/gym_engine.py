"""Runs ordinary Gymnasium envs, one after another."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np

from rltrain.envs.engine import BadOutputError, Engine, EngineBuilder, Fault, InfoTotals, Traits, drained
from rltrain.envs.faults import ENV_FAILURES, fault_from
from rltrain.envs.habits import action_type, allow_short_resets
from rltrain.envs.instances import Claim
from rltrain.envs.lasting_state import (
    EnvState,
    LastingState,
    layers_of,
    shaping_wrappers,
    stateful_observers,
    time_limit,
    unsaved_normalizer,
)
from rltrain.envs.masks import BY_METHOD, IN_INFO, IN_OBSERVATION, LATE_MASK, MaskSource, checked_mask, mask_warnings
from rltrain.envs.observations import ObservationWriter
from rltrain.envs.randomness import EpisodeSeeder
from rltrain.envs.reachable import reachable_state
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import MASK_KEY, EnvSpec, has_mask_key
from rltrain.system.watchdog import Watchdog
from rltrain.utils.errors import EnvError
from rltrain.utils.trees import Tree, tree_map

Env: TypeAlias = gym.Env[Any, Any]
EnvBuilder: TypeAlias = Callable[[], Env]


class ScoreKeeper(gym.Wrapper[Any, Any, Any, Any]):
    """Sits beneath a user's wrappers. The engine clears its score, since a wrapper's episode may not be the env's."""

    score = 0.0

    def step(self, action: Any) -> Any:
        result = super().step(action)
        self.score += np.asarray(result[1]).sum(dtype=np.float64)
        return result


class _Hosted:
    """One env, with what its engine keeps for it."""

    def __init__(self, env: Env) -> None:
        self.env, self.layers = env, layers_of(env)
        self._claim = Claim(env)
        allow_short_resets([layer for layer in self.layers if isinstance(layer, gym.Env)])
        self.lasting, self._seed_episode = LastingState(self.layers), EpisodeSeeder(self.layers)
        self.keeper = next((layer for layer in self.layers if isinstance(layer, ScoreKeeper)), None)

    def reset(self, seed: int) -> Any:
        self.lasting.begin_episode()
        self._seed_episode(seed)
        if self.keeper:
            self.keeper.score = 0.0
        return self.env.reset(seed=seed)

    def close(self) -> None:
        self._claim.release()
        with contextlib.suppress(*ENV_FAILURES):
            self.env.close()


class GymEngine(Engine):
    def __init__(self, builders: Sequence[EnvBuilder], timeout_seconds: float | None = None) -> None:
        self.num_envs = len(builders)
        self._builders = builders
        self._hosted: list[_Hosted] = []
        with contextlib.ExitStack() as on_failure:
            for build in builders:
                self._hosted.append(_Hosted(build()))
                on_failure.callback(self._hosted[-1].close)
            self._envs = [hosted.env for hosted in self._hosted]
            self.spec = agreed_spec([EnvSpec.without_mask(e.observation_space, e.action_space) for e in self._envs])
            on_failure.pop_all()
        self._observations = ObservationWriter(self.spec.observation_space)
        self._is_discrete = isinstance(self.spec.action_space, gym.spaces.Discrete)
        self._action_type = action_type(self._hosted[0].layers)
        self._mask_source: MaskSource | None = None
        self._warnings: list[str] | None = None
        self._decisions = [0] * self.num_envs
        self._broken: set[int] = set()
        self._info = [InfoTotals() for _ in builders]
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
                result = self._hosted[row].reset(seed)
                self._watchdog.call = 0
                if self._abandoned:
                    break
                self._write_reset(row, result, out)
            except ENV_FAILURES as error:
                if self._abandoned:
                    break
                faults.append(self._fail(row, error, out))
        return faults

    def traits(self) -> Traits:
        first = self._hosted[0]
        return Traits(
            self._mask_source,
            wraps_rewards=first.keeper is not None,
            unsaved_normalizer=unsaved_normalizer(first.layers),
            warnings=[*(self._warnings or ()), *stateful_observers(first.layers)],
            wrappers=shaping_wrappers(first.layers),
            time_limit=time_limit(first.layers),
        )

    def inner_score(self, row: int) -> float:
        return float(getattr(self._hosted[row].keeper, "score", 0.0))

    def env_states(self) -> dict[int, EnvState]:
        return {row: hosted.lasting.read() for row, hosted in enumerate(self._hosted)}

    def reachable_states(self) -> dict[int, dict[str, str]]:
        return reachable_state({row: hosted.layers for row, hosted in enumerate(self._hosted)})

    def load_env_states(self, states: Mapping[int, list[Any] | None]) -> None:
        for row, state in states.items():
            self._hosted[row].lasting.load(state)

    def drain_info(self, row: int | None = None) -> InfoTotals:
        return drained(self._info, row)

    def first_layers(self) -> list[Any]:
        return self._hosted[0].layers

    def render(self) -> Any:
        return self._envs[0].render()

    def mark_broken(self, row: int) -> None:
        self._broken.add(row)

    def abandon(self) -> None:
        self._abandoned = True

    def close(self) -> None:
        for hosted in self._hosted:
            self._watchdog.call = next(self._calls)
            hosted.close()
        self._watchdog.stop()

    def _by_env(self, actions: Tree) -> Iterable[Tree]:
        if isinstance(actions, np.ndarray):
            return map(self._action_type, actions.tolist()) if self._is_discrete else actions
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
            self._info[row].add_step(info, terminated or truncated)
        self._decisions[row] += 1
        out.decision_id[row] = self._decisions[row]
        out.engine_status[row] = 0

    def _write_reset(self, row: int, result: Any, out: BatchOutMinimalBuffers) -> None:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise BadOutputError("reset() must return (observation, info).")
        observation, info = result
        self._observations.write(observation, out.obs, row)
        self._mask_source = self._mask_source or self._find_mask(self._envs[row], info)
        if self._warnings is None and self.spec.mask_size:
            self._warnings = mask_warnings(self._mask_source, self._hosted[row].layers, observation, info)
        if self._mask_source:
            self._write_mask(row, observation, info, out, is_final=False)
        else:
            out.masks[row] = 1
        self._decisions[row] = out.decision_id[row] = out.engine_status[row] = 0
        out.spec_hash[row] = self.spec.hash

    def _find_mask(self, env: Env, info: dict[str, Any]) -> MaskSource | None:
        if not self.spec.mask_size:
            return None
        if has_mask_key(env.observation_space, env.action_space):
            return IN_OBSERVATION
        if MASK_KEY in info:
            return IN_INFO
        return BY_METHOD if env.has_wrapper_attr("action_masks") else None

    def _write_mask(
        self, row: int, observation: Any, info: dict[str, Any], out: BatchOutMinimalBuffers, is_final: bool
    ) -> None:
        if self._mask_source == BY_METHOD:
            mask = self._envs[row].get_wrapper_attr("action_masks")()
        else:
            mask = (info if self._mask_source == IN_INFO else observation).get(MASK_KEY)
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
        # What lasts across episodes outlives a fault too.
        lasting = self._hosted[row].lasting.before_episode
        self._hosted[row].close()
        self._hosted[row] = _Hosted(self._builders[row]())
        self._hosted[row].lasting.load(lasting)
        self._envs[row] = self._hosted[row].env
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
