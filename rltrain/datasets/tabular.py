"""CSV and Parquet logs as a data set, with an account of how their rows became episodes."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.datasets import spaces
from rltrain.datasets.dataset import KEY, Column, Transitions
from rltrain.datasets.readings import Readings
from rltrain.datasets.roles import Roles
from rltrain.datasets.shelf import Shelf
from rltrain.datasets.table import ReadRules, TableDataSet
from rltrain.datasets.table_file import open_engine
from rltrain.datasets.timeline import Timeline
from rltrain.specs.columns import column_count, from_columns
from rltrain.specs.spaces import EnvSpec, Space, space_tree
from rltrain.utils.errors import SettingError
from rltrain.utils.numbers import counted
from rltrain.utils.trees import Array, leaves

log = logging.getLogger(__name__)

# A value is an outlier if it lies this many times the other values' range beyond them, or once if it is a usual fault code.
_FAR = 10
_USUAL_CODES = re.compile(r"-?(9{3,}(\.\d+)?|3276[78]|6553[56]|214748364[78]|429496729[56]|[\d.]+e\+[23]\d+)")
_FLOAT32_ERROR = 2.0**-24
# These are shelved beside the columns, under names that no column can have.
_ROWS, _REWARDS = "\0rows", "\0rewards"
_SECONDS_OF_A_DAY = 86_400


class TabularDataSet(TableDataSet):
    def __init__(self, paths: Sequence[Path], roles: Roles, rules: ReadRules, env: EnvSpec | None) -> None:
        """`env` has the spaces of one frame, if the run has an env."""
        self._paths, self._env, self._rules, self._shelf = paths, env, rules, Shelf()
        self._ranges: dict[str, tuple[float, float]] = {}
        self._notes: list[str] = []
        self._warnings: list[str] = []
        with open_engine() as engine:
            readings = Readings(engine, paths, roles)
            self._roles = roles = readings.roles
            self._check_roles(readings)
            readings.load()
            self._sizes = readings.sizes
            if any(caster.decimal_marks == {","} for caster in readings.casters):
                self._notes.append("The numbers have decimal commas, so 1,239 would be 1.239.")
            columns = self._episodes(readings)
        self.observation_names, self.action_names = tuple(roles.observations), tuple(roles.actions)
        named = {"observations": roles.observations, "next_observations": roles.next_observations}
        for key, names in (named | {"actions": roles.actions, "action_masks": roles.masks}).items():
            if names:
                space = (env.action_space if key == "actions" else env.observation_space) if env else None
                columns[key] = self._shelf.matrix(names, self._float_type(names, space))
        super().__init__(columns, rules)

    def spec(self, action_bounds: list[float] | None) -> EnvSpec:
        """Whole numbers are often a valve's percentage, so they are discrete only in a recording of an env."""
        if self._roles.is_recorded:
            return super().spec(action_bounds)
        observations = spaces.observation_space(self._observations)
        extremes = np.array([self._ranges[name] for name in self.action_names], self._actions.dtype).T
        return EnvSpec(observations, spaces.continuous_action_space(Column.of(extremes), action_bounds))

    def chunks(self) -> Iterator[Transitions]:
        for chunk in super().chunks():
            if env := self._env:
                chunk = replace(
                    chunk,
                    observations=from_columns(env.observation_space, chunk.observations),
                    next_observations=from_columns(env.observation_space, chunk.next_observations),
                    actions=from_columns(env.action_space, chunk.actions),
                )
            yield chunk

    def fault(self, row: int, steps_ahead: int, problem: str) -> SettingError:
        ahead = 0 if self._roles.next_observations else steps_ahead
        return SettingError(KEY, f"{self._place(int(self._shelf[_ROWS][row + ahead]))}: {problem}.")

    def report(self) -> None:
        count, roles = len(self._paths), self._roles
        log.info(
            "Read %s rows from %s, and kept %s in %s%s.",
            f"{sum(self._sizes):,}", self._paths[0].name if count == 1 else f"{count} files", f"{self.lengths.sum():,}",
            counted(len(self.lengths), "episode"), self._step,
        )  # fmt: skip
        shown = [("observation", name, name) for name in roles.observations]
        shown += [("action", name, name) for name in roles.actions]
        shown += [("for reward", name, name) for name in self._reward_inputs]
        shown += [("reward", roles.reward, _REWARDS)] if roles.reward else []
        width = max(len(name) for _, name, _ in shown)
        for role, name, key in shown:
            log.info("  %-11s  %-*s  %.7g to %.7g", role, width, name, *np.add(self._ranges[key], 0))
        for note in self._notes:
            log.info("  %s", note)
        for warning in self._warnings:
            log.warning("%s", warning)

    def _check_row_order(self, needs_outcomes: bool) -> None:
        """Timestamps settle the order, so no guess is needed."""
        if self._next or not self._roles.time:
            super()._check_row_order(needs_outcomes)

    def _check_episode_boundaries(self, has_is_first: bool) -> None:
        if not (self._roles.time or self._roles.is_recorded):
            super()._check_episode_boundaries(has_is_first)

    def _check_roles(self, readings: Readings) -> None:
        roles, file = self._roles, readings.files[0]
        if self._rules.needs_outcomes and not roles.reward:
            problem = "this agent needs rewards. Name a column or a module:function, or use agent=bc."
            raise SettingError("data.reward", f"{problem} {file.path}: {file.listing()}")
        if env := self._env:
            for key, space in (("observations", env.observation_space), ("actions", env.action_space)):
                if (given := len(getattr(roles, key))) != (needed := column_count(space)):
                    problem = f"names {counted(given, 'column')}, and the env's {space} needs {needed}."
                    raise SettingError(f"data.{key}", problem)
        if not (roles.time or roles.is_recorded):
            self._notes.append("With no data.time, each row is taken to follow the one above it.")
            for name in [name for name in file.names if re.search("time|date", name, re.IGNORECASE)][:1]:
                self._warnings.append(
                    f"data.time is not set, so gaps and the rows' order are unchecked. If {name!r} is the time, name it."
                )

    def _episodes(self, readings: Readings) -> dict[str, Column]:
        """Shelves the complete rows in order, and returns their rewards and end flags."""
        roles, names = self._roles, list(readings.keys)
        timeline = Timeline(readings.sizes, readings.times, readings.episodes, lambda: map(readings.__getitem__, names))
        rows, dropped = timeline.rows, timeline.dropped
        self._step = _step_text(timeline.step, readings.has_clock)
        self._check_dates(readings, timeline)
        rewards, used = readings.rewards(rows) if readings.reward_function and len(rows) else (None, [])
        self._reward_inputs = [name for name in used if name not in names]
        names += self._reward_inputs
        is_kept = np.ones(len(rows), np.bool_)

        def drop(reason: str, values: Array) -> None:
            is_missing = ~np.isfinite(values) & is_kept
            dropped[reason], is_kept[is_missing] = rows[is_missing], False

        for name in names:
            drop(f"no reading of {name}", readings[name][rows])
        if readings.episodes is not None:
            drop(f"no {roles.episode}", readings.episodes[rows])
        if rewards is not None:
            drop(f"a reward from {roles.reward} that is NaN or infinite", rewards)
        ends = self._ends_of(timeline, is_kept)
        kept = rows[is_kept]
        self._shelf.add(_ROWS, kept)
        for name in names:
            self._shelve(name, readings[name][kept])
        terminals = np.zeros(len(kept), np.bool_)
        if roles.terminal:
            for row in np.flatnonzero(~np.isin(flags := self._shelf[roles.terminal], (0, 1)))[:1]:
                raise self.fault(row, 0, f"{roles.terminal} is {flags[row]:g}, and data.terminal must be 0 or 1")
            terminals = flags == 1
        columns = {"terminals": Column.of(terminals), "timeouts": Column.of(ends & ~terminals)}
        if roles.reward:
            self._shelve(_REWARDS, self._shelf[roles.reward] if rewards is None else rewards[is_kept])
            columns["rewards"] = self._shelf.matrix([_REWARDS], np.float64)
        return columns

    def _check_dates(self, readings: Readings, timeline: Timeline) -> None:
        if readings.times is None or not readings.has_clock or self._roles.episode or not len(timeline.rows):
            return
        if (times := readings.times[timeline.rows]).max() < _SECONDS_OF_A_DAY and (np.diff(times) < 0).any():
            raise SettingError(
                "data.time",
                f"{self._roles.time!r} has times of several days and no dates, so a gap of whole days would go unnoticed. "
                "Put the date and the time in one column, or name the date's column in data.episode.",
            )

    def _ends_of(self, timeline: Timeline, is_kept: Array) -> Array:
        """For each row that is kept, whether an episode ends there. Notes the reasons, and refuses if too little is left."""
        total, notes = sum(self._sizes), list(dict.fromkeys(timeline.notes))
        for reason, rows in timeline.dropped.items():
            if len(rows):
                notes.append(f"Dropped {counted(len(rows), 'row')} with {reason}, first at {self._place(rows.min())}.")
        goes_on = is_kept[:-1].copy()
        for reason, is_cut in (timeline.breaks | {"a missing reading": ~is_kept[1:]}).items():
            if len(cuts := np.flatnonzero(is_cut & goes_on)):
                first = self._place(timeline.rows[cuts[0]])
                notes.append(f"Ended {counted(len(cuts), 'episode')} at {reason}, first after {first}.")
                goes_on[cuts] = False
        share = np.count_nonzero(is_kept) / total
        needs_no_next_row = self._roles.terminal or (self._roles.episode and not self._rules.needs_outcomes)
        if not (goes_on.any() or (needs_no_next_row and share >= 0.5)):
            raise SettingError(KEY, " ".join([f"no two of its {total:,} rows are consecutive and complete.", *notes]))
        if share < 0.5:
            self._warnings.append(f"{KEY}: only {share:.0%} of the rows can be used.")
        self._notes += notes
        return np.asarray(~np.r_[goes_on, False][is_kept])

    def _shelve(self, name: str, values: Array) -> None:
        roles = self._roles
        self._shelf.add(name, values)
        self._ranges[name] = low, high = values.min(), values.max()
        if roles.is_recorded or name in (roles.terminal, _REWARDS) or low == high:
            return
        for extreme, others in ((low, values > low), (high, values < high)):
            least, most = values.min(where=others, initial=np.inf), values.max(where=others, initial=-np.inf)
            text = f"{extreme:.10g}"
            is_code = _USUAL_CODES.fullmatch(text)
            spread = most - least or (max(abs(most), 1) if is_code else np.inf)
            if max(least - extreme, extreme - most) <= (1 if is_code else _FAR) * spread:
                continue
            problem = (
                f"{name} is {text} at {self._place(int(self._shelf[_ROWS][others.argmin()]))}, and otherwise {least:g} "
                f"to {most:g}. If that stands for no reading, add it, as in data.missing=[{text}]."
            )
            if is_code and roles.missing is None:
                raise SettingError("data.missing", f"{problem} If it is real, add data.missing=[].")
            if name != roles.reward:
                self._warnings.append(f"data.missing: {problem}")

    def _float_type(self, names: Sequence[str], space: Space | None) -> Any:
        """Rounding to float32 at once makes a float32's shortest text, and the float32 itself, the same number."""
        low, high = np.array([self._ranges[name] for name in names]).T
        is_fine = (low == high) | (_FLOAT32_ERROR * np.maximum(-low, high) <= spaces.PRECISION * (high - low))
        fits = np.maximum(-low, high).max() <= np.finfo(np.float32).max
        if space is not None and any(leaf.dtype != np.float32 for leaf in leaves(space_tree(space))):
            return np.float64
        return np.float32 if is_fine.all() and fits else np.float64

    def _place(self, row: int) -> str:
        file = int(np.cumsum(self._sizes).searchsorted(row, "right"))
        return f"data row {row - sum(self._sizes[:file]) + 1:,} of {self._paths[file].name}"


def _step_text(step: float | None, has_clock: bool) -> str:
    if step is None:
        return ""
    return f", with a time step of {round(step, 6):g} s" if has_clock else f", with a time step of {step:g}"
