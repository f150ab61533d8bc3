"""Faults that show only in a data set as a whole: codes for missing readings, other units, and lost precision."""

import logging
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.datasets.columns import ValueRange, fits_float32
from rltrain.datasets.pieces import KEY, Piece
from rltrain.datasets.recorders import pays_at_the_end
from rltrain.specs.actions import ActionPart
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array

log = logging.getLogger(__name__)

# Rounding to float32 is a fault if it moves a value by more than this share of its column's range.
_PRECISION = 0.01


class ObservationAudit:
    """Watches one `Box` of the observations. Many envs overstep their bounds, so that alone is no fault."""

    def __init__(self, name: str, space: spaces.Box) -> None:
        self._name, self._dtype = name, space.dtype
        self._low, self._high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        limits: Any = np.iinfo(space.dtype) if space.dtype.kind in "iu" else np.finfo(np.float32)
        self._is_bounded = (self._low > limits.min).any() or (self._high < limits.max).any()
        self._inside = np.full((2, len(self._low)), [[np.inf], [-np.inf]])
        """Each column's least and greatest value within the bounds."""
        self._outside: dict[tuple[int, int], tuple[float, SettingError]] = {}
        """By column and by the binary exponent of the distance to the bounds: the first such distance, and its refusal."""
        self._unrounded = ValueRange()

    def add(self, piece: Piece, saved: Array, rows: Array, steps_ahead: int) -> None:
        """`saved` holds the observations of these rows of the piece, or with `steps_ahead=1` their next ones."""
        if not len(rows):
            return
        values = saved.reshape(len(saved), -1)
        if self._dtype == np.float32 and not fits_float32(saved.dtype):
            self._unrounded.add(values)
        if not self._is_bounded:
            return
        distances = np.maximum(self._low - values, values - self._high)
        is_inside = distances <= 0
        self._inside[0] = np.minimum(self._inside[0], np.where(is_inside, values, np.inf).min(axis=0))
        self._inside[1] = np.maximum(self._inside[1], np.where(is_inside, values, -np.inf).max(axis=0))
        places, columns = np.nonzero(~is_inside)
        exponents = np.frexp(distances[places, columns])[1]
        for index in np.unique(exponents * len(self._low) + columns, return_index=True)[1]:
            place, column = places[index], int(columns[index])
            if (key := (column, int(exponents[index]))) not in self._outside:
                problem = (
                    f"{self._name} is {values[place, column]:g} in row {piece.rows[rows[place]]}, column {column}, far from "
                    f"the other readings and outside {self._bounds(column)}. If it stands for no reading, replace it, or "
                    "end the episode before it. If it is real, widen the space"
                )
                self._outside[key] = distances[place, column], piece.fault(rows[place], problem, steps_ahead)

    def finish(self) -> None:
        widths, spreads = self._high - self._low, self._inside[1] - self._inside[0]
        # How far outside a reading may lie. It grows with each that does, so only a gap in the values is refused.
        allowed = np.where(widths < 1e15, widths, np.maximum(10 * spreads, 1))
        for (column, _), (distance, refusal) in sorted(self._outside.items()):
            if spreads[column] >= 0 and distance > allowed[column]:
                raise refusal
            allowed[column] = max(allowed[column], 8 * distance)
        for column in np.flatnonzero(spreads < 0)[:1] if self._is_bounded else ():
            log.warning(
                "%s: column %d of %s is always outside %s. Check that the data has the env's units and order of columns.",
                KEY, column, self._name, self._bounds(column),
            )  # fmt: skip
        for column in np.flatnonzero(self._unrounded.is_blurred_by_float32(_PRECISION))[:1]:
            log.warning(
                "%s: column %d of %s varies too little for its space's float32, which rounds the differences away. Give "
                "the space dtype float64, or subtract the column's offset.", KEY, column, self._name,
            )  # fmt: skip

    def _bounds(self, column: int) -> str:
        return f"its space's bounds, {self._low[column]:g} to {self._high[column]:g}"


class ActionAudit:
    """Watches one continuous part of the actions."""

    def __init__(self, name: str, part: ActionPart) -> None:
        self._name, self._part, self._largest, self._clipped, self._count = name, part, 0.0, 0, 0

    def add(self, values: Array, is_outside: Array) -> None:
        self._largest = max(self._largest, np.abs(values).max())
        self._clipped, self._count = self._clipped + int(is_outside.sum()), self._count + values.size

    def scaling_hint(self) -> str | None:
        """Stable-Baselines3's replay, among others, stores actions scaled to -1 to 1."""
        part = self._part
        reach = max(np.abs(part.low).max(), np.abs(part.high).max())
        is_far_off = self._clipped > self._count / 5 and not np.allclose([-part.low, part.high], 1)
        is_narrow = reach >= (1.5 if self._largest > 0.9 else 10)
        if not (part.is_bounded and 0 < self._largest <= 1 + 1e-6 and (is_far_off or is_narrow)):
            return None
        return (
            f"Every logged {self._name} lies within -1 to 1, and the env takes {part.space}. If they were scaled, convert "
            "them to the env's units: low + (action + 1) / 2 * (high - low)"
        )

    def finish(self) -> None:
        if hint := self.scaling_hint():
            log.warning("%s: %s.", KEY, hint)
        if self._clipped:
            log.info("Clipped %.3g%% of the logged values of %s.", 100 * self._clipped / self._count, self._name)


class OutcomeAudit:
    """Watches rewards and terminations, for an agent that learns from them."""

    def __init__(self) -> None:
        self._pieces: list[tuple[Array, Array, Array]] = []
        self._terminal_steps: set[int] = set()

    def add(self, piece: Piece, rewards: Array) -> None:
        self._pieces.append((rewards, piece.terminated, piece.truncated))
        self._terminal_steps.update(piece.steps[piece.terminated].tolist())

    def finish(self, episodes: int) -> None:
        rewards, terminated, truncated = map(np.concatenate, zip(*self._pieces, strict=True))
        if (values := ValueRange([rewards])).is_blurred_by_float32(_PRECISION):
            raise SettingError(
                KEY,
                f"the rewards lie between {values.low} and {values.high}, and training uses float32, which rounds their "
                "differences away. Subtract the offset from them.",
            )
        # One episode may have been left open. A payout at the last step shows that the task really ends there.
        has_one_length = len(self._terminal_steps) == 1 and terminated.sum() >= max(2, episodes - 1)
        steps = min(self._terminal_steps, default=0) + 1
        if has_one_length and steps > 1 and not pays_at_the_end(rewards, terminated, terminated | truncated):
            log.warning(
                "%s: every episode ends after %d steps, flagged as terminal. If that is only a time limit, flag it as "
                "one (timeouts, or Minari's truncations), or values will be wrong near the end.", KEY, steps,
            )  # fmt: skip
