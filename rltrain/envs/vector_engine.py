"""Runs a Gymnasium vector env, and hides its autoreset."""

import contextlib
import operator
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorRewardWrapper

from rltrain.envs.engine import BadOutputError, EngineStatus, Fault, Traits
from rltrain.envs.hosted import UNSAVED_OBSERVATIONS, HostedEnv, layers_of
from rltrain.envs.local import LocalEngine
from rltrain.envs.outputs import BY_METHOD, IN_INFO, ObservationWriter, checked_mask
from rltrain.specs.actions import boolean_mask
from rltrain.specs.info import info_of_row
from rltrain.specs.spaces import MASK_KEY, EnvSpec, has_mask_key
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array, Tree, descend, tree_map, walk
from rltrain.utils.users_code import is_library_code

# Gymnasium's key, its key before 1.0, and Stable-Baselines3's.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_SAME_STEP_HINT = (
    "If it resets an env in the step that ends its episode, set metadata['autoreset_mode'] to "
    "gymnasium.vector.AutoresetMode.SAME_STEP, and give the episode's last observation in info['final_obs']."
)


class VectorEngine(LocalEngine):
    def step(self, actions: Tree) -> Sequence[Fault]:
        return self._guard(0, self._write_step, self._envs[0].step, actions)

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> Sequence[Fault]:
        self._resetting = chosen = np.isin(np.arange(self.num_envs), rows)
        if self._broken or self._is_replayable() or not self._ended[chosen].all():
            return self._guard(0, self._write_reset, self._reset_env, dict(zip(rows, seeds, strict=True)))
        if self._mode is AutoresetMode.SAME_STEP:
            # The env has reset these rows already, and the last step's result holds their first observations.
            return self._guard(0, self._write_reset, lambda: self._last_result)
        # The next step brings the first observation. Until then the policy needs some legal action.
        self.out.masks[chosen] = 1
        self.out.decision_id[chosen] = self.out.engine_status[chosen] = 0
        return ()

    def layers(self, row: int) -> list[Any]:
        return [layer for layer in super().layers(row) if not isinstance(layer, SyncVectorEnv)]

    def render(self, row: int) -> Any:
        return self._envs[0].render()[row]

    def goal_outcomes(self, row: int, *arguments: Any) -> Any:
        if isinstance(self._core, AsyncVectorEnv):
            raise SettingError("buffer.hindsight", "it cannot reach into an AsyncVectorEnv. Use sampler=processes.")
        return super().goal_outcomes(row, *arguments)

    def traits(self) -> dict[int, Traits]:
        traits = replace(super().traits()[0], is_replayable=self._is_replayable())
        if isinstance(self._core, AsyncVectorEnv) and any(self._core.call("has_wrapper_attr", "obs_rms")):
            traits = replace(traits, unsaved_normalizer=UNSAVED_OBSERVATIONS)
        return {0: traits}

    def reachable_states(self) -> dict[int, dict[str, str]]:
        digests = super().reachable_states()
        if isinstance(self._core, AsyncVectorEnv) and not _is_gymnasiums_own(self._core):
            # A user's code runs in processes that cannot be inspected, so this digest never matches.
            digests[0]["the envs in AsyncVectorEnv's processes"] = secrets.token_hex()
        return digests

    @property
    def _core(self) -> Any:
        return self._envs[0].unwrapped

    def _inspect_envs(self) -> EnvSpec:
        env = self._envs[0]
        spec = EnvSpec.without_mask(self._observation_space(), env.single_action_space)
        # The attribute comes first because `metadata` is shared by every instance of a class.
        declared = getattr(env, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(declared or AutoresetMode.NEXT_STEP)
        self._stated = f"its autoreset_mode is {self._mode.name}" + ("" if declared else " (since it declares none)")
        # A wrapper that shifts rewards shifts a reset step's 0 too.
        self._reset_may_pay = bool(declared) and any(
            isinstance(layer, VectorRewardWrapper) or not is_library_code(type(layer)) for layer in layers_of(env)[:-1]
        )
        self._mask_method = _mask_method(self._core) if spec.mask_size else None
        if self._mask_method and self._mode is AutoresetMode.SAME_STEP:
            raise SettingError(
                "env.vectorized", "same-step autoreset hides action_masks() of a final state. Use next-step."
            )
        self._observations = ObservationWriter(spec.observation_space, self.num_envs)
        self._ended = np.zeros(self.num_envs, np.bool_)
        return spec

    def _host(self, row: int, env: Any) -> dict[int, HostedEnv]:
        """A `SyncVectorEnv`'s envs are treated as single envs are. The vector wrappers are saved with the first."""
        if not isinstance(env.unwrapped, SyncVectorEnv):
            return super()._host(row, env)
        return {row: HostedEnv(own, () if row else layers_of(env)) for row, own in enumerate(env.unwrapped.envs)}

    def _is_replayable(self) -> bool:
        # Other vector envs may ignore `reset_mask` and restart every row.
        return isinstance(self._core, SyncVectorEnv | AsyncVectorEnv) or self._mode is AutoresetMode.DISABLED

    def _observation_space(self) -> Any:
        return self._envs[0].single_observation_space

    def _seed_argument(self, seeds: dict[int, int]) -> Any:
        if isinstance(self._core, SyncVectorEnv | AsyncVectorEnv):
            return [seeds.get(row) for row in range(self.num_envs)]
        return next(iter(seeds.values()))

    def _reset_env(self, seeds: dict[int, int]) -> Any:
        self._rebuild_if_broken(0)
        for row, hosted in self._hosted.items():
            if row in seeds or not isinstance(self._core, SyncVectorEnv):
                hosted.begin_episode(seeds.get(row, 0))
        if not (self._resetting.all() or self._is_replayable()):
            raise BadOutputError("this vector env cannot restart one row in the middle of an episode.")
        options = None if self._resetting.all() else {"reset_mask": self._resetting.copy()}
        return self._envs[0].reset(seed=self._seed_argument(seeds), options=options)

    def _write_reset(self, _: int, result: Any) -> None:
        observations, info, chosen, out = result[0], self._as_dict(result[1]), self._resetting, self.out
        if self.spec.mask_size and not self._masks.source:
            has_key = has_mask_key(self._observation_space(), self.spec.action_space)
            keys = [] if self._mask_method else [key for key in info if not str(key).startswith("_")]
            self._masks.search(self.layers(0), observations, keys, has_key, self._mask_method is not None)
        self._write_observations(observations, chosen)
        out.masks[chosen] = self._read_masks(observations, info)[chosen] if self._masks.source else 1
        out.decision_id[chosen] = out.engine_status[chosen] = self._ended[chosen] = 0

    def _write_step(self, _: int, result: Any) -> None:
        (observations, rewards, terminated, truncated, info), out = result, self.out
        self._last_result = observations, (info := self._as_dict(info))
        if np.shape(rewards) != out.rewards.shape:
            raise BadOutputError(f"its rewards have shape {np.shape(rewards)}, not {out.rewards.shape}.")
        out.rewards[:], out.terminated[:], out.truncated[:] = rewards, terminated, truncated
        self._write_observations(observations, slice(None))
        self._masks.refuse_late_mask(info)
        if self._masks.source:
            out.masks[:] = self._read_masks(observations, info)
        out.decision_id[:] = np.where(self._ended, 0, out.decision_id + 1)
        out.engine_status[:] = np.where(self._ended, EngineStatus.STARTED, EngineStatus.OK)
        if self._ended.any():
            self._check_reset_step()
        self._ended = out.terminated | out.truncated
        for row in np.flatnonzero(self._ended).tolist():
            self._write_final(row, info)
        self._infos = [{}] * self.num_envs
        for row in np.flatnonzero(out.engine_status == EngineStatus.OK).tolist() if info else ():
            # After a same-step autoreset, the rest of `info` belongs to the new episode.
            was_reset = self._ended[row] and self._mode is AutoresetMode.SAME_STEP
            self._take_info(row, info_of_row(info.get("final_info", {}) if was_reset else info, row), self._ended[row])

    def _check_reset_step(self) -> None:
        """The step that next-step autoreset spends on a reset is not stored, so it must be no transition."""
        paid = self.out.rewards[self._ended & (self.out.rewards != 0) & (not self._reset_may_pay)]
        if paid.size or (self.out.terminated | self.out.truncated)[self._ended].any():
            sign = f"paid {paid[0]:g}" if paid.size else "ended an episode too"
            raise BadOutputError(
                f"{self._stated}, but the step after an episode's end {sign}, and so was no reset. {_SAME_STEP_HINT} "
                "If it waits to be reset, set AutoresetMode.DISABLED."
            )

    def _write_final(self, row: int, info: dict[str, Any]) -> None:
        """Under same-step autoreset, the last observation of the episode that `row` has ended is in `info`."""
        key = next((key for key in _FINAL_KEYS if key in info and info.get(f"_{key}", {row: True})[row]), None)
        # `finals` is one batched observation, or holds an observation for each env.
        finals: Any = info[key] if key else [None] * self.num_envs
        final = _row_of(finals, row) if isinstance(finals, dict) else finals[row]
        if self._mode is not AutoresetMode.SAME_STEP:
            for path, leaf in walk(None if final is None else self.out.obs):
                if not np.array_equal(np.asarray(descend(final, path), leaf.dtype), leaf[row]):
                    problem = f"an episode ended with an info[{key!r}] that is not the step's observation"
                    raise BadOutputError(f"{self._stated}, but {problem}. {_SAME_STEP_HINT}")
            return
        if final is None:
            raise BadOutputError(
                f"{self._stated}, but an episode ended with no info['final_obs']. Give the episode's last "
                "observation there. If it resets an env only in the following step, set AutoresetMode.NEXT_STEP."
            )
        for path, target in walk(self.out.obs):
            target[row] = descend(final, path)
        if source := self._masks.source:
            mask = _row_of(info["final_info"][MASK_KEY], row) if source == IN_INFO else final[MASK_KEY]
            self.out.masks[row] = checked_mask(self.spec, mask)

    def _write_observations(self, observations: Tree, rows: Any) -> None:
        self._observations.write(observations, self.out.obs, rows)

    def _read_masks(self, observations: Tree, info: dict[str, Any]) -> Array:
        if self._mask_method and self._masks.source == BY_METHOD:
            masks = self._mask_method(self._core)
            if not isinstance(masks, np.ndarray | dict):
                return np.array([checked_mask(self.spec, mask) for mask in masks])
        else:
            masks = (info if self._masks.source == IN_INFO else observations)[MASK_KEY]
        if isinstance(masks, np.ndarray) and masks.shape == self.out.masks.shape:
            # If this fails, the check of each row below says what is wrong.
            with contextlib.suppress(ValueError):
                return boolean_mask(masks)
        return np.array([checked_mask(self.spec, _row_of(masks, row)) for row in range(self.num_envs)])

    def _as_dict(self, info: Any) -> dict[str, Any]:
        """Undoes Gymnasium's `DictInfoToList`."""
        if isinstance(info, dict):
            return info
        merged: dict[str, Any] = {}
        for row, own in enumerate(info):
            merged = self._core._add_info(merged, own, row)
        return merged


def _is_gymnasiums_own(env: AsyncVectorEnv) -> bool:
    """Whether its envs are Gymnasium's, under wrappers of Gymnasium's that keep no statistics and call no user's code."""
    # A spec holds its wrappers' arguments, and a worker that cannot pickle one dies. So wrappers are recognised by name.
    for text in env.call("__str__"):
        for name in re.findall(r"<(\w+)(?=<\w+[< ])", text):
            if name not in gym.wrappers.__all__ or name.startswith(("Transform", "Normalize", "RecordVideo")):
                return False
    return all(str(getattr(spec, "entry_point", "")).startswith("gymnasium.") for spec in env.get_attr("spec"))


def _row_of(batch: Tree, row: int) -> Tree:
    return tree_map(operator.itemgetter(row), batch)


def _mask_method(env: Any) -> Callable[[Any], Any] | None:
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv) and all(env.call("has_wrapper_attr", "action_masks")):
        return operator.methodcaller("call", "action_masks")
    return operator.methodcaller("action_masks") if hasattr(env, "action_masks") else None
