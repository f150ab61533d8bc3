"""Checks logged values against the env's spaces, and converts them to the form that a sampler gives.

Each reader takes one field of every chunk in turn. Its `audit` then reports what only the whole data set can show.
"""

import logging
import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.datasets.dataset import KEY, Transitions, ValueRange, is_one_hot
from rltrain.datasets.detection import pays_at_the_end
from rltrain.specs.actions import ActionMap, ActionPart
from rltrain.specs.spaces import integer_bounds, leaf_name
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array, Tree, TreePath, descend, leaves, tree_map

log = logging.getLogger(__name__)

# Rounding to float32 is a fault if it moves a value by more than this share of its column's range.
_PRECISION = 0.01


class ObservationReader:
    """Reads one leaf of the observations. Many envs overstep their bounds, so only an outlier beyond them is refused."""

    def __init__(self, path: TreePath, space: Any, columns: Sequence[str] = ()) -> None:
        """`columns` has a table's name for each number of the leaf."""
        self._columns = columns
        self._path, self._name, self._space, self._is_bounded = path, leaf_name(path), space, False
        self._unrounded = ValueRange()
        self._outside: dict[tuple[int, int], tuple[float, SettingError]] = {}
        """By column and by the binary exponent of the distance to the bounds: the first such distance, and its error."""
        if isinstance(space, spaces.Box) and space.dtype.itemsize > 1:
            self._low, self._high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
            limits: Any = np.iinfo(space.dtype) if space.dtype.kind in "iu" else np.finfo(np.float32)
            self._is_bounded = (self._low > limits.min).any() or (self._high < limits.max).any()
            self._inside = np.full((2, len(self._low)), [[np.inf], [-np.inf]])
            """Each column's least and greatest value within the bounds."""

    def read(self, chunk: Transitions, steps_ahead: int) -> Array:
        """Reads the observations, or with `steps_ahead=1` the next ones."""
        space, name = self._space, self._name
        logged = _leaf(chunk, name, chunk.next_observations if steps_ahead else chunk.observations, self._path)
        logged = _shaped(chunk, name, logged, space.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            values: Array = logged.astype(space.dtype, copy=False)
        if space.dtype.kind == "f":
            chunk.refuse(~np.isfinite(values), lambda row: f"{name} holds NaN or infinity: {logged[row]}", steps_ahead)
        else:
            low, high = integer_bounds(space) or (
                (0, 2) if isinstance(space, spaces.MultiBinary) else (-np.inf, np.inf)
            )
            is_bad = (values != logged) | (values < low) | (values >= high)
            chunk.refuse(is_bad, lambda row: f"{name} is {logged[row]}, which is outside {space}", steps_ahead)
        # Within an episode, a next observation is also the following row's observation.
        rows = np.flatnonzero(chunk.terminated | chunk.truncated) if steps_ahead else np.arange(len(logged))
        if len(rows) and space.dtype == np.float32 and not np.can_cast(logged.dtype, np.float32):
            self._unrounded.add(logged[rows].reshape(len(rows), -1))
        if len(rows) and self._is_bounded:
            self._note_outliers(chunk, logged[rows].reshape(len(rows), -1), rows, steps_ahead)
        return values

    def audit(self) -> None:
        if self._is_bounded:
            widths, spreads = self._high - self._low, self._inside[1] - self._inside[0]
            # How far outside a reading may lie. It grows with each that does, so only a gap in the values is refused.
            allowed = np.where(widths < 1e15, widths, np.maximum(10 * spreads, 1))
            for (column, _), (distance, error) in sorted(self._outside.items()):
                if spreads[column] >= 0 and distance > allowed[column]:
                    raise error
                allowed[column] = max(allowed[column], 8 * distance)
            for column in np.flatnonzero(spreads < 0)[:1]:
                log.warning(
                    "%s: column %s of %s is always outside %s. Check that the data has the env's units and order of "
                    "columns.", KEY, self._column(column), self._name, self._bounds(column),
                )  # fmt: skip
        for column in np.flatnonzero(self._unrounded.loses_precision(_PRECISION))[:1]:
            log.warning(
                "%s: column %s of %s varies too little for its space's float32, which rounds the differences away. Give "
                "the space dtype float64, or subtract the column's offset.", KEY, self._column(column), self._name,
            )  # fmt: skip

    def _note_outliers(self, chunk: Transitions, values: Array, rows: Array, steps_ahead: int) -> None:
        distances = np.maximum(self._low - values, values - self._high)
        is_inside = distances <= 0
        self._inside[0] = np.minimum(self._inside[0], np.where(is_inside, values, np.inf).min(axis=0))
        self._inside[1] = np.maximum(self._inside[1], np.where(is_inside, values, -np.inf).max(axis=0))
        places, columns = np.nonzero(~is_inside)
        exponents = np.frexp(distances[places, columns])[1]
        for index in np.unique(exponents * len(self._low) + columns, return_index=True)[1]:
            place, column = places[index], int(columns[index])
            if (key := (column, int(exponents[index]))) not in self._outside:
                row = "" if self._columns else f"row {chunk.rows[rows[place]]}, "
                cure = "add it to data.missing" if self._columns else "replace it, or end the episode before it"
                problem = (
                    f"{self._name} is {values[place, column]:g} in {row}column {self._column(column)}, far from the other "
                    f"readings and outside {self._bounds(column)}. If it stands for no reading, {cure}. If it is real, "
                    "widen the space"
                )
                self._outside[key] = distances[place, column], chunk.fault(rows[place], problem, steps_ahead)

    def _column(self, column: int) -> str:
        return repr(self._columns[column]) if self._columns else str(column)

    def _bounds(self, column: int) -> str:
        return f"its space's bounds, {self._low[column]:g} to {self._high[column]:g}"


class ActionReader:
    """Reads one leaf of the actions, as its columns of an agent's action."""

    def __init__(self, path: TreePath, part: ActionPart, clips: bool) -> None:
        self._path, self._name = path, leaf_name(path, "action")
        self.part, self._clips = part, clips and not part.discrete_sizes
        self._largest, self._clipped, self._count = 0.0, 0, 0

    def read(self, chunk: Transitions) -> Array:
        part, name = self.part, self._name
        logged = _leaf(chunk, name, chunk.actions, self._path)
        if logged.ndim == 2 and logged.shape[1:] == part.discrete_sizes > (1,):
            chunk.refuse(~is_one_hot(logged), lambda row: f"{name} is {logged[row]}, which is not one-hot")
            logged = part.low.item() + logged.argmax(axis=1)
        logged = _shaped(chunk, name, logged, part.space.shape)
        values = logged.astype(np.float64)

        def outside(row: int) -> str:
            return f"{name} is {logged[row]}, which is outside {part.space}"

        chunk.refuse(~np.isfinite(values) | (part.is_whole & (values != values.round())), outside)
        # An action at a bound may have been rounded past it by float32.
        slack = 0 if part.discrete_sizes else 1e-6 * (part.radius + abs(part.centre))
        if part.space.dtype == np.float64:
            slack = np.minimum(slack, 0.01 * part.radius)
        is_outside = (values < part.low - slack) | (values > part.high + slack)
        if part.discrete_sizes:
            chunk.refuse(is_outside, outside)
        else:
            self._largest = max(self._largest, np.abs(values).max())
            self._clipped, self._count = self._clipped + int(is_outside.sum()), self._count + values.size
        if not self._clips:
            hint = "If the env clips its actions, add data.clip_actions=true"
            chunk.refuse(is_outside, lambda row: f"{outside(row)}. {self._scaling_hint() or hint}")
        scaled = part.from_env(values.clip(part.low, part.high))
        is_far = np.abs(scaled) > (np.inf if part.is_bounded else 1)
        chunk.refuse(is_far, lambda row: f"{name} is {logged[row]}, and unbounded. Add env.action_bounds=[LOW,HIGH]")
        return scaled

    def audit(self) -> None:
        if hint := self._scaling_hint():
            log.warning("%s: %s.", KEY, hint)
        if self._clipped:
            log.info("Clipped %.3g%% of the logged values of %s.", 100 * self._clipped / self._count, self._name)

    def _scaling_hint(self) -> str | None:
        """Stable-Baselines3's replay, among others, stores actions scaled to -1 to 1."""
        part = self.part
        reach = max(np.abs(part.low).max(), np.abs(part.high).max())
        is_often_outside = self._clipped > self._count / 5 and not np.allclose([-part.low, part.high], 1)
        is_narrow = reach >= (1.5 if self._largest > 0.9 else 10)
        if not (part.is_bounded and 0 < self._largest <= 1 + 1e-6 and (is_often_outside or is_narrow)):
            return None
        return (
            f"Every logged {self._name} lies within -1 to 1, and the env takes {part.space}. If they were scaled, convert "
            "them to the env's units: low + (action + 1) / 2 * (high - low)"
        )


class RewardReader:
    def __init__(self) -> None:
        self._outcomes: list[tuple[Array, Array, Array]] = []
        self._terminal_steps: set[int] = set()

    def read(self, chunk: Transitions) -> Array:
        logged = _shaped(chunk, "the reward", np.asarray(chunk.rewards), ())
        with np.errstate(over="ignore"):
            rewards = logged.astype(np.float32)
        chunk.refuse(~np.isfinite(rewards), lambda row: f"the reward is {logged[row]}, which is no finite float32")
        self._outcomes.append((logged, chunk.terminated, chunk.truncated))
        self._terminal_steps.update(chunk.source.locate(chunk.rows[chunk.terminated])[1].tolist())
        return rewards

    def audit(self, episodes: int) -> None:
        rewards, terminated, truncated = map(np.concatenate, zip(*self._outcomes, strict=True))
        if (values := ValueRange([rewards])).loses_precision(_PRECISION):
            raise SettingError(
                KEY,
                f"the rewards lie between {values.low} and {values.high}, and training uses float32, which rounds their "
                "differences away. Subtract the offset from them.",
            )
        # The last episode may be unfinished. A payout at the last step shows that the task really ends there.
        has_one_length = len(self._terminal_steps) == 1 and terminated.sum() >= max(2, episodes - 1)
        steps = min(self._terminal_steps, default=0) + 1
        if has_one_length and steps > 1 and not pays_at_the_end(rewards, terminated, terminated | truncated):
            log.warning(
                "%s: every episode ends after %d steps, flagged as terminal. If that is only a time limit, flag it as "
                "one (timeouts, or Minari's truncations), or values will be wrong near the end.", KEY, steps,
            )  # fmt: skip


def read_masks(chunk: Transitions, action_map: ActionMap, actions: Array) -> tuple[Array, Array]:
    """The masks before and after each transition. Where none was logged, every action counts as legal."""
    masks = np.ones((len(actions) + 1, action_map.layout.mask_size), np.uint8)
    count = 0 if chunk.masks is None else len(leaves(chunk.masks)[0])
    if chunk.masks is not None and count not in (len(actions), len(masks)):
        raise chunk.fault(0, f"there are {count} masks for {len(actions)} steps")
    for row in range(count):
        try:
            masks[row] = action_map.flat_mask(tree_map(itemgetter(row), chunk.masks))
        except ValueError as error:
            raise chunk.fault(
                row - (row == len(actions)), f"the mask does not fit: {error}", row == len(actions)
            ) from None
    is_legal = action_map.layout.are_legal(actions, masks[:-1])
    chunk.refuse(~is_legal, lambda row: f"the mask forbids the action {tree_map(itemgetter(row), chunk.actions)}")
    # After an episode's end, the following row belongs to another episode.
    next_masks = masks[1:].copy()
    next_masks[:-1][(chunk.terminated | chunk.truncated)[:-1]] = 1
    return masks[:-1], next_masks


def _leaf(chunk: Transitions, name: str, tree: Tree, path: TreePath) -> Array:
    if path and not isinstance(tree, dict | tuple):
        raise SettingError(KEY, f"the env has {name}, and the data has one plain array. Nested spaces need Minari.")
    try:
        return np.asarray(descend(tree, path))
    except (KeyError, IndexError):
        raise chunk.fault(0, f"{name} is missing") from None


def _shaped(chunk: Transitions, name: str, array: Array, shape: tuple[int, ...]) -> Array:
    """A log may add or leave out axes of length 1."""
    rows = len(chunk.rows)
    if [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1] or array.dtype.kind not in "biuf":
        raise chunk.fault(0, f"{name} is {array.dtype} of shape {array.shape[1:]}, and its space has shape {shape}")
    if array.size != rows * math.prod(shape):
        raise chunk.fault(0, f"{name} has {len(array)} rows, not {rows}", steps_ahead=min(rows, len(array)))
    return array.reshape(rows, *shape)
