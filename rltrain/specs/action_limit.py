"""`env.max_action_change`: the most that each continuous action dimension may move in one step."""

from collections.abc import Sequence

import numpy as np

from rltrain.specs.actions import ActionMap, ActionPart
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array, Tree, leaves, tree_map

KEY = "env.max_action_change"


class ActionLimit:
    def __init__(self, actions: ActionMap, most: float | Sequence[float | None]) -> None:
        """`most` is in the env's units: one number, or one for each continuous dimension, of which `None` is free."""
        self._parts, dims = actions.parts, actions.layout.continuous_dims
        self.first_column = len(actions.layout.discrete_sizes)
        if not dims:
            raise SettingError(KEY, "is unused, since this env's actions are all discrete.")
        if not actions.is_bounded:
            raise SettingError(KEY, "needs bounded actions. Add env.action_bounds=[LOW,HIGH].")
        given = list(most) if isinstance(most, Sequence) else [most] * dims
        if len(given) != dims:
            raise SettingError(KEY, f"has {len(given)} numbers. Give one, or a list of {dims}: one for each dimension.")
        self._most = np.array([0] * self.first_column + [np.inf if x is None else x for x in given], np.float64)
        continuous = [part for part in leaves(actions.parts) if not part.discrete_sizes]
        self.scaled: Array = np.concatenate([self._scaled(part).ravel() for part in continuous]).astype(np.float32)
        """For each continuous dimension, a limit on the agent's scale that keeps the env's limit in spite of rounding."""

    def nearest(self, actions: Tree, previous: Tree) -> Tree:
        """The allowed actions that are closest to these. Both are batches of the env's own, and keep their dtypes."""

        def clipped(part: ActionPart, wanted: Array, before: Array) -> Array:
            if part.discrete_sizes:
                return wanted
            most, start = self._of(part), before.astype(np.float64)
            values = np.clip(wanted, start - most, start + most).astype(wanted.dtype)
            if not part.is_whole:
                is_rounded_past = np.abs(values - start) > most
                values = np.where(is_rounded_past, np.nextafter(values, start.astype(values.dtype)), values)
            return np.asarray(values)

        return tree_map(clipped, self._parts, actions, previous)

    def shares_used(self, actions: Array) -> Array:
        """For consecutive rows of an agent's actions, each change as a multiple of the limit, in its worst dimension."""
        return np.asarray((np.abs(np.diff(actions[:, self.first_column :], axis=0)) / self.scaled).max(axis=1))

    def _of(self, part: ActionPart) -> Array:
        most = self._most[part.columns].reshape(part.space.shape)
        return np.floor(most) if part.is_whole else most

    def _scaled(self, part: ActionPart) -> Array:
        """The margin bounds the rounding of `previous + limit` in float32, and of two values of `centre + radius * x`.

        An exported file computes the latter in the space's own dtype, or in float64 for whole numbers.
        """
        precision = np.finfo(np.float64 if part.is_whole else part.space.dtype)
        largest = np.maximum(np.abs(part.low.astype(precision.dtype)), np.abs(part.high.astype(precision.dtype)))
        relative = 3 * float(precision.eps) + 2 * float(np.finfo(np.float32).eps)
        margin, most = np.spacing(largest) + relative * part.radius, self._of(part)
        if (most < 2 * margin).any():
            least = 1 if part.is_whole and (most < 1).any() else 2.2 * margin[most < 2 * margin].max()
            raise SettingError(KEY, f"is too small for the precision of {part.space}. It needs {least:.2g} or more.")
        return np.asarray(np.minimum((most - margin) / np.where(part.radius, part.radius, 1), 2))
