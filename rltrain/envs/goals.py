"""A goal env's own functions, called on many goals at once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rltrain.inspection.rollback import Rollback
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

    def __call__(self, achieved: Array, desired: Array) -> tuple[Array, Array | None]:
        """The env is in the middle of an episode, which replayed goals must not affect."""
        try:
            with self._rollback.undoing_changes(self._layers()):
                return self._outcomes(achieved, desired)
        except SettingError:
            if not self._rollback.locks_large_arrays:
                raise
        # It may have failed on writing to a large array.
        self._rollback.locks_large_arrays = False
        self._reward, self._terminated = (_find(self._layers, name) for name in _NAMES)
        return self(achieved, desired)

    def _outcomes(self, achieved: Array, desired: Array) -> tuple[Array, Array | None]:
        if self._reward is None:
            raise SettingError(_KEY, "the env has no compute_reward(achieved_goal, desired_goal, info).")
        rewards = self._reward(achieved, desired).astype(np.float32)
        if not np.isfinite(rewards).all():
            raise SettingError(_KEY, "the env's compute_reward gave NaN or infinity.")
        try:
            return rewards, self._terminated(achieved, desired) != 0 if self._terminated else None
        except NotImplementedError:
            self._terminated = None
            return rewards, None


class _Batched:
    """A function that was written for one goal may take a batch without complaint, and answer wrongly.

    So its first answers to a batch are held against those to each row, as is any that has the wrong shape.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._takes_batches, self._trials_left = True, _TRIAL_CALLS

    def __call__(self, achieved: Array, desired: Array) -> Array:
        if not self._takes_batches or len(achieved) < _FEWEST_FOR_A_BATCH:
            return self._by_rows(achieved, desired)
        try:
            infos = np.array([{} for _ in achieved])
            results = np.asarray(self._function(achieved.copy(), desired.copy(), infos), np.float64)
            results = results.reshape(len(achieved))
        except Exception:
            self._takes_batches = False
            return self._by_rows(achieved, desired)
        if self._trials_left:
            expected = self._by_rows(achieved, desired)
            # Answers that are all alike prove nothing.
            self._trials_left -= int(expected.min() < expected.max())
            self._takes_batches = bool(np.allclose(results, expected, rtol=1e-5, atol=0))
            return results if self._takes_batches else expected
        return results

    def _by_rows(self, achieved: Array, desired: Array) -> Array:
        try:
            results = [self._function(*pair, {}) for pair in zip(achieved.copy(), desired.copy(), strict=True)]
            if results[0] is None:
                raise NotImplementedError("it returned None")
            return np.array(results, np.float64).reshape(len(achieved))
        except Exception as error:
            if isinstance(error, NotImplementedError) and self._name == "compute_terminated":
                raise
            raise SettingError(
                _KEY, f"the env's {self._name} failed with {describe(error)}. It gets the two goals, and an empty info."
            ) from error


def _find(layers: Callable[[], list[Any]], name: str) -> _Batched | None:
    depth = next((depth for depth, layer in enumerate(layers()) if callable(getattr(layer, name, None))), None)
    return None if depth is None else _Batched(lambda *arguments: getattr(layers()[depth], name)(*arguments), name)
