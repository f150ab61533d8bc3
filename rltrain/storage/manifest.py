"""`sweep.json`: every job that a sweep's folder has been given, and how they were launched."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rltrain.storage.folder import RunFolder
from rltrain.storage.migrations import FORMAT, migrate_manifest
from rltrain.system.files import patiently, write_text
from rltrain.utils.budget import budget_of, clock_of
from rltrain.utils.errors import RltrainError
from rltrain.utils.overrides import typed_values, varying_keys

FILE_NAME = "sweep.json"


@dataclass
class Job:
    name: str
    overrides: list[str]
    config: dict[str, Any]
    """Validated, with `auto` and `null` not yet filled in."""
    tuned: str | None
    config_files: dict[str, str] = field(default_factory=dict)
    """The hash of each of the user's that it was composed from."""
    command: list[str] = field(default_factory=list)
    """The one that would run it alone."""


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

    def save(self) -> None:
        jobs = [vars(job) for job in self.jobs.values()]
        saved = {"format": FORMAT, "launcher": self.launcher, "search": self.search, "jobs": jobs}
        write_text(self.file, json.dumps(saved) + "\n")

    def folder_of(self, job: Job) -> RunFolder:
        return RunFolder(self.folder / job.name)

    def swept_keys(self) -> list[str]:
        """Those that vary at one seed. A key that was only typed along with some later seeds compares nothing."""
        by_seed = defaultdict(list)
        for job in self.jobs.values():
            by_seed[job.config["seed"]].append(typed_values(job.overrides))
        return list(dict.fromkeys(key for typed in by_seed.values() for key in varying_keys(typed)))

    def least_budget(self, job: Job) -> int:
        """An extension may be taken back as far as it has not been trained yet."""
        folder, budget = self.folder_of(job), budget_of(job.config)
        if not folder.config_file.exists():
            return int(job.config["trainer"]["schedule_steps"] or 1)
        began_with = folder.config()["trainer"]["schedule_steps"]
        return int(min(budget, max(began_with, clock_of(folder.summary())[0])))
