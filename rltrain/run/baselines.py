"""What a policy is compared with: random play, a user's function or class, or another run's policy."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np

from rltrain.config.components import Component
from rltrain.config.schema import Config, EnvConfig
from rltrain.envs.data_spaces import AsInData
from rltrain.envs.gym_engine import ScoreKeeper
from rltrain.envs.team import TeamEnv
from rltrain.policy.loading import Policy, read_policy
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.random_play import random_actions, random_draws
from rltrain.specs.action_limit import ActionLimit
from rltrain.specs.actions import ActionMap, ActionPart
from rltrain.specs.spaces import MASK_KEY, EnvSpec, space_tree
from rltrain.storage.folder import RunFolder
from rltrain.utils.errors import CheckpointError, SettingError, describe
from rltrain.utils.imports import locate, signature
from rltrain.utils.seeding import derive_seed
from rltrain.utils.trees import Array, Tree, leaves, tree_map, walk

log = logging.getLogger(__name__)

Rule: TypeAlias = Callable[[Tree, Array | None], Any]
"""Takes one observation and its mask, and returns the env's own action."""

_KEY = "--baseline"
_TRANSPARENT_WRAPPERS = (
    ScoreKeeper,
    TeamEnv,
    AsInData,
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
)


def build_baseline(name: str, config: Config, seed: int) -> Callable[[DirectSamplerCore], Tree]:
    """The result takes one step in a core of one inline env, and returns the batch of one action that the env got."""
    if is_random(name):
        random = np.random.default_rng(derive_seed(seed, "baseline"))
        return functools.partial(_step_at_random, random, _Stepper(name, config.env))
    is_run = Path(name).expanduser().exists()
    return _Baseline(name, _saved_policy(name, config) if is_run else _users_rule(name), config.env)


def is_random(name: str) -> bool:
    return name.lower() == "random"


def _step_at_random(random: np.random.Generator, step: "_Stepper", core: DirectSamplerCore) -> Tree:
    layout, masks = core.spec.actions.layout, core.out.masks if core.has_masks else None
    actions = random_actions(layout, random_draws(layout, 1, core.has_masks, random), masks)
    return step(core, actions, core.spec.actions.to_env(actions))


def _users_rule(name: str) -> Callable[[DirectSamplerCore], Rule]:
    if "/" in name or not (":" in name or "." in name):
        raise SettingError(
            _KEY, f"must be random, module:function, module:Class or a run's folder, and there is no {name}."
        )
    found = locate(_KEY, name)
    if not callable(found):
        raise SettingError(_KEY, f"{name} is neither a function nor a class.")

    def start(core: DirectSamplerCore) -> Rule:
        rule = found
        if isinstance(found, type):
            rule = found(env=_users_env(core)) if _takes(found, "env") else found()
            if not callable(rule):
                raise SettingError(_KEY, f"{name} needs a method __call__(self, observation).")
        if _takes(rule, "mask"):
            return lambda observation, mask: rule(observation, mask=mask)
        return lambda observation, _: rule(observation)

    return start


def _takes(function: Callable[..., Any], argument: str) -> bool:
    try:
        return argument in signature(function).parameters
    except ValueError:  # Compiled code may have no signature.
        return False


def _users_env(core: DirectSamplerCore) -> Any:
    """The env without its outermost bookkeeping wrappers, which would only hide its attributes."""
    return next(layer for layer in core.engine.ask(0, "layers") if not isinstance(layer, _TRANSPARENT_WRAPPERS))


