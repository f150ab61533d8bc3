"""The `env` config group: builds engines from a Gymnasium id, a class or a factory."""

import contextlib
import copy
import os
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Annotated, Any, Literal, Self

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding

from rltrain.envs.batched import BatchAdapter, BatchEngine
from rltrain.envs.compat import apply_wrapper
from rltrain.envs.engine import ONE_INSTANCE, Engine, EngineBuilder
from rltrain.envs.gym_engine import GymEngine, ScoreKeeper
from rltrain.envs.stacking import StackedEngine
from rltrain.envs.team import TeamEnv, is_parallel_env
from rltrain.envs.vector_engine import VectorEngine
from rltrain.utils.errors import RltrainError, SettingError, describe, suggest
from rltrain.utils.imports import LIVE_PREFIX, bare_argv, import_module, locate, require_extra
from rltrain.utils.seeding import derive_seed
from rltrain.utils.settings import Count, Range, checked
from rltrain.utils.trees import merged

_NOT_FOR_TEAMS = ("wrappers", "drop_keys")
_construction_seeds: ContextVar[np.random.Generator | None] = ContextVar("construction_seeds", default=None)
_gymnasiums_np_random = seeding.np_random


class GymEnvs(EngineBuilder):
    """`id` is a Gymnasium id, `module:Id-v0`, or `module:ClassOrFactory`, which may be a `BatchEngine`."""

    @checked
    def __init__(
        self,
        id: str,
        kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] = (),
        max_episode_steps: Count | None = None,
        frame_stack: Annotated[int, Range(1, 1024)] = 1,
        vectorized: bool = False,
        action_bounds: Sequence[float] | None = None,
        eval_kwargs: Mapping[str, Any] | None = None,
        index_kwarg: str | None = None,
        drop_keys: Sequence[str] = (),
        score: Literal["inner", "outer"] = "inner",
    ) -> None:
        if action_bounds is not None and not (len(action_bounds) == 2 and action_bounds[0] < action_bounds[1]):
            raise SettingError("action_bounds", f"must be [low,high] with low below high, not {action_bounds}.")
        self.id, self.kwargs, self.eval_kwargs = id, dict(kwargs or {}), dict(eval_kwargs or {})
        self.wrappers, self.drop_keys, self.action_bounds = wrappers, drop_keys, action_bounds
        self.max_episode_steps, self.frame_stack, self.score = max_episode_steps, frame_stack, score
        self.vectorized, self.index_kwarg = vectorized, index_kwarg
        self._first_index, self._seed, self._is_evaluation = 0, 0, False
        # A worker process could not import such a class, so it is found here and pickled with this builder.
        self._live: Callable[..., Any] | None = (
            locate("env.id", id) if id.startswith((f"{LIVE_PREFIX}:", "__main__:")) else None
        )

    def place(self, first_index: int, seed: int, is_evaluation: bool) -> None:
        self._first_index, self._seed, self._is_evaluation = first_index, seed, is_evaluation

    def build_engine(self, rows: range, timeout_seconds: float | None) -> Engine:
        with self._building(rows.start):
            engine = self._build_unstacked(rows, timeout_seconds)
        if self.frame_stack > 1 and engine.spec.is_game:
            raise SettingError("env.frame_stack", "would show a player what the other one saw. Leave it at 1.")
        if self.action_bounds:
            engine.spec = engine.spec.bounded(*self.action_bounds)
        return StackedEngine(engine, self.frame_stack) if self.frame_stack > 1 else engine

    def for_video(self) -> Self:
        """Makes its envs render RGB frames."""
        if not _is_batch_engine(self._find()):
            self.kwargs["render_mode"] = "rgb_array"
        # pygame would look for a screen and a sound card, and complain.
        for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
            os.environ.setdefault(driver, "dummy")
        return self

    @contextlib.contextmanager
    def _building(self, row: int) -> Iterator[dict[str, Any]]:
        """Yields an env's kwargs, and turns a failure to build it into a `SettingError`."""
        index = self._first_index + row
        kwargs = merged(self.kwargs, self.eval_kwargs) if self._is_evaluation else self.kwargs
        # The replacement stays in place, since other threads may be building too. Elsewhere it changes nothing.
        seeding.np_random = _seeded_np_random
        token = _construction_seeds.set(np.random.default_rng(derive_seed(self._seed, "construction", index)))
        try:
            with bare_argv():
                yield kwargs | ({self.index_kwarg: index} if self.index_kwarg else {})
        except RltrainError:
            raise
        except (Exception, SystemExit) as error:
            which = f"evaluation env {row}" if self._is_evaluation else f"env {row}"
            problem = f"building {self.id} as {which} failed with {describe(error)}.{self._hint(error, index)}"
            raise SettingError("env.id", problem) from error
        finally:
            _construction_seeds.reset(token)

    def _hint(self, error: BaseException, index: int) -> str:
        if isinstance(error, TypeError):
            keys = ["env.vectorized (which passes num_envs)"] if self.vectorized else []
            keys += ["env.eval_kwargs"] if self._is_evaluation and self.eval_kwargs else []
            keys += ["env.index_kwarg"] if self.index_kwarg else []
            return f" Check {', '.join([*keys, 'env.kwargs'])} and env.wrappers."
        if index:
            return f" {ONE_INSTANCE} If each needs its own port or device, pass its number with env.index_kwarg=NAME."
        return ""

    def _build_unstacked(self, rows: range, timeout_seconds: float | None) -> Engine:
        source: Any = self._find()
        if _is_batch_engine(source):
            if unused := [name for name in ("wrappers", "vectorized", "drop_keys") if getattr(self, name)]:
                raise SettingError(f"env.{unused[0]}", f"is unused by {self.id}.")
            build = self._builder(lambda **kwargs: source(num_envs=len(rows), **kwargs), rows.start)
            return BatchAdapter(build, len(rows), self.max_episode_steps, timeout_seconds)
        if self.vectorized:
            return VectorEngine([self._builder(self._make_vector, rows.start, len(rows))], len(rows), timeout_seconds)
        return GymEngine([self._builder(self._make, row) for row in rows], len(rows), timeout_seconds)

    def _builder(self, make: Callable[..., Any], row: int, *arguments: Any) -> Callable[[], Any]:
        def build() -> Any:
            with self._building(row) as kwargs:
                # An env may keep a list from its kwargs, and change it.
                return make(*arguments, **_own_copy(kwargs))

        return build

    def _make(self, /, **kwargs: Any) -> Any:
        source = self._find()
        if isinstance(source, str):
            # The engine checks what matters on every step, and names the env and the step.
            env = gym.make(source, self.max_episode_steps, disable_env_checker=True, **_over_registered(source, kwargs))
        else:
            env = source(**kwargs)
            if is_parallel_env(env):
                if name := next((name for name in _NOT_FOR_TEAMS if getattr(self, name)), None):
                    raise SettingError(f"env.{name}", "does not work with a team. Wrap the env inside your factory.")
                env = TeamEnv(env)
            if not isinstance(env, gym.Env):
                raise SettingError(
                    "env.id", f"{self.id} gave a {type(env).__name__}, not a gymnasium.Env.{_kind_hint(env)}"
                )
            if self.max_episode_steps:
                env = gym.wrappers.TimeLimit(env, self.max_episode_steps)
        return self._without_dropped_keys(self._wrap(ScoreKeeper(env) if self.wrappers else env))

    def _make_vector(self, count: int, /, **kwargs: Any) -> Any:
        source = self._find()
        kwargs |= {"max_episode_steps": self.max_episode_steps} if self.max_episode_steps else {}
        if isinstance(source, str):
            env = gym.make_vec(source, num_envs=count, **_over_registered(source, kwargs))
        else:
            env = source(num_envs=count, **kwargs)
        if is_parallel_env(env):
            raise SettingError("env.vectorized", "does not work with a team. Use sampler=processes.")
        if getattr(env, "num_envs", None) != count:
            raise SettingError("env.vectorized", f"{self.id}(num_envs={count}) must give a vector env of that size.")
        return self._without_dropped_keys(self._wrap(env), is_vector=True)

    def _without_dropped_keys(self, env: Any, is_vector: bool = False) -> Any:
        if not self.drop_keys:
            return env
        space = env.single_observation_space if is_vector else env.observation_space
        keys = list(space.spaces) if isinstance(space, gym.spaces.Dict) else []
        if unknown := [key for key in self.drop_keys if key not in keys]:
            raise SettingError(
                "env.drop_keys", f"the observation has no key {unknown[0]}. It has: {', '.join(keys) or 'none'}."
            )
        wrappers: Any = gym.wrappers.vector if is_vector else gym.wrappers
        return wrappers.FilterObservation(env, [key for key in keys if key not in self.drop_keys])

    def _wrap(self, env: Any) -> Any:
        for wrapper in self.wrappers:
            env = apply_wrapper(wrapper, env)
        return env

    def _find(self) -> str | Callable[..., Any]:
        """A registered id, or the user's class or factory."""
        if self._live:
            return self._live
        module_name, _, name = self.id.rpartition(":")
        module = import_module("env.id", module_name) if module_name else None
        if module and name not in gym.registry and name.replace(".", "_").isidentifier():
            factory: Callable[..., Any] = locate("env.id", self.id)
            return factory
        self._register(name)
        if name not in gym.registry:
            hint = _package_hint(name) if not module else ""
            hint = hint or suggest(name, gym.registry) or " Write package:ID, or for your own env, module:ClassName."
            raise SettingError("env.id", f"no env is registered as {name}.{hint}")
        for extra in ("box2d", "mujoco"):
            if str(gym.registry[name].entry_point).startswith(f"gymnasium.envs.{extra}"):
                require_extra(extra, "env.id", name)
        return name

    def _register(self, name: str) -> None:
        for namespace, family in (("ALE/", "env=atari"), ("MinAtar/", "env=minatar")):
            if name.startswith(namespace) and name not in gym.registry:
                raise SettingError("env.id", f"{name} belongs to a family with settings of its own. Add {family}.")


