"""An `.npz` file with D4RL's keys."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.base.errors import SettingError, suggest
from rltrain.base.trees import Array
from rltrain.data.spaces import EnvSpec, Space
from rltrain.datasets.columns import columns_of
from rltrain.datasets.pieces import KEY, Piece, fault_at

log = logging.getLogger(__name__)

_NEEDED, _OPTIONAL = ("observations", "actions", "rewards", "terminals"), ("timeouts", "next_observations")
_LOOK_ALIKES = {
    "terminals": ("dones", "done", "terminated", "terminations"),
    "timeouts": ("truncated", "truncations"),
    "next_observations": ("next_obs", "next_states"),
}
_CHUNK_BYTES, _MOST_ROWS = 2_000_000, 20_000
# Floats that are all whole numbers, and within this span, are taken for choices.
_MOST_FLOAT_CHOICES, _MOST_CHOICES = 32, 1024


class NpzDataSet:
    declared: EnvSpec | None = None
    has_masks = False

    def __init__(self, path: Path) -> None:
        found = columns_of(path)
        self._columns = {name: found[name] for name in (*_NEEDED, *_OPTIONAL) if name in found}
        self._check_keys(path, [name for name in found if name not in self._columns])
        self._check_shapes()
        self._rows = min(max(1, _CHUNK_BYTES // max(1, self._columns["observations"].row_bytes)), _MOST_ROWS)
        self._terminals, self._timeouts = np.zeros((2, self._columns["rewards"].shape[0]), np.bool_)
        faults = [self._read_flags(name) for name in ("terminals", "timeouts") if name in self._columns]
        self._ends = self._terminals | self._timeouts
        self._ends[-1] = True
        if self._timeouts.sum() > 1 and self._terminals[self._timeouts].all():
            log.warning("%s: every time-out is flagged as terminal too. They are taken for time-outs.", KEY)
            self._terminals &= ~self._timeouts
        self._starts = np.concatenate([[0], np.flatnonzero(self._ends) + 1])
        self.lengths = np.diff(self._starts)
        if fault := next(filter(None, faults), None):
            raise fault_at(*self._place_of(fault[0]), fault[1])

    def spec(self, action_bounds: list[float] | None) -> EnvSpec:
        return EnvSpec(self._observation_space(), self._action_space(action_bounds))

    def pieces(self) -> Iterator[Piece]:
        columns = [self._columns[name].chunks(self._rows) for name in _NEEDED[:3]]
        has_next, jumps = "next_observations" in self._columns, []
        nexts = self._columns["next_observations"].chunks(self._rows) if has_next else itertools.repeat(None)
        starts = range(0, len(self._ends), self._rows)
        for start, (states, later), actions, rewards, given in zip(
            starts, _with_successors(columns[0]), *columns[1:], nexts, strict=False
        ):
            ends = self._ends[start : start + len(states)]
            jumped = ~ends & _differ(given, later) if given is not None else np.zeros_like(ends)
            jumps += (start + np.flatnonzero(jumped))[:1].tolist()
            edges = np.unique([0, *(np.flatnonzero(ends | jumped) + 1), len(states)]).tolist()
            for first, stop in itertools.pairwise(edges):
                last = start + stop - 1
                ending: Any = (
                    "terminated" if self._terminals[last] else "truncated" if (ends | jumped)[stop - 1] else None
                )
                # What follows a termination does not matter.
                final = given if given is not None else states if ending else later
                observations = np.concatenate(
                    [states[first:stop], final[stop - 1 : stop].reshape(1, *states.shape[1:])]
                )
                piece = Piece(
                    *self._place_of(start + first), observations, actions[first:stop], rewards[first:stop], None, ending
                )
                # With no next observation, the step before a time limit is the last one that is known whole.
                is_unfinished = ending == "truncated" and not has_next
                yield piece.split(piece.first_step + stop - first - 1)[0] if is_unfinished else piece
        if jumps:
            log.warning(
                "%s: after episode %d, step %d, the next row does not begin at next_observations, though no flag is set. "
                "Each such place counts as a time limit.", KEY, *self._place_of(jumps[0]),
            )  # fmt: skip

    def _check_keys(self, path: Path, others: list[str]) -> None:
        if masks := [other for other in others if "mask" in other]:
            log.warning("%s: %s is ignored. Action masks come through Minari alone.", KEY, masks[0])
        for name in (*_NEEDED, *_OPTIONAL):
            near = [other for other in others if other in _LOOK_ALIKES.get(name, ()) or suggest(other, [name])]
            if name not in self._columns and (name in _NEEDED or near):
                hint = (
                    f"If {near[0]} is that, rename it."
                    if near
                    else f"It has: {', '.join([*self._columns, *others]) or 'none'}."
                )
                raise SettingError(KEY, f"{path} has no array named {name}. {hint}")

    def _check_shapes(self) -> None:
        for name, column in self._columns.items():
            if column.dtype.kind not in "biuf" or not column.shape or 0 in column.shape:
                raise SettingError(
                    KEY,
                    f"{name} must be numbers with a row for each step, and is {column.dtype} of shape {column.shape}.",
                )
        rows, *row_shape = self._columns["observations"].shape
        for name, column in self._columns.items():
            size = {"actions": None, "observations": None, "next_observations": np.prod(row_shape)}.get(name, 1)
            if column.shape[0] != rows or size not in (None, np.prod(column.shape[1:])):
                raise SettingError(
                    KEY,
                    f"{name} has shape {column.shape}, and observations has {(rows, *row_shape)}. Each array needs a "
                    "row for each step, with all episodes end to end.",
                )

    def _read_flags(self, name: str) -> tuple[int, str] | None:
        """Returns the first row that is no flag, if any, and what is wrong with it."""
        for start, chunk in zip(itertools.count(0, _MOST_ROWS), self._columns[name].chunks(_MOST_ROWS)):
            flags = chunk.reshape(-1)
            (self._terminals if name == "terminals" else self._timeouts)[start : start + _MOST_ROWS] = flags == 1
            if (odd := np.flatnonzero((flags != 0) & (flags != 1))).size:
                return start + int(odd[0]), f"{name} is {flags[odd[0]]}, and must be 0 or 1"
        return None

    def _place_of(self, row: int) -> tuple[int, int]:
        episode = int(self._starts.searchsorted(row, "right")) - 1
        return episode, row - int(self._starts[episode])

    def _observation_space(self) -> Space:
        column = self._columns["observations"]
        if column.dtype.kind in "iu" and column.row_bytes == column.dtype.itemsize:
            spans = [self._span(name) for name in ("observations", "next_observations") if name in self._columns]
            low, high = min(int(span[0].item()) for span in spans), max(int(span[1].item()) for span in spans)
            if low >= 0 and high < _MOST_CHOICES:
                return spaces.Discrete(high + 1)
        if column.dtype == np.uint8 and len(column.shape) > 2:
            return spaces.Box(0, 255, column.shape[1:], np.uint8)
        return spaces.Box(-np.inf, np.inf, column.shape[1:] or (1,), np.float32)

    def _action_space(self, bounds: list[float] | None) -> Space:
        column = self._columns["actions"]
        shape = column.shape[1:] or (1,)
        if bounds:
            return spaces.Box(bounds[0], bounds[1], shape, np.float32)
        low, high, are_whole = self._span("actions")
        if are_whole and (high - low < (_MOST_FLOAT_CHOICES if column.dtype.kind == "f" else _MOST_CHOICES)).all():
            counts, start = (high - low + 1).astype(np.int64), low.astype(np.int64)
            if counts.size == 1:
                return spaces.Discrete(counts.item(), start=start.item())
            return spaces.MultiDiscrete(counts, start=start)
        # That is D4RL's range. A policy is kept to what the data shows, where that is a much smaller part of it.
        if low.min() >= -1 and high.max() <= 1 and low.max() < -0.9 and high.min() > 0.9:
            return spaces.Box(-1, 1, shape, np.float32)
        return spaces.Box(low.reshape(shape).astype(np.float32), high.reshape(shape).astype(np.float32))

    def _span(self, name: str) -> tuple[Array, Array, bool]:
        """Each column's least and greatest, and whether all are whole. What is not finite is refused later, by its place."""
        low, high, are_whole = np.array(np.inf), np.array(-np.inf), True
        for chunk in self._columns[name].chunks(self._rows):
            values = np.nan_to_num(chunk.astype(np.float64), posinf=0, neginf=0)
            low, high = np.minimum(low, values.min(axis=0)), np.maximum(high, values.max(axis=0))
            are_whole &= bool((values == values.round()).all())
        return low, high, are_whole


def _with_successors(chunks: Iterator[Array]) -> Iterator[tuple[Array, Array]]:
    """Each chunk, with the row after each of its rows. The file's last row has none, and gets itself."""
    for chunk, following in itertools.pairwise(itertools.chain(chunks, [None])):
        assert chunk is not None
        yield chunk, np.concatenate([chunk[1:], chunk[-1:] if following is None else following[:1]])


def _differ(first: Array, second: Array) -> Array:
    """By rows, beyond float32's rounding."""
    are_close = np.isclose(first.reshape(second.shape), second, rtol=1e-6, atol=0, equal_nan=True)
    return np.asarray(~are_close.reshape(len(second), -1).all(axis=1))