def _saved_policy(name: str, config: Config) -> Callable[[DirectSamplerCore], Rule]:
    path = Path(name).expanduser()
    folder = RunFolder.of_run(path.absolute().parents[1] if path.is_file() else path)
    try:
        saved = read_policy(path, best=False)
        policy, own_config = Policy(saved), Config.from_dict(folder.config())
    except CheckpointError as error:
        raise SettingError(_KEY, str(error)) from None
    theirs, ours = _interface_wrappers(own_config.env), _interface_wrappers(config.env)
    if own_config.has_env and theirs != ours:
        differing = next((node for node in theirs + ours if (node in theirs) != (node in ours)), None) or ours[0]
        raise SettingError(
            _KEY,
            f"{name} was trained with other env.wrappers ({differing.target}), which may change what its "
            "observations and actions mean. Score each run with its own rltrain eval.",
        )
    spec = EnvSpec.from_json(saved["spec"]).unstacked(saved["env"]["frame_stack"])

    def start(core: DirectSamplerCore) -> Rule:
        shown = core.spec.unstacked(config.env.frame_stack)
        if not _fits(spec, shown, own_config.has_env):
            raise SettingError(_KEY, f"{name} {spec}, but this env {shown}.")
        actor, spaces = policy.start(), space_tree(spec.observation_space)
        if spec.is_team:
            return actor
        return lambda frame, mask: actor(tree_map(lambda leaf, part: np.reshape(part, leaf.shape), spaces, frame), mask)

    return start


def _interface_wrappers(env: EnvConfig) -> list[Component]:
    """The wrappers that may change observations or actions."""
    harmless = (
        gym.RewardWrapper,
        gym.wrappers.NormalizeReward,
        gym.wrappers.RecordEpisodeStatistics,
        *_TRANSPARENT_WRAPPERS,
    )
    found = ((replace(wrapper, key="env.wrappers"), wrapper.cls) for wrapper in env.wrappers)
    return [node for node, kind in found if not (isinstance(kind, type) and issubclass(kind, harmless))]


def _fits(policy: EnvSpec, env: EnvSpec, had_env: bool) -> bool:
    """A policy may have left out some of the observation's keys, and may have other action bounds.

    One that had no env knows only the discrete actions that its data held.
    """

    def sizes(tree: Tree) -> set[tuple[Any, int]]:
        return {(path, int(np.prod(space.shape))) for path, space in walk(tree)}

    sees_enough = sizes(space_tree(policy.observation_space)) <= sizes(space_tree(env.observation_space))
    same_actions = sizes(space_tree(policy.action_space)) == sizes(space_tree(env.action_space))
    theirs, ours = policy.actions.layout, env.actions.layout
    same_kind = (
        (theirs, policy.layout) == (ours, env.layout) if had_env else theirs.continuous_dims <= ours.continuous_dims
    )
    return sees_enough and same_actions and same_kind and policy.seats == env.seats


class _Stepper:
    """Holds a baseline to `env.max_action_change`, so that it meets the same plant as the policy."""

    def __init__(self, name: str, env: EnvConfig) -> None:
        self._name, self._most, self._has_said = name, env.max_action_change, is_random(name)
        self._previous: Tree = None

    def __call__(self, core: DirectSamplerCore, rows: Array, batch: Tree) -> Tree:
        """Takes one action, in the agent's form and in the env's. Returns what the env got."""
        if self._most and core.episodes.unbegun():
            self._limit = ActionLimit(core.spec.actions, self._most)
        elif self._most:
            wanted, batch = batch, self._limit.nearest(batch, self._previous)
            rows = core.spec.actions.from_env(tree_map(itemgetter(0), batch))[None]
            if not (self._has_said or all(map(np.allclose, leaves(wanted), leaves(batch)))):
                self._has_said = True
                log.warning("%s moves faster than env.max_action_change, so its actions are clipped.", self._name)
        self._previous = tree_map(np.copy, batch)
        core.step(rows, tree_map(np.copy, batch))
        return batch


