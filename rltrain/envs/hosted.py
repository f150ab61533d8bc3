"""One env object with its wrappers: its cross-episode state, its seeding, and what its wrappers imply for a run."""

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym
import numpy as np

from rltrain.envs.compat import allow_short_reset
from rltrain.envs.engine import ONE_INSTANCE, Traits
from rltrain.inspection.digests import Digests
from rltrain.inspection.walker import Walker
from rltrain.utils.errors import SettingError
from rltrain.utils.users_code import is_library_code

UNSAVED_OBSERVATIONS = (
    "NormalizeObservation's statistics would be missing from the saved policy. Use normalizer.observations=true"
)
_UNSAVED_REWARDS = "a vector NormalizeReward's statistics cannot be saved. Use normalizer.rewards=true"
_NORMALIZERS = (gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward)
_STATISTICS = ("obs_rms", "return_rms")
_in_use: WeakValueDictionary[int, "HostedEnv"] = WeakValueDictionary()


class EpisodeGenerator(np.random.Generator):
    """The generator of an env's spaces. It is seeded anew for each episode, so it is no cross-episode state."""


class HostedEnv:
    """A state is a list with an entry for each layer that saves one."""

    def __init__(self, env: Any, outer_layers: Sequence[Any] = ()) -> None:
        self._key, own = id(getattr(env, "unwrapped", env)), layers_of(env)
        if _in_use.setdefault(self._key, self) is not self:
            raise SettingError(
                "env.id", f"it gave the same object twice, and two envs cannot share one. {ONE_INSTANCE}"
            )
        self.layers = [*outer_layers, *own]
        self._saving = [layer for layer in self.layers if _saves_itself(layer) or isinstance(layer, _NORMALIZERS)]
        self._built = self.before_episode = self._state()
        self._spaces: list[Any] = []
        self._core: Any = None
        self._given_generator: np.random.Generator | None = None
        if isinstance(env, gym.Env):
            gym_layers = [layer for layer in own if isinstance(layer, gym.Env)]
            for layer in gym_layers:
                allow_short_reset(layer)
            if not all(is_library_code(type(layer)) for layer in own):
                self._core = _with_own_spaces(gym_layers[-1])
                self._spaces = [part for layer in own for value in vars(layer).values() for part in _spaces_in(value)]

    def begin_episode(self, seed: int) -> None:
        """Call before each reset. It seeds a user's env's spaces, and its `np_random` if its `reset` does not."""
        if self._saving:
            self.before_episode = self._state()
        if self._core is None:
            return
        # One generator for all the spaces costs far less than each one's `seed`.
        random = EpisodeGenerator(np.random.PCG64([seed, 1]))
        for space in self._spaces:
            space._np_random = random
        if self._given_generator is None or self._core.np_random is self._given_generator:
            self._core.np_random = self._given_generator = np.random.default_rng(seed)

    def states(self) -> dict[str, list[Any] | None]:
        return {"built": self._built, "before_episode": self.before_episode, "now": self._state()}

    def load(self, state: list[Any] | None) -> None:
        # An env may have gained or lost its `state_dict` since the state was saved.
        if state is None or len(state) != len(self._saving):
            return
        for layer, saved in zip(self._saving, copy.deepcopy(state), strict=True):
            if _saves_itself(layer):
                layer.load_state_dict(saved)
                continue
            for name in saved.keys() & _STATISTICS:
                vars(getattr(layer, name)).update(saved.pop(name))
            vars(layer).update(saved)

    def release(self) -> None:
        if _in_use.get(self._key) is self:
            del _in_use[self._key]

    def _state(self) -> list[Any] | None:
        state = [layer.state_dict() if _saves_itself(layer) else _statistics_of(layer) for layer in self._saving]
        return copy.deepcopy(state) or None


def layers_of(env: Any) -> list[Any]:
    """Its wrappers from the outermost in, and then the env itself."""
    layers = [env]
    while hasattr(inner := _beneath(layers[-1]), "step") and hasattr(inner, "__dict__"):
        if any(inner is layer for layer in layers):
            break
        layers.append(inner)
    return layers


