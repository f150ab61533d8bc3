"""What an env and its wrappers carry from one episode to the next."""

import copy
from typing import Any, TypedDict

import gymnasium as gym

from rltrain.envs.reachable import reachable_state
from rltrain.utils.users_code import is_library_code

UNSAVED_OBSERVATIONS = (
    "NormalizeObservation's statistics would be missing from the saved policy. Use normalizer.observations=true"
)

_NORMALISING = (gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward)
_STATISTICS = ("obs_rms", "return_rms")


class EnvState(TypedDict):
    """Each of the first three is an entry for each layer, or `None` if no layer saves anything."""

    built: list[Any] | None
    before_episode: list[Any] | None
    now: list[Any] | None
    unsaved: dict[str, str]
    """A quick fingerprint of the layers' attributes, which shows what lasts from one evaluation to the next."""


def layers_of(env: Any) -> list[Any]:
    """Its wrappers from the outermost in, and then the env itself."""
    layers = [env]
    while (inner := vars(layers[-1]).get("env")) is not None and hasattr(inner, "step") and hasattr(inner, "__dict__"):
        if any(inner is layer for layer in layers):
            break
        layers.append(inner)
    return layers


class LastingState:
    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self._saving = [layer for layer in layers if _saves_itself(layer) or isinstance(layer, _NORMALISING)]
        self._built = self.before_episode = self._copy()

    def begin_episode(self) -> None:
        if self._saving:
            self.before_episode = self._copy()

    def read(self) -> EnvState:
        unsaved = reachable_state({0: self.layers})[0]
        return {"built": self._built, "before_episode": self.before_episode, "now": self._copy(), "unsaved": unsaved}

    def load(self, states: list[Any] | None) -> None:
        # An env may have gained or lost its `state_dict` since.
        if states is None or len(states) != len(self._saving):
            return
        for layer, state in zip(self._saving, copy.deepcopy(states), strict=True):
            if _saves_itself(layer):
                layer.load_state_dict(state)
            else:
                _load_statistics(layer, state)

    def _copy(self) -> list[Any] | None:
        states = [layer.state_dict() if _saves_itself(layer) else _statistics_of(layer) for layer in self._saving]
        return copy.deepcopy(states) if states else None


def unsaved_normalizer(layers: list[Any]) -> str | None:
    """Says what to do about a wrapper whose running statistics a saved policy or a resume would lack."""
    vector = gym.wrappers.vector
    for layer in layers:
        if getattr(layer, "update_running_mean", False):
            if isinstance(layer, gym.wrappers.NormalizeObservation | vector.NormalizeObservation):
                return UNSAVED_OBSERVATIONS
            if isinstance(layer, vector.NormalizeReward):
                return "a vector NormalizeReward's statistics cannot be saved. Use normalizer.rewards=true"
    return None


def time_limit(layers: list[Any]) -> int | None:
    limits = [layer._max_episode_steps for layer in layers if isinstance(layer, gym.wrappers.TimeLimit)]
    return min(limits, default=None)


def stateful_observers(layers: list[Any]) -> list[str]:
    """A warning for each wrapper that may be a user's own running normaliser."""
    return [
        f"{type(layer).__name__} changes observations and keeps state, which evaluation and a saved policy start "
        "without. If it normalises, use normalizer.observations=true in its place."
        for layer in layers
        if isinstance(layer, gym.ObservationWrapper | gym.vector.VectorObservationWrapper) and _saves_itself(layer)
    ]


def shaping_wrappers(layers: list[Any]) -> list[str]:
    """Those that may change observations or actions, from the innermost out."""
    shaping = (
        gym.ObservationWrapper,
        gym.ActionWrapper,
        gym.wrappers.FrameStackObservation,
        gym.wrappers.MaxAndSkipObservation,
    )
    return [
        type(layer).__name__
        for layer in reversed(layers[:-1])
        if isinstance(layer, shaping) or not (is_library_code(type(layer)) or isinstance(layer, gym.RewardWrapper))
    ]


def _saves_itself(layer: Any) -> bool:
    methods = [getattr(type(layer), name, None) for name in ("state_dict", "load_state_dict")]
    # An env that is a torch module too has these two for its weights.
    return all(methods) and not is_library_code(methods[0])


def _statistics_of(wrapper: Any) -> dict[str, Any]:
    state = {name: vars(value) for name, value in vars(wrapper).items() if name in _STATISTICS}
    return state | {name: value for name, value in vars(wrapper).items() if name == "discounted_reward"}


def _load_statistics(wrapper: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if name in _STATISTICS:
            vars(getattr(wrapper, name)).update(value)
        else:
            setattr(wrapper, name, value)