class _Baseline:
    def __init__(self, name: str, start: Callable[[DirectSamplerCore], Rule], env: EnvConfig) -> None:
        """`start` gives the rule for the episode that an env has just been reset to."""
        self._name, self._start, self._is_stacked = name, start, env.frame_stack > 1
        # These narrow the policy's actions, and not the env's, which a baseline is free to use.
        self._is_narrowed = bool(env.action_bounds) or any(wrapper.name == "AsInData" for wrapper in env.wrappers)
        self._saturates, self._has_warned, self._step = bool(env.max_action_change), False, _Stepper(name, env)

    def __call__(self, core: DirectSamplerCore) -> Tree:
        if core.episodes.unbegun():
            self._rule = self._explaining(self._start, core)
            self._own_parts = _parts_of_users_env(core) if self._is_narrowed else core.spec.actions.parts
            if team := TeamEnv.among(core.engine.ask(0, "layers")):
                self._rule = team.joint_rule(self._rule)
        out, actions = core.out, core.spec.actions
        if core.match and out.actor[0] != core.match.own_seats(core.episodes)[0]:
            # The opponent's move takes the place of this one.
            core.step(np.zeros(1, np.int64))
            return None
        mask = out.masks[0].astype(bool) if core.has_masks else None
        # A rule is written for the env, which shows one frame at a time.
        frame = tree_map(lambda part: part.copy(), tree_map(itemgetter((0, -1) if self._is_stacked else 0), out.obs))
        if mask is not None and isinstance(frame, dict):
            frame[MASK_KEY] = mask
        action = self._explaining(self._rule, frame, mask)
        try:
            rows = actions.from_env(action)[None]
        except ValueError as error:
            raise SettingError(_KEY, f"{self._name} gave {action!r}, but {error}.") from None
        if mask is not None and not actions.layout.are_legal(rows, out.masks).all():
            raise SettingError(_KEY, f"{self._name} chose an action that the mask forbids. Give it an argument `mask`.")
        if not actions.layout.continuous_dims:
            core.step(discrete := (rows[:, 0] if actions.layout.is_discrete else rows).astype(np.int64))
            return actions.to_env(discrete)
        # A batched engine may hand its actions to native code, which would misread another dtype.
        keeps_dtype = core.spec.is_team or isinstance(core.engine.ask(0, "layers")[-1], gym.Env)
        batch = tree_map(lambda part, value: _as_given(part, value, keeps_dtype), actions.parts, action)
        if self._own_parts is not None:
            batch = tree_map(self._checked, self._own_parts, batch)
        return self._step(core, rows, batch)

    def _explaining(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except SettingError:
            raise
        except Exception as error:
            raise SettingError(_KEY, f"{self._name} failed with {describe(error)}") from error

    def _checked(self, part: ActionPart, values: Array) -> Array:
        """Under `env.max_action_change`, a command beyond the actuator's range is clipped to it.

        Otherwise the command would have to ramp back from out there, while the actuator stayed at its stop.
        """
        low, high, typed = (
            part.low.reshape(values.shape),
            part.high.reshape(values.shape),
            values.astype(part.low.dtype),
        )
        if not self._has_warned and ((typed < low) | (typed > high)).any():
            self._has_warned = True
            outcome = (
                "It is clipped." if self._saturates else "The env gets it as it is, though the policy cannot act so."
            )
            log.warning(
                "%s gave %s, which is outside the action space %s. %s", self._name, typed[0], part.space, outcome
            )
        return values.clip(low, high).astype(values.dtype) if self._saturates else values


def _parts_of_users_env(core: DirectSamplerCore) -> Tree:
    """Those of its own action space, or `None` for a batched env."""
    return ActionMap(env.action_space).parts if isinstance(env := _users_env(core), gym.Env) else None


def _as_given(part: ActionPart, value: Any, keeps_dtype: bool) -> Array:
    """The rule's action as a batch of one, not clipped."""
    values = np.asarray(value).reshape(1, *part.space.shape)
    if part.is_whole:
        return np.asarray(values.astype(np.float64).round() if values.dtype.kind == "f" else values, part.space.dtype)
    return values if keeps_dtype and values.dtype.kind == "f" else values.astype(part.space.dtype)