def _beneath(layer: Any) -> Any:
    # The second name is that of PettingZoo's conversion to a parallel env.
    return vars(layer).get("env", vars(layer).get("aec_env"))


def traits_of(layers: list[Any]) -> Traits:
    wrappers, vector = gym.wrappers, gym.wrappers.vector
    unsaved: dict[Any, str] = {wrappers.NormalizeObservation | vector.NormalizeObservation: UNSAVED_OBSERVATIONS}
    unsaved[vector.NormalizeReward] = _UNSAVED_REWARDS
    running = [layer for layer in layers if getattr(layer, "update_running_mean", False)]
    shaping = (
        gym.ObservationWrapper | gym.ActionWrapper | wrappers.FrameStackObservation | wrappers.MaxAndSkipObservation
    )
    limits = [layer._max_episode_steps for layer in layers if isinstance(layer, wrappers.TimeLimit)]
    return Traits(
        unsaved_normalizer=next(
            (unsaved[kind] for layer in running for kind in unsaved if isinstance(layer, kind)), None
        ),
        warnings=[
            f"{type(layer).__name__} changes observations and keeps state, which evaluation and a saved policy start "
            "without. If it normalises, use normalizer.observations=true in its place."
            for layer in layers
            if isinstance(layer, gym.ObservationWrapper | gym.vector.VectorObservationWrapper) and _saves_itself(layer)
        ],
        wrappers=[
            type(layer).__name__
            for layer in reversed(layers[:-1])
            if isinstance(layer, shaping) or not (is_library_code(type(layer)) or isinstance(layer, gym.RewardWrapper))
        ],
        time_limit=min(limits, default=None),
    )


def _saves_itself(layer: Any) -> bool:
    methods = [getattr(type(layer), name, None) for name in ("state_dict", "load_state_dict")]
    # An env that is also a torch module inherits these two for its weights.
    return all(methods) and not is_library_code(methods[0])


def _statistics_of(wrapper: Any) -> dict[str, Any]:
    state = {name: vars(value) for name, value in vars(wrapper).items() if name in _STATISTICS}
    return state | {name: value for name, value in vars(wrapper).items() if name == "discounted_reward"}


def _with_own_spaces(env: Any) -> Any:
    """Spaces are often shared by every instance of a class. One that is a property stays as it is."""
    for name in ("action_space", "observation_space"):
        with contextlib.suppress(AttributeError):
            setattr(env, name, copy.deepcopy(getattr(env, name)))
    return env


def _spaces_in(value: Any) -> Iterator[Any]:
    if isinstance(value, gym.Space):
        yield value
        parts = getattr(value, "spaces", ())
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _spaces_in(part)


class _EnvWalker(Walker):
    def ignored_attributes(self, value: Any) -> Collection[str]:
        # A generator that each episode's seed replaces carries nothing to the next episode.
        is_reseeded = isinstance(value, gym.Space) and isinstance(value._np_random, EpisodeGenerator | None)
        return ("_np_random",) if is_reseeded else ()


def reachable_state(layers_by_row: Mapping[int, list[Any]]) -> dict[int, dict[str, str]]:
    """Digests of the attributes, class attributes and globals that each env reaches. An exact resume restores all."""
    every_layer = [layer for layers in layers_by_row.values() for layer in layers]
    digests = Digests(_EnvWalker(every_layer), every_layer)

    def parts_of(layer: Any) -> Iterator[tuple[str, Any]]:
        # A library's layer keeps nothing that matters, except in a user's function, as `TransformReward` has one.
        return (part for part in digests.parts_of(layer) if callable(part[1]) or not is_library_code(type(layer)))

    own = {
        row: digests.by_name(part for layer in layers for part in parts_of(layer))
        for row, layers in layers_by_row.items()
    }
    shared = digests.by_name(digests.shared())
    return {row: found | shared for row, found in own.items()}
