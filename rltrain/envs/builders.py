"""The `env` config group: builds engines from a Gymnasium id, a class or a factory."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import gymnasium as gym
import numpy as np

from rltrain.base.errors import RltrainError, SettingError, describe, suggest
from rltrain.base.imports import import_module, locate, require_extra
from rltrain.base.settings import Count, checked
from rltrain.base.trees import tree_map
from rltrain.data.spaces import EnvSpec, space_tree, tree_space
from rltrain.envs.batched import BatchAdapter, BatchEngine
from rltrain.envs.engine import Engine, EngineBuilder
from rltrain.envs.gym_engine import Env, GymEngine, ScoreKeeper
from rltrain.envs.stacking import StackedEngine
from rltrain.envs.vector_engine import VectorEngine, VectorEnv


class GymEnvs(EngineBuilder):
    """`id` is a Gymnasium id, `module:Id-v0`, or `module:ClassOrFactory`, which may be a `BatchEngine`."""

    @checked
    def __init__(
        self,
        id: str,
        kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] = (),
        max_episode_steps: Count | None = None,
        frame_stack: Count = 1,
        vectorized: bool = False,
        action_bounds: Sequence[float] | None = None,
    ) -> None:
        if action_bounds is not None and not (len(action_bounds) == 2 and action_bounds[0] < action_bounds[1]):
            raise SettingError("action_bounds", f"must be [low,high] with low below high, not {action_bounds}.")
        self.action_bounds = action_bounds
        self.id = id
        self.kwargs = dict(kwargs or {})
        self.wrappers: Sequence[Callable[[Any], Any]] = wrappers
        self.max_episode_steps = max_episode_steps
        self.frame_stack = frame_stack
        self.vectorized = vectorized

    def build_engine(self, rows: range, timeout_seconds: float | None) -> Engine:
        try:
            engine = self._build_unstacked(len(rows), timeout_seconds)
        except RltrainError:
            raise
        except (Exception, SystemExit) as error:
            suspects = "env.kwargs and env.wrappers"
            if self.vectorized:
                suspects = f"env.vectorized, which passes num_envs, {suspects}"
            hint = f" Check {suspects}." if isinstance(error, TypeError) else ""
            raise SettingError("env.id", f"building {self.id} failed with {describe(error)}.{hint}") from error
        if self.frame_stack > 1 and engine.spec.is_game:
            raise SettingError("env.frame_stack", "would show a player what the other one saw. Leave it at 1.")
        if self.action_bounds:
            engine.spec = _bounded(engine.spec, *self.action_bounds)
        return StackedEngine(engine, self.frame_stack) if self.frame_stack > 1 else engine

    def for_video(self) -> Self:
        """Asks its envs for pictures."""
        source = self._find()
        if not (isinstance(source, type) and issubclass(source, BatchEngine)):
            self.kwargs["render_mode"] = "rgb_array"
        # pygame would look for a screen and a sound card, and complain.
        for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
            os.environ.setdefault(driver, "dummy")
        return self

    def _build_unstacked(self, count: int, timeout_seconds: float | None) -> Engine:
        source = self._find()
        if isinstance(source, type) and issubclass(source, BatchEngine):
            if self.wrappers or self.vectorized:
                raise SettingError("env.wrappers" if self.wrappers else "env.vectorized", f"is unused by {self.id}.")
            engine_class: Callable[..., BatchEngine] = source
            build = functools.partial(engine_class, num_envs=count, **self.kwargs)
            return BatchAdapter(build, count, self.max_episode_steps, timeout_seconds)
        if self.vectorized:
            return VectorEngine(functools.partial(self._make_vector, count), timeout_seconds)
        return GymEngine([self._make] * count, timeout_seconds)

    def _make(self) -> Env:
        source = self._find()
        if isinstance(source, str):
            # The engine checks what matters on every step, and names the env and the step.
            env = gym.make(source, self.max_episode_steps, disable_env_checker=True, **self.kwargs)
        else:
            env = source(**self.kwargs)
            if not isinstance(env, gym.Env):
                hint = " Set env.vectorized=true." if isinstance(env, gym.vector.VectorEnv) else ""
                hint += " Add env=pettingzoo." if hasattr(env, "possible_agents") else ""
                raise SettingError("env.id", f"{self.id} gave a {type(env).__name__}, not a gymnasium.Env.{hint}")
            if self.max_episode_steps:
                env = gym.wrappers.TimeLimit(env, self.max_episode_steps)
        wrapped: Env = self._wrap(ScoreKeeper(env) if self.wrappers else env)
        return wrapped

    def _make_vector(self, count: int) -> VectorEnv:
        source = self._find()
        kwargs = self.kwargs | ({"max_episode_steps": self.max_episode_steps} if self.max_episode_steps else {})
        make: Callable[..., Any] = functools.partial(gym.make_vec, source) if isinstance(source, str) else source
        env = make(num_envs=count, **kwargs)
        if getattr(env, "num_envs", None) != count:
            raise SettingError("env.vectorized", f"{self.id}(num_envs={count}) must give a vector env of that size.")
        return self._wrap(env)

    def _wrap(self, env: Any) -> Any:
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env

    def _find(self) -> str | Callable[..., Any]:
        """A registered id, or the user's class or factory."""
        module_name, _, name = self.id.rpartition(":")
        module = import_module("env.id", module_name) if module_name else None
        if module and name not in gym.registry and name.replace(".", "_").isidentifier():
            factory: Callable[..., Any] = locate("env.id", self.id)
            return factory
        self._register(name)
        if name not in gym.registry:
            hint = suggest(name, gym.registry) or " For your own env, write module:ClassName."
            raise SettingError("env.id", f"no env is registered as {name}.{hint}")
        for extra in ("box2d", "mujoco"):
            if str(gym.registry[name].entry_point).startswith(f"gymnasium.envs.{extra}"):
                require_extra(extra, "env.id", name)
        return name

    def _register(self, name: str) -> None:
        for namespace, family in (("ALE/", "env=atari"), ("MinAtar/", "env=minatar")):
            if name.startswith(namespace) and name not in gym.registry:
                raise SettingError("env.id", f"{name} belongs to a family with settings of its own. Add {family}.")


def _bounded(spec: EnvSpec, low: float, high: float) -> EnvSpec:
    def narrowed(space: Any) -> Any:
        if not isinstance(space, gym.spaces.Box):
            return space
        if (space.low >= high).any() or (space.high <= low).any():
            raise SettingError("env.action_bounds", f"does not fit the actions {space}.")
        bounds = [np.clip(bound, low, high).astype(space.dtype) for bound in (space.low, space.high)]
        return gym.spaces.Box(bounds[0], bounds[1], dtype=space.dtype)

    if not spec.actions.layout.amounts:
        raise SettingError("env.action_bounds", f"does not fit the actions {spec.action_space}.")
    return replace(spec, action_space=tree_space(tree_map(narrowed, space_tree(spec.action_space))))
