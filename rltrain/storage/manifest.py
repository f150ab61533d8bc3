"""`sweep.json`: every job that a sweep's folder has been given, and how they were launched."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rltrain.storage.folder import RunFolder
from rltrain.storage.migrations import FORMAT
from rltrain.storage.migrations.sweeps import migrate_manifest
from rltrain.system.files import patiently, write_text
from rltrain.utils.budget import Budget, clock_of
from rltrain.utils.errors import RltrainError
from rltrain.utils.overrides import typed_values, varying_keys

FILE_NAME = "sweep.json"


@dataclass
class Job:
    """A run as it was asked for, alone or in a sweep."""

    config: dict[str, Any]
    """In the form that is stored, with each `auto` still open. A sweep has validated it."""
    command: list[str]
    """The one that runs this job alone."""
    overrides: list[str] = field(default_factory=list)
    tuned: str | None = None
    """The preset that applies."""
    config_files: dict[str, str] = field(default_factory=dict)
    """The hash of each of the user's files that the config was composed from."""
    name: str = ""
    """In a sweep, its folder's name."""


class Manifest:
    def __init__(self, folder: Path) -> None:
        self.folder, self.file = folder, folder / FILE_NAME
        try:
            empty = {"format": FORMAT, "jobs": []}
            saved: Any = json.loads(patiently(self.file.read_bytes)) if self.file.exists() else empty
            if saved["format"] > FORMAT:
                raise RltrainError(f"{self.file} has format {saved['format']}. Upgrade rltrain.")
            saved = migrate_manifest(saved)
            self.jobs = {job["name"]: Job(**job) for job in saved["jobs"]}
        except (ValueError, KeyError, TypeError) as error:
            raise RltrainError(
                f"{self.file} is damaged ({error}). Delete it, and run the sweep's command again."
            ) from None
        self.launcher: dict[str, Any] = saved.get("launcher", {})
        self.search: list[str] | None = saved.get("search")
        """The arguments of an Optuna search, whose jobs are not known beforehand."""
        self._defaults: dict[str, str] = saved.get("defaults", {})
        """The values with which new jobs train as the stored ones did, where an earlier release had other defaults."""

    def save(self) -> None:
        jobs = [vars(job) for job in self.jobs.values()]
        saved = {"format": FORMAT, "launcher": self.launcher, "search": self.search, "defaults": self._defaults}
        write_text(self.file, json.dumps(saved | {"jobs": jobs}) + "\n")

    def with_defaults(self, overrides: Sequence[str]) -> list[str]:
        """The overrides that give the same job outside this sweep."""
        typed = typed_values(overrides)
        return [*overrides, *(f"{key}={value}" for key, value in self._defaults.items() if key not in typed)]

    def folder_of(self, job: Job) -> RunFolder:
        return RunFolder(self.folder / job.name)

    def swept_keys(self) -> list[str]:
        """The keys that the sweep compares: those that vary among the jobs of one seed."""
        by_seed = defaultdict(list)
        for job in self.jobs.values():
            by_seed[job.config["seed"]].append(typed_values(job.overrides))
        return list(dict.fromkeys(key for typed in by_seed.values() for key in varying_keys(typed)))

    def least_budget(self, job: Job) -> int:
        """The shortest budget that the job may be given. An extension may be taken back as far as it is still untrained."""
        if not (folder := self.folder_of(job)).config_file.exists():
            return int(job.config["trainer"]["schedule_steps"] or 1)
        budget = replace(Budget.stored(job.config), schedule_length=Budget.stored(folder.config()).schedule_length)
        summary = folder.summary()
        return budget.shortest(clock_of(summary)[0], summary.get("budget_changed_at") is not None)
