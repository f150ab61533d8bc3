"""Runs a Gymnasium vector env, and hides its autoreset."""

import contextlib
import itertools
import operator
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rltrain.envs.autoreset import Autoreset
from rltrain.envs.engine import BadOutputError, EngineStatus, Fault, InfoTotals, Traits, drained
from rltrain.envs.guarded import GuardedEngine
from rltrain.envs.habits import allow_short_resets
from rltrain.envs.instances import Claim
from rltrain.envs.lasting_state import (
    UNSAVED_OBSERVATIONS,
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
from rltrain.specs.actions import boolean_mask
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import MASK_KEY, EnvSpec, allocate, has_mask_key
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array, Tree, descend, tree_map, walk

VectorEnv: TypeAlias = Any


class VectorEngine(GuardedEngine):
    def __init__(self, build: Callable[[], VectorEnv], timeout_seconds: float | None = None) -> None:
        super().__init__(build, timeout_seconds)
        env = self._env
        self.num_envs = env.num_envs
        self.spec = EnvSpec.without_mask(self._observation_space(), env.single_action_space)
        self._autoreset = Autoreset(self._layers())
        self._mode = self._autoreset.mode
        self._mask_in_observation = has_mask_key(env.single_observation_space, env.single_action_space)
        self._mask_method = _mask_method(env.unwrapped) if self.spec.mask_size else None
        self._has_masks = self._mask_in_observation or self._mask_method is not None
        self._warnings: list[str] | None = None
        self._host_rows()
        if self._mask_method and self._mode is AutoresetMode.SAME_STEP:
            raise SettingError(
                "env.vectorized", "same-step autoreset hides action_masks() of a final state. Use next-step."
            )
        self._observations = ObservationWriter(self.spec.observation_space, self.num_envs)
        self._ended = np.zeros(self.num_envs, np.bool_)
        # What the env showed after resetting itself, kept until the sampler asks for it.
        self._first_obs = allocate(self.spec.observation_space, self.num_envs)
        self._first_masks = np.ones((self.num_envs, self.spec.mask_size), np.uint8)
        self._info = [InfoTotals() for _ in range(self.num_envs)]

    def step(self, actions: Tree, out: BatchOutMinimalBuffers) -> Sequence[Fault]:
        return self._guard(lambda: self._env.step(actions), self._write_step, out)

    def reset(self, rows: Sequence[int], seeds: Sequence[int], out: BatchOutMinimalBuffers) -> Sequence[Fault]:
        chosen = np.isin(np.arange(self.num_envs), rows)
        if self._broken or self.is_replayable() or not self._ended[chosen].all():
            return self._guard(
                lambda: self._reset_env(chosen, seeds), lambda *result: self._write_reset(chosen, *result), out
            )
        if self._mode is AutoresetMode.SAME_STEP:
            tree_map(lambda target, first: np.copyto(target.T, first.T, where=chosen), out.obs, self._first_obs)
            self._ended[chosen] = False
        else:
            # The next step brings the first observation. Until then the policy needs some legal action.
            self._first_masks[chosen] = 1
        if self._has_masks:
            out.masks[chosen] = self._first_masks[chosen]
        out.decision_id[chosen] = out.engine_status[chosen] = 0
        return ()

    def traits(self) -> Traits:
        layers, core = self.first_layers(), self._env.unwrapped
        normalizer = unsaved_normalizer(layers)
        if isinstance(core, AsyncVectorEnv) and any(core.call("has_wrapper_attr", "obs_rms")):
            normalizer = UNSAVED_OBSERVATIONS
        warnings = [*(self._warnings or ()), *stateful_observers(layers)]
        wrappers, limit = shaping_wrappers(layers), time_limit(layers)
        return Traits(self._mask_source(), False, self.is_replayable(), normalizer, warnings, wrappers, limit)

    def first_layers(self) -> list[Any]:
        return [*self._layers()[:-1], *self._first_row()]

    def goal_outcomes(self, achieved: Array, desired: Array) -> tuple[Array, Array | None]:
        if isinstance(self._env.unwrapped, AsyncVectorEnv):
            raise SettingError("buffer.hindsight", "it cannot reach into an AsyncVectorEnv. Use sampler=processes.")
        return super().goal_outcomes(achieved, desired)

    def is_replayable(self) -> bool:
        # Other vector envs may ignore `reset_mask` and restart every row.
        return _is_made_of_envs(self._env) or self._mode is AutoresetMode.DISABLED

    def env_states(self) -> dict[int, EnvState]:
        if self._rows:
            return {row: lasting.read() for row, (_, lasting, _) in enumerate(self._rows)}
        whole = self._lasting.read()
        whole["unsaved"] |= self._out_of_reach()
        return {0: whole}

    def reachable_states(self) -> dict[int, dict[str, str]]:
        if self._rows:
            return reachable_state({row: lasting.layers for row, (_, lasting, _) in enumerate(self._rows)})
        return {0: super().reachable_states()[0] | self._out_of_reach()}

    def load_env_states(self, states: Mapping[int, list[Any] | None]) -> None:
        if not self._rows:
            super().load_env_states(states)
        for row, (_, lasting, _) in enumerate(self._rows):
            lasting.load(states.get(row))

    def drain_info(self, row: int | None = None) -> InfoTotals:
        return drained(self._info, row)

    def render(self) -> Any:
        return self._env.render()[0]

    def _out_of_reach(self) -> dict[str, str]:
        """A digest that never matches, where a user's code runs in processes that cannot be looked into."""
        if isinstance(self._env.unwrapped, AsyncVectorEnv) and not _is_gymnasiums_own(self._env.unwrapped):
            return {"the envs in AsyncVectorEnv's processes": secrets.token_hex()}
        return {}

    def _host_rows(self) -> None:
        """A `SyncVectorEnv`'s own envs are within reach, and get what single envs get."""
        envs = self._env.unwrapped.envs if isinstance(self._env.unwrapped, SyncVectorEnv) else ()
        self._claim = Claim(self._env, *envs)
        # The vector wrappers' state is saved with the first row's.
        self._rows = [
            (layers, LastingState(layers if row else [*self._layers(), *layers]), EpisodeSeeder(layers))
            for row, layers in enumerate(map(layers_of, envs))
        ]
        for layers, _, _ in self._rows:
            allow_short_resets(layers)

    def _close_env(self) -> None:
        self._claim.release()
        super()._close_env()

    def _first_row(self) -> list[Any]:
        return self._rows[0][0] if self._rows else [self._env.unwrapped]

    def _mask_source(self) -> MaskSource | None:
        if not self._has_masks:
            return None
        return IN_OBSERVATION if self._mask_in_observation else BY_METHOD if self._mask_method else IN_INFO

    def _as_dict(self, info: Any) -> dict[str, Any]:
        """`DictInfoToList` gives a list."""
        if isinstance(info, dict):
            return info
        merged: dict[str, Any] = {}
        for row, own in enumerate(info):
            merged = self._env.unwrapped._add_info(merged, own, row)
        return merged

    def _observation_space(self) -> Any:
        return self._env.single_observation_space

    def _seeds_argument(self, chosen: Array, seeds: Sequence[int]) -> Any:
        if not _is_made_of_envs(self._env):
            return seeds[0]
        remaining = iter(seeds)
        return [next(remaining) if is_chosen else None for is_chosen in chosen]

    def _reset_env(self, chosen: Array, seeds: Sequence[int]) -> Any:
        if self._broken:
            self._rebuild_if_broken()
            self._host_rows()
        self._lasting.begin_episode()
        for (_, lasting, seed_episode), seed in zip(itertools.compress(self._rows, chosen), seeds, strict=False):
            lasting.begin_episode()
            seed_episode(seed)
        if not (chosen.all() or self.is_replayable()):
            raise BadOutputError("this vector env cannot restart one row in the middle of an episode.")
        options = None if chosen.all() else {"reset_mask": chosen.copy()}
        return self._env.reset(seed=self._seeds_argument(chosen, seeds), options=options)

    def _write_reset(self, chosen: Array, result: Any, out: BatchOutMinimalBuffers) -> None:
        observations, info = result[0], self._as_dict(result[1])
        self._has_masks = self._has_masks or (self.spec.mask_size > 0 and MASK_KEY in info)
        if self._warnings is None and self.spec.mask_size:
            keys = [key for key in info if not str(key).startswith("_")]
            self._warnings = mask_warnings(self._mask_source(), self._first_row(), observations, dict.fromkeys(keys))
        self._write_observations(observations, out.obs, chosen)
        out.masks[chosen] = self._masks(observations, info)[chosen] if self._has_masks else 1
        out.decision_id[chosen] = out.engine_status[chosen] = self._ended[chosen] = 0
        out.spec_hash[:] = self.spec.hash

    def _write_step(self, result: Any, out: BatchOutMinimalBuffers) -> None:
        observations, rewards, terminated, truncated, info = result
        info = self._as_dict(info)
        if np.shape(rewards) != out.rewards.shape:
            raise BadOutputError(f"its rewards have shape {np.shape(rewards)}, not {out.rewards.shape}.")
        out.rewards[:], out.terminated[:], out.truncated[:] = rewards, terminated, truncated
        self._write_observations(observations, out.obs, slice(None))
        if self._has_masks:
            out.masks[:] = self._masks(observations, info)
        elif self.spec.mask_size > 0 and MASK_KEY in info:
            raise BadOutputError(LATE_MASK)
        out.decision_id[:] = np.where(self._ended, 0, out.decision_id + 1)
        out.engine_status[:] = np.where(self._ended, EngineStatus.STARTED, EngineStatus.OK)
        self._autoreset.check_reset_step(self._ended, out)
        self._ended = out.terminated | out.truncated
        for row in np.flatnonzero(self._ended).tolist():
            if (final := self._autoreset.final_observation(row, info, out)) is not None:
                self._show_final(row, final, info, out)
        if info:
            self._add_info(info, out)

    def _add_info(self, info: dict[str, Any], out: BatchOutMinimalBuffers) -> None:
        for row in np.flatnonzero(out.engine_status == EngineStatus.OK).tolist():
            is_final = bool(self._ended[row])
            # After a same-step autoreset, the rest of `info` is the new episode's.
            shown = info.get("final_info", {}) if is_final and self._mode is AutoresetMode.SAME_STEP else info
            self._info[row].add_step(_info_of(shown, row), is_final)

    def _show_final(self, row: int, final: Tree, info: dict[str, Any], out: BatchOutMinimalBuffers) -> None:
        for path, shown in walk(out.obs):
            descend(self._first_obs, path)[row] = shown[row]
            shown[row] = descend(final, path)
        if self._has_masks:
            self._first_masks[row] = out.masks[row]
            mask = final[MASK_KEY] if self._mask_in_observation else _row_of(info["final_info"][MASK_KEY], row)
            out.masks[row] = checked_mask(self.spec, mask)

    def _write_observations(self, observations: Tree, targets: Tree, rows: Any) -> None:
        self._observations.write(observations, targets, rows)

    def _masks(self, observations: Tree, info: dict[str, Any]) -> Array:
        if self._mask_method:
            masks = self._mask_method(self._env.unwrapped)
            if not isinstance(masks, np.ndarray | dict):
                return np.array([checked_mask(self.spec, mask) for mask in masks])
        else:
            masks = (observations if self._mask_in_observation else info)[MASK_KEY]
        if isinstance(masks, np.ndarray) and masks.shape == self._first_masks.shape:
            # The check of each row, below, says what is wrong.
            with contextlib.suppress(ValueError):
                return boolean_mask(masks)
        return np.array([checked_mask(self.spec, _row_of(masks, row)) for row in range(self.num_envs)])


def _info_of(info: dict[str, Any], row: int) -> dict[str, Any]:
    """Under `_key`, a vector env says which rows have `key`."""
    own = {}
    for key, values in info.items():
        if not str(key).startswith("_") and (f"_{key}" not in info or info[f"_{key}"][row]):
            if isinstance(values, dict):
                own[key] = _info_of(values, row)
            elif isinstance(values, np.ndarray) and values.ndim and len(values) > row:
                own[key] = values[row]
    return own


def _is_made_of_envs(env: VectorEnv) -> bool:
    return isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)


def _is_gymnasiums_own(env: AsyncVectorEnv) -> bool:
    """Whether its envs are Gymnasium's, under wrappers of Gymnasium's that keep no statistics and call no user's code."""
    # A spec holds its wrappers' arguments, and a worker that cannot pickle one dies. So the wrappers are told by name.
    for text in env.call("__str__"):
        for name in re.findall(r"<(\w+)(?=<\w+[< ])", text):
            if name not in gym.wrappers.__all__ or name.startswith(("Transform", "Normalize", "RecordVideo")):
                return False
    return all(str(getattr(spec, "entry_point", "")).startswith("gymnasium.") for spec in env.get_attr("spec"))


def _row_of(batch: Tree, row: int) -> Tree:
    return tree_map(operator.itemgetter(row), batch)


def _mask_method(env: VectorEnv) -> Callable[[VectorEnv], Any] | None:
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv) and all(env.call("has_wrapper_attr", "action_masks")):
        return operator.methodcaller("call", "action_masks")
    return operator.methodcaller("action_masks") if hasattr(env, "action_masks") else None
