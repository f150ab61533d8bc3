"""A goal env's own functions, called on many goals at once."""

from collections import UserDict
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from rltrain.inspection.rollback import Rollback
from rltrain.specs.info import InfoReadError, infos_from
from rltrain.utils.errors import SettingError, describe
from rltrain.utils.trees import Array

_KEY = "buffer.hindsight"
_NAMES = ("compute_reward", "compute_terminated")
_FEWEST_FOR_A_BATCH, _TRIAL_CALLS = 8, 10


class GoalFunctions:
    def __init__(self, layers: Callable[[], list[Any]]) -> None:
        """`layers` is asked each time, since an env that fails is built anew."""
        self._reward, self._terminated = (_find(layers, name) for name in _NAMES)
        self._layers, self._rollback = layers, Rollback(layers(), set(_NAMES))

    def __call__(
        self, achieved: Array, desired: Array, info: Mapping[str, Array] | None = MappingProxyType({})
    ) -> tuple[Array, Array | None]:
        """Each row's reward, and whether it ends the episode if the env has a function for that.

        `info` is columns of `numeric_info`. With `None`, a function that reads its `info` raises `InfoReadError`.
        """
        infos: list[Any] = [_Unrecorded()] * len(achieved) if info is None else infos_from(info, len(achieved))
        try:
            # The env is in the middle of an episode, which replayed goals must not affect.
            with self._rollback.undoing_changes(self._layers()):
                return self._outcomes(achieved, desired, infos)
        except SettingError:
            if not self._rollback.locks_large_arrays:
                raise
        # It may have failed on writing to a large array.
        self._rollback.locks_large_arrays = False
        self._reward, self._terminated = (_find(self._layers, name) for name in _NAMES)
        return self(achieved, desired, info)

    def _outcomes(self, achieved: Array, desired: Array, infos: list[Any]) -> tuple[Array, Array | None]:
        if self._reward is None:
            raise SettingError(_KEY, "the env has no compute_reward(achieved_goal, desired_goal, info).")
        rewards = self._reward(achieved, desired, infos).astype(np.float32)
        if not np.isfinite(rewards).all():
            raise SettingError(_KEY, "the env's compute_reward gave NaN or infinity.")
        try:
            return rewards, self._terminated(achieved, desired, infos) != 0 if self._terminated else None
        except NotImplementedError:
            self._terminated = None
            return rewards, None


class _Unrecorded(UserDict[str, Any]):
    """An `info` that raises when it is read."""

    def __init__(self) -> None:
        pass

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        raise InfoReadError


class _Batched:
    """A function that was written for one goal may take a batch without complaint, and answer wrongly.

    So its first answers to a batch are compared with those to each row, as is any that has the wrong shape.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._takes_batches, self._trials_left = True, _TRIAL_CALLS

    def __call__(self, achieved: Array, desired: Array, infos: list[Any]) -> Array:
        if not self._takes_batches or len(achieved) < _FEWEST_FOR_A_BATCH:
            return self._by_rows(achieved, desired, infos)
        try:
            results = np.asarray(self._function(achieved.copy(), desired.copy(), np.array(infos)), np.float64)
            results = results.reshape(len(achieved))
        except Exception:
            self._takes_batches = False
            return self._by_rows(achieved, desired, infos)
        if self._trials_left:
            expected = self._by_rows(achieved, desired, infos)
            # Answers that are all alike prove nothing.
            self._trials_left -= int(expected.min() < expected.max())
            self._takes_batches = bool(np.allclose(results, expected, rtol=1e-5, atol=0))
            return results if self._takes_batches else expected
        return results

    def _by_rows(self, achieved: Array, desired: Array, infos: list[Any]) -> Array:
        try:
            results = [self._function(*row) for row in zip(achieved.copy(), desired.copy(), infos, strict=True)]
            if results[0] is None:
                raise NotImplementedError("it returned None")
            return np.array(results, np.float64).reshape(len(achieved))
        except Exception as error:
            is_optional = isinstance(error, NotImplementedError) and self._name == "compute_terminated"
            if is_optional or isinstance(error, InfoReadError):
                raise
            raise SettingError(
                _KEY,
                f"the env's {self._name} failed with {describe(error)}. It gets the two goals and the numbers in the "
                "step's info, less any flag of success, which would be wrong for a new goal.",
            ) from error


def _find(layers: Callable[[], list[Any]], name: str) -> _Batched | None:
    depth = next((depth for depth, layer in enumerate(layers()) if callable(getattr(layer, name, None))), None)
    return None if depth is None else _Batched(lambda *arguments: getattr(layers()[depth], name)(*arguments), name)
