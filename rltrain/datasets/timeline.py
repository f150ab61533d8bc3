"""Puts a table's rows in the order of time, and finds where one row does not lead to the next."""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array

# An interval that differs from the usual one by more than this share of it is not one step.
_JITTER = 0.5
# A file in which this share of the intervals runs against the rest has no order of its own.
_DISORDER = 0.25


class Timeline:
    """Rows are numbered from 0, with all files end to end."""

    def __init__(
        self, sizes: list[int], times: Array | None, episodes: Array | None, columns: Callable[[], Iterable[Array]]
    ) -> None:
        """`sizes` has each file's number of rows. `columns` yields the readings, by which a copy of a row is known."""
        self.rows = np.arange(sum(sizes))
        self.step: float | None = None
        self.notes: list[str] = []
        self.dropped: dict[str, Array] = {}
        """By reason, the rows that are not in `rows`."""
        self.breaks: dict[str, Array] = {}
        """By reason, whether each of `rows` but the last is cut off from the next."""
        if times is not None:
            self._order(np.split(self.rows, np.cumsum(sizes)[:-1]), times, episodes)
            self._drop_repeats(times, episodes, columns)
        changes = np.zeros(max(0, len(self.rows) - 1), np.bool_)
        if episodes is not None:
            self.breaks["a change of episode"] = changes = np.abs(np.diff(episodes[self.rows])) > 0
        if times is None:
            self.breaks["the end of a file"] = np.isin(self.rows[1:], np.cumsum(sizes)) & ~changes
        elif (is_forward := ((intervals := np.diff(times[self.rows])) > 0) & ~changes).any():
            self.step = float(np.quantile(intervals[is_forward], 0.5, method="lower"))
            self.breaks["a gap in time"] = is_forward & (intervals > (1 + _JITTER) * self.step)
            self.breaks["an interval of under half a step"] = is_forward & (intervals < (1 - _JITTER) * self.step)
            self.breaks["a clock that goes back"] = ~is_forward & ~changes
        else:
            self.breaks["a clock that goes back"] = ~changes

    def _order(self, files: list[Array], times: Array, episodes: Array | None) -> None:
        """Sorting is the last resort, since it would interleave the two passes of an hour that the clock repeats."""
        has_time = np.isfinite(times)
        self.dropped["no time, or too few cells"], ordered = np.flatnonzero(~has_time), []
        for rows in filter(len, (rows[has_time[rows]] for rows in files)):
            # The usual interval would then be one that spans a dropped row.
            if 2 * np.count_nonzero(np.diff(rows) > 1) >= len(rows) - 1 > 1:
                problem = "most rows with a time are followed by one with none, as with merged cells."
                raise SettingError("data.time", f"{problem} Write the time in every row.")
            intervals = np.diff(times[rows])
            backward = int((intervals < 0).sum()) / max(1, int((intervals != 0).sum()))
            if backward > 1 - _DISORDER:
                self.notes.append("The newest row comes first, so the rows were reversed.")
                rows = rows[::-1]
            elif backward > _DISORDER:
                self.notes.append("The rows were in no order, and were sorted by time.")
                rows = rows[times[rows].argsort(kind="stable")]
            ordered.append(rows)
        self.rows = np.concatenate([self.rows[:0], *sorted(ordered, key=lambda rows: times[rows[0]])])
        if episodes is not None and 2 * np.count_nonzero(np.diff(labels := episodes[self.rows])) > len(labels):
            _, firsts, which = np.unique(labels, return_index=True, return_inverse=True)
            self.rows = self.rows[firsts[which].argsort(kind="stable")]

    def _drop_repeats(self, times: Array, episodes: Array | None, columns: Callable[[], Iterable[Array]]) -> None:
        if (np.diff(times[self.rows]) > 0).all():
            return
        keys = [times] if episodes is None else [times, episodes]
        by_time = self.rows[np.lexsort([key[self.rows] for key in keys])]
        earlier, later = by_time[:-1], by_time[1:]
        for values in itertools.chain(keys, columns()):
            is_same = (values[earlier] == values[later]) | (np.isnan(values[earlier]) & np.isnan(values[later]))
            earlier, later = earlier[is_same], later[is_same]
            if not len(later):
                break
        self._drop("the same time and readings as another row", np.isin(self.rows, later))
        is_tied = np.logical_and.reduce([np.diff(key[self.rows]) == 0 for key in keys])
        is_in_doubt = np.r_[is_tied, False] | np.r_[False, is_tied]
        if is_in_doubt.mean() > 0.5:
            raise SettingError(
                "data.time",
                f"{is_in_doubt.mean():.0%} of the rows repeat the time of a neighbour. If they are of several units, name "
                "the unit's column in data.episode. If the times are rounded, as Excel rounds them to minutes, export "
                "them in full. If each row holds one tag, export a column for each tag.",
            )
        self._drop("a repeated time and other readings", is_in_doubt)

    def _drop(self, reason: str, is_dropped: Array) -> None:
        self.dropped[reason], self.rows = self.rows[is_dropped], self.rows[~is_dropped]
