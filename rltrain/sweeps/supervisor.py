"""Stands between any Hydra sweeper and any launcher."""

import contextlib
import functools
import logging
import math
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, flag_override

from rltrain.config.arguments import config_flags
from rltrain.config.comparing import check_same_run, goal_of
from rltrain.config.composed import for_resume
from rltrain.config.schema import Config
from rltrain.config.secrets import warn_of_changed_variables
from rltrain.run.provenance import edited_files
from rltrain.run.task import TaskWatch
from rltrain.storage.folder import RunFolder, describe_score, score_of, shown_path
from rltrain.storage.manifest import Job, Manifest
from rltrain.storage.task import evaluation_settings, listing
from rltrain.sweeps.launchers import launcher_for
from rltrain.utils.budget import clock_of, length_of, position_of
from rltrain.utils.errors import RltrainError, SettingError, describe
from rltrain.utils.imports import load_libraries
from rltrain.utils.overrides import typed_values

if TYPE_CHECKING:
    from rltrain.sweeps.planning import Planner

log = logging.getLogger(__name__)

_POLL_SECONDS = 5.0


class Supervisor:
    """Validates every job first, launches those that have work left, and reads the results from their folders.

    Hydra's sweepers get it in place of their launcher.
    """

    def __init__(self, context: HydraContext, config: DictConfig, arguments: list[str], held: contextlib.ExitStack):
        """`held` keeps the folder's lock until the sweep is over."""
        if config.hydra.sweep._get_node("subdir")._value() != "${hydra.job.num}":
            raise SettingError("hydra.sweep.subdir", "is unused: each job's folder is named for what varies.")
        folder = RunFolder(config.hydra.sweep.dir)
        if folder.summary_file.exists():
            raise RltrainError(f"{folder.path} is a single run's folder. Choose another hydra.sweep.dir.")
        held.enter_context(folder)
        held.callback(_remove_if_refused, folder)
        self._context, self._config, self.arguments = context, config, arguments
        self.jobs: dict[str, Job] = {}
        """Those of this command. The manifest also has those of earlier ones."""
        self._env_edits: dict[str, list[str]] = {}
        """For each finished job, what has changed in its training env since."""
        self._outdated: dict[str, dict[str, Any]] = {}
        """The summaries of finished jobs whose evaluation has changed. Such a job is done once it has written another."""
        launcher: Any = OmegaConf.to_container(config.hydra.launcher)
        self.manifest = Manifest(folder.path)
        self.manifest.launcher = launcher
        self.is_serial = launcher["_target_"].endswith(".BasicLauncher")
        self._is_local = self.is_serial or launcher["_target_"].endswith(".JoblibLauncher")
        self._launcher = launcher_for(self.manifest, context, config)

    @functools.cached_property
    def planner(self) -> "Planner":
        # It imports torch, which resuming a sweep does not need in this process.
        load_libraries("rltrain.sweeps.planning")
        from rltrain.sweeps.planning import Planner

        return Planner(self.manifest, self._context, self._config, config_flags(self.arguments), self._is_local)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        if self.manifest.search:
            raise RltrainError(f"{self.manifest.folder} holds an Optuna search. Choose another hydra.sweep.dir.")
        log.info("Checking %d jobs.", len(job_overrides))
        jobs = self.planner.plan(job_overrides)
        scores, status = self.run(jobs, announce=True), JobStatus.COMPLETED
        return [JobReturn(job.overrides, status=status, _return_value=scores.get(job.name, math.nan)) for job in jobs]

    def run(self, jobs: Sequence[Job], announce: bool = False) -> dict[str, float]:
        """Returns, by name, the score of each job that has finished on the present task."""
        unique = {job.name: job for job in jobs}
        self.jobs |= unique
        finished = {name: job for name, job in unique.items() if not self._has_work_left(job)}
        if announce:
            some = f", of which {len(finished)} have finished already" if finished else ""
            log.info("Jobs: %d%s.", len(unique), some)
            self.warn_of_edits(list(finished.values()))
            log.info("Tuned settings: %s.", ", ".join(sorted({job.tuned for job in jobs if job.tuned})) or "none")
            log.info("Folder: %s", shown_path(self.manifest.folder))
        if waiting := [job for name, job in unique.items() if name not in finished]:
            with contextlib.nullcontext() if self._is_local else self._watching(waiting):
                self._launcher.train(self.manifest, waiting)
        current = (job for job in jobs if self._is_done(job) and not self._env_edits.get(job.name))
        return {job.name: score_of(self._summary(job)) for job in current}

    def conclude(self, offers_resume: bool = True) -> int:
        """Lists the jobs that were run since the last call, and returns how many of them have not finished."""
        jobs, self.jobs = self.jobs, {}
        if not jobs:
            return 0
        width, folder = max(map(len, jobs)), shown_path(self.manifest.folder)
        log.info("\n%s", "\n".join(f"{name:{width}}  {self._status(job)}" for name, job in jobs.items()))
        unfinished = sum(not self._is_done(job) for job in jobs.values())
        if unfinished and offers_resume:
            log.info("To go on: rltrain resume %s", folder)
        if unfinished < len(jobs):
            log.info("To compare: rltrain report %s\nCurves: tensorboard --logdir %s", folder, folder)
        return unfinished

    def warn_of_edits(self, finished: Sequence[Job]) -> None:
        if finished:
            warn_of_changed_variables(finished[0].config, self._summary(finished[0]).get("provenance", {}))
        edits = [self._env_edits.get(job.name) or edited_files(job.config, self._summary(job)) for job in finished]
        if names := sorted({name for edited in edits for name in edited}):
            count = sum(map(bool, edits))
            log.warning("%s since %d of the jobs finished. They are not run again.", listing(names), count)

    def _summary(self, job: Job) -> dict[str, Any]:
        return self.manifest.folder_of(job).summary()

    def _has_work_left(self, job: Job) -> bool:
        """A finished job is evaluated again if its evaluation has changed, unless its training env has too."""
        if not (folder := self.manifest.folder_of(job)).has_finished(goal_of(job.config)):
            return True
        watch = TaskWatch(Config.from_dict(job.config), folder.task())
        self._env_edits[job.name] = watch.env_edits
        if watch.evaluation_changes and not watch.env_edits:
            self._outdated[job.name] = folder.summary()
        return not self._is_done(job)

    def _is_done(self, job: Job) -> bool:
        folder = self.manifest.folder_of(job)
        return folder.has_finished(goal_of(job.config)) and folder.summary() != self._outdated.get(job.name)

    def _status(self, job: Job) -> str:
        summary = self._summary(job)
        if self._is_done(job):
            caveat = ", in an earlier version of the env" if self._env_edits.get(job.name) else ""
            return f"finished     {describe_score(summary)}, after {length_of(summary)}{caveat}"
        if not summary:
            return "not started"
        if summary == self._outdated.get(job.name):
            return "trained      but not yet scored by the present evaluation"
        if summary["status"] == "failed":
            first, *others = summary["error"].splitlines()
            return f"failed       {first} {others[-1].strip()}" if others else f"failed       {first}"
        return f"{'interrupted' if summary['status'] == 'interrupted' else 'unfinished':11}  at {position_of(summary)}"

    @contextlib.contextmanager
    def _watching(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Jobs on a cluster write to logs of their own, so their progress is read from their folders."""

        def watch() -> None:
            while not is_over.wait(_POLL_SECONDS):
                for job in jobs:
                    if (status := self._status(job)) != seen[job.name]:
                        log.info("[%s] %s", job.name, " ".join(re.sub("^unfinished", "running", status).split()))
                    seen[job.name] = status

        seen, is_over = {job.name: self._status(job) for job in jobs}, threading.Event()
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        except RltrainError:
            raise
        except Exception as error:
            raise RltrainError(f"The launcher failed, and jobs may still be running: {describe(error)}") from error
        finally:
            is_over.set()


class ResumedSweep(Supervisor):
    """`rltrain resume SWEEP`, which goes on with every job in `sweep.json`.

    The jobs need no composing, but a launcher works only within a Hydra sweep. So Hydra gets this as its sweeper.
    """

    def __init__(
        self, context: HydraContext, config: DictConfig, overrides: list[str], held: contextlib.ExitStack
    ) -> None:
        """`overrides` choose another launcher, change the saved one's settings, or apply to every job."""
        settings = [word for word in overrides if word.startswith("hydra.launcher.")]
        self._overrides = [word for word in overrides if not word.startswith(("hydra/launcher=", "hydra.launcher."))]
        with flag_override(config.hydra, ["readonly", "struct"], False):
            if "hydra/launcher" not in typed_values(overrides):
                config.hydra.launcher = Manifest(Path(config.hydra.sweep.dir)).launcher
            if unknown := [key for key in typed_values(settings) if key.split(".")[2] not in config.hydra.launcher]:
                raise SettingError(unknown[0], "this sweep's launcher has no such setting.")
            config.hydra = OmegaConf.merge(config.hydra, OmegaConf.from_dotlist(settings).get("hydra", {}))
        super().__init__(context, config, overrides, held)

    def sweep(self, arguments: list[str]) -> None:
        if compared := sorted(typed_values(self._overrides).keys() & {"seed", *self.manifest.swept_keys()}):
            raise SettingError(compared[0], "is what this sweep compares, so one value cannot serve every job.")
        if self._overrides:
            _override_jobs(self.manifest, self._overrides)
        self.manifest.save()
        # With no overrides to compose, the launcher needs none of the user's config files.
        self.run([replace(job, overrides=[]) for job in self.manifest.jobs.values()], announce=True)


def _override_jobs(manifest: Manifest, overrides: list[str]) -> None:
    """A job that stays finished takes only the new goal, so that its config still describes how it was trained."""
    from rltrain.config.parsing import parse

    unchanged = 0
    for job in manifest.jobs.values():
        folder = manifest.folder_of(job)
        old, new = Config.from_dict(job.config), parse(for_resume(job.config, overrides))
        shortest, stored = old.updated({old.budget.key: manifest.least_budget(job)}).to_dict(), new.to_dict()
        check_same_run(shortest, stored, clock_of(folder.summary())[0], folder.path)
        if folder.has_finished(goal_of(stored)) and evaluation_settings(stored) == evaluation_settings(job.config):
            unchanged += 1
            new = old.updated(new.budget.settings | {"trainer.stop_at_return": new.budget.target_return})
        job.config = new.to_dict()
    if unchanged:
        log.warning("%d of the jobs have finished, and keep their settings and scores.", unchanged)


def _remove_if_refused(folder: RunFolder) -> None:
    if not Manifest(folder.path).jobs:
        (folder.path / "multirun.yaml").unlink(missing_ok=True)
        folder.remove_if_unused()