def _seeded_np_random(seed: int | None = None) -> tuple[np.random.Generator, int]:
    """A constructor that draws, say to lay out a map, would otherwise get a generator seeded by the system."""
    seeds = _construction_seeds.get()
    return _gymnasiums_np_random(int(seeds.integers(2**31)) if seed is None and seeds else seed)


def _is_batch_engine(source: Any) -> bool:
    return isinstance(source, type) and issubclass(source, BatchEngine)


def _over_registered(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Gymnasium would replace a whole dict among an id's registered arguments, though only one of its keys is set."""
    registered = {key: value for key, value in gym.registry[name].kwargs.items() if isinstance(kwargs.get(key), dict)}
    return merged(copy.deepcopy(registered), kwargs)


def _own_copy(value: Any) -> Any:
    if type(value) is dict:
        return {key: _own_copy(item) for key, item in value.items()}
    return [_own_copy(item) for item in value] if type(value) is list else value


def _kind_hint(env: Any) -> str:
    if isinstance(env, gym.vector.VectorEnv):
        return " Set env.vectorized=true."
    if hasattr(env, "agent_iter"):
        return " Add env=pettingzoo, which takes two-player, turn-based games. For a team, name its parallel_env."
    return " A team's env must be a subclass of pettingzoo.ParallelEnv." if hasattr(env, "possible_agents") else ""


def _package_hint(name: str) -> str:
    """Ids are registered when a package is imported. Most begin with that package's name."""
    first_word = re.split(r"[-/_]", name)[0].lower()
    installed = (module.name for module in pkgutil.iter_modules())
    fitting = [package for package in installed if first_word in package.lower().split("_")]
    return f" If the package {fitting[0]} registers it, write env.id={fitting[0]}:{name}." if fitting else ""
