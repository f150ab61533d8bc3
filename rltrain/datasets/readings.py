"""The columns of one or more table files, end to end, with NaN for each missing reading."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from rltrain.datasets.casting import Caster, Times
from rltrain.datasets.dataset import KEY
from rltrain.datasets.roles import Roles
from rltrain.datasets.shelf import Shelf
from rltrain.datasets.table_file import Engine, TableFile
from rltrain.system.resources import check_memory
from rltrain.utils.errors import SettingError, describe
from rltrain.utils.imports import locate
from rltrain.utils.trees import Array

# Beside its observation and action: a row's scalars in replay, and its flags and rewards while it is loaded.
_BYTES_PER_ROW = 80


class Readings:
    def __init__(self, engine: Engine, paths: Sequence[Path], roles: Roles) -> None:
        """Refuses a wrong name, or a table that cannot fit, before it reads any file whole."""
        wanted = [*roles.observations, *roles.actions, *filter(None, (roles.time, roles.episode, roles.terminal))]
        self.files = [TableFile(engine, path, wanted) for path in paths]
        self.casters = [Caster(file, roles.missing or ()) for file in self.files]
        first = self.files[0]
        self.roles = roles = roles.completed_by(first.names)
        for key in ("observations", "actions"):
            if not getattr(roles, key):
                problem = f"name the columns of {first.path} that are the {key}, as in data.{key}=[a,b]."
                raise SettingError(f"data.{key}", f"{problem} {first.listing()}")
        is_code = roles.reward and re.fullmatch(r"[\w.]+:[\w.]+", roles.reward) and first.position(roles.reward) is None
        self.reward_function = locate("data.reward", str(roles.reward)) if is_code else None
        keyed = {"observations": roles.observations, "actions": roles.actions, "terminal": [roles.terminal]}
        keyed |= {"reward": [None if is_code else roles.reward], "source": [*roles.next_observations, *roles.masks]}
        self.keys = {name: f"data.{key}" for key, names in keyed.items() for name in names if name}
        """The columns that a step needs, with the key that names each."""
        self._check_names()
        rows, width = sum(file.estimated_rows for file in self.files), len(roles.observations) + len(roles.actions)
        check_memory(KEY, f"about {rows:,} rows of {width} columns", rows * (4 * width + _BYTES_PER_ROW))
        self._shelf, self.sizes = Shelf(), list[int]()
        codes = np.array([code for code in roles.missing or () if not isinstance(code, str)], np.float64)
        with np.errstate(over="ignore"):
            self._codes = np.r_[codes, codes.astype(np.float32)]
        self.times: Array | None = None
        self.episodes: Array | None = None
        self.has_clock = False
        """Whether the times are in seconds, and not in a unit of the file's own."""

    def load(self) -> None:
        roles, times, episodes = self.roles, list[Times](), list[Array]()
        for file, caster in zip(self.files, self.casters, strict=True):
            positions = {name: file.require(key, name) for name, key in self.keys.items()}
            labels = [file.require("data.episode", roles.episode)] if roles.episode else []
            time = file.require("data.time", roles.time) if roles.time else None
            with caster.scan(sorted(set(positions.values())), labels, time) as scan:
                for name, values in zip(positions, scan.numbers(list(positions.values())), strict=True):
                    self._add(name, values)
                self.sizes.append(len(values))
                episodes += map(scan.labels, labels)
                times += [] if time is None else [scan.times(time)]
        if not sum(self.sizes):
            raise self.files[0].fault("has no rows below its header")
        self.episodes = np.concatenate(episodes) if episodes else None
        self.times = self._agreed(times) if times else None

    def __getitem__(self, name: str) -> Array:
        """A column that no key names costs another pass over the files."""
        if name not in self._shelf:
            for caster in self.casters:
                with caster.scan([position := caster.file.require("data.reward", name)]) as scan:
                    self._add(name, next(scan.numbers([position])))
        return self._shelf[name]

    def rewards(self, rows: Array) -> tuple[Array, list[str]]:
        """What the user's function pays for these rows, and the columns that it has read."""
        columns, function = _Columns(self, rows), self.reward_function
        assert function
        try:
            with np.errstate(all="ignore"):
                rewards = np.asarray(function(columns), np.float64)
        except SettingError:
            raise
        except Exception as error:
            raise SettingError("data.reward", f"{self.roles.reward} failed: {describe(error)}") from error
        if rewards.shape not in ((len(rows),), (len(rows), 1)):
            problem = f"must return one reward for each of the {len(rows):,} rows, and not the shape {rewards.shape}."
            raise SettingError("data.reward", f"{self.roles.reward} {problem}")
        return rewards.ravel(), list(columns.used)

    def _check_names(self) -> None:
        optional = {"data.time": self.roles.time, "data.episode": self.roles.episode}
        for file in self.files:
            for name, key in (*self.keys.items(), *((name, key) for key, name in optional.items() if name)):
                file.require(key, name)
        inputs = [self.files[0].position(name) for name in self.roles.observations]
        for name in (name for name in self.roles.actions if self.files[0].position(name) in inputs):
            raise SettingError(
                "data.observations", f"{name!r} is also an action, which the policy would only copy. Leave it out here."
            )

    def _add(self, name: str, values: Array) -> None:
        is_flag = name == self.roles.terminal or name in self.roles.masks
        is_missing = ~np.isfinite(values) | np.isin(values, () if is_flag else self._codes)
        self._shelf.add(name, np.where(is_missing, np.nan, values) if is_missing.any() else values)

    def _agreed(self, times: list[Times]) -> Array:
        """A file whose dates fit both orders takes the order that the other files have."""
        shown = {order for own in times if len(own.readings) == 1 for order in own.readings} - {"number"}
        has_clock = {
            key != "number" for own in times for key, found in own.readings.items() if np.isfinite(found).any()
        }
        if len(has_clock) > 1:
            raise SettingError("data.time", "some files have dates in it, and others plain numbers. Export them alike.")
        self.has_clock, parts = any(has_clock), []
        for file, own in zip(self.files, times, strict=True):
            if len(own.readings) > 1 and own.example and len(shown) != 1:
                raise file.fault(
                    f"has dates such as {own.example!r} in column {self.roles.time!r}, which are ambiguous: the day or the "
                    "month may come first. Write them as YYYY-MM-DD"
                )
            parts.append(own.readings[min(own.readings, key=lambda order: order not in shown)])
        return np.concatenate(parts)


class _Columns(Mapping[str, Array]):
    """What a reward function is given. Each look-up reads a fresh array, which the function may change.

    A column with no number in it, such as a controller's mode, is given as text.
    """

    def __init__(self, readings: Readings, rows: Array) -> None:
        self._readings, self._rows, self._file = readings, rows, readings.files[0]
        self.used: dict[str, None] = {}

    def __getitem__(self, name: str) -> Array:
        try:
            readings, position = self._readings, self._file.require("data.reward", name)
        except SettingError as error:
            raise KeyError(error.problem) from None
        if readings.times is not None and position == self._file.position(str(readings.roles.time)):
            return np.asarray(readings.times[self._rows])
        name = next((known for known in readings.keys if self._file.position(known) == position), name)
        if np.isnan(values := readings[name]).all():
            values = np.concatenate([file.texts(file.require("data.reward", name)) for file in readings.files])
        else:
            self.used[name] = None
        return np.asarray(values[self._rows])

    def __contains__(self, name: object) -> bool:
        return self._file.position(str(name)) is not None

    def __iter__(self) -> Iterator[str]:
        return filter(None, self._file.names)

    def __len__(self) -> int:
        return len(list(iter(self)))
