"""Stands between any Hydra sweeper and any launcher."""

import contextlib
import functools
import inspect
import logging
import math
import os
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from rltrain.config.arguments import config_flags
from rltrain.config.saved import goal_of
from rltrain.config.secrets import warn_of_changed_variables
from rltrain.run.hydra_app import build_launcher
from rltrain.run.provenance import edited_files
from rltrain.run.task import TaskWatch
from rltrain.storage.folder import RunFolder, held_out_text, score_of, shown_path
from rltrain.storage.manifest import Job, Manifest
from rltrain.storage.task import Task, listing
from rltrain.sweeps import parallel
from rltrain.sweeps.task import SweepTask
from rltrain.system.resources import usable_cores
from rltrain.utils.budget import length_of, position_of
from rltrain.utils.errors import RltrainError, SettingError, describe
from rltrain.utils.imports import load_libraries, locate

if TYPE_CHECKING:
    from rltrain.sweeps.planning import Planner

log = logging.getLogger(__name__)

_POLL_SECONDS = 5.0
_ON_THIS_MACHINE = ("BasicLauncher", "JoblibLauncher")


class Supervisor:
    """Validates every job first, launches those that have work left, and reads the results from their folders."""

    def __init__(self, context: HydraContext, config: DictConfig, arguments: list[str], held: contextlib.ExitStack):
        """`held` keeps the folder's lock until the sweep is over."""
        self._context, self._config, self.arguments = context, config, arguments
        self.jobs: dict[str, Job] = {}
        """Those of this command."""
        self._env_edits: dict[str, list[str]] = {}
        """For each job that finished in an earlier version of its env, what has changed since."""
        self._stale_summaries: dict[str, dict[str, Any]] = {}
        """Of finished jobs whose score is of another evaluation."""
        if config.hydra.sweep._get_node("subdir")._value() != "${hydra.job.num}":
            raise SettingError("hydra.sweep.subdir", "is unused: each job's folder is named for what varies.")
        folder = RunFolder(config.hydra.sweep.dir)
        if folder.summary_file.exists():
            raise RltrainError(f"{folder.path} is a single run's folder. Choose another hydra.sweep.dir.")
        held.enter_context(folder)
        held.callback(_remove_if_refused, folder)
        self.manifest = Manifest(folder.path)
        launcher: Any = OmegaConf.to_container(config.hydra.launcher)
        self.manifest.launcher = launcher
        self.kind = launcher["_target_"].rpartition(".")[2]
        self._task = SweepTask(folder.path, os.getpid())
        is_ours = launcher["_target_"].startswith("rltrain.")
        self._launcher: Any = (
            _own_launcher(launcher) if is_ours else build_launcher(Plugins.instance(), context, self._task, config)
        )
        if self.kind == "JoblibLauncher":
            parallel.prepare_workers(self._launcher.joblib)

    @functools.cached_property
    def planner(self) -> "Planner":
        # It imports torch, which by now the fork server is doing too.
        load_libraries()
        from rltrain.sweeps.planning import Planner

        return Planner(
            self.manifest, self._context, self._config, config_flags(self.arguments), self.kind in _ON_THIS_MACHINE
        )

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        if self.manifest.search:
            raise RltrainError(f"{self.manifest.folder} holds an Optuna search. Choose another hydra.sweep.dir.")
        log.info("Checking %d jobs.", len(job_overrides))
        jobs = self.planner.plan(job_overrides)
        self.announce(jobs)
        scores = zip(jobs, self.run(jobs), strict=True)
        return [JobReturn(job.overrides, status=JobStatus.COMPLETED, _return_value=score) for job, score in scores]

    def announce(self, jobs: Sequence[Job]) -> None:
        unique = {job.name: job for job in jobs}.values()
        finished = [job for job in unique if not self._has_work_left(job)]
        log.info("Jobs: %d%s.", len(unique), f", of which {len(finished)} have finished already" if finished else "")
        self.warn_of_edits(finished)
        log.info("Tuned settings: %s.", ", ".join(sorted({job.tuned for job in jobs if job.tuned})) or "none")
        log.info("Folder: %s", shown_path(self.manifest.folder))

    def run(self, jobs: Sequence[Job], has_overrides: bool = True) -> list[float]:
        """Each job's score, or NaN. With no overrides, the launcher needs none of the user's config files."""

        def launch(batch: Sequence[Job]) -> None:
            listed = [[*_for_launcher(job, has_overrides), f"hydra.sweep.subdir='{job.name}'"] for job in batch]
            for job, result in zip(batch, self._launcher.launch(listed, initial_job_idx=0), strict=True):
                if isinstance(result._return_value, Exception):
                    log.error("[%s] %s", job.name, describe(result._return_value))

        unique = {job.name: job for job in jobs}
        self.jobs |= unique
        if waiting := [job for job in unique.values() if self._has_work_left(job)]:
            train = getattr(self._launcher, "train", None)
            if self.kind == "JoblibLauncher" and self._share_cores(waiting) > 1:
                parallel.launch_side_by_side(launch, self.manifest, waiting)
            else:
                with contextlib.nullcontext() if self.kind in _ON_THIS_MACHINE else self._watching(waiting):
                    train(self.manifest, waiting) if train else launch(waiting)
        current = {name for name, job in unique.items() if self._is_done(job) and not self._env_edits.get(name)}
        return [score_of(self.manifest.folder_of(job).summary()) if job.name in current else math.nan for job in jobs]

    def conclude(self, offers_resume: bool = True) -> int:
        """Lists every job, and returns how many have not finished."""
        if not self.jobs:
            return 0
        width, folder = max(map(len, self.jobs)), shown_path(self.manifest.folder)
        log.info("\n%s", "\n".join(f"{name:{width}}  {self._status(job)}" for name, job in self.jobs.items()))
        unfinished = sum(not self._is_done(job) for job in self.jobs.values())
        if unfinished and offers_resume:
            log.info("To go on: rltrain resume %s", folder)
        if unfinished < len(self.jobs):
            log.info("To compare: rltrain report %s\nCurves: tensorboard --logdir %s", folder, folder)
        return unfinished

    def warn_of_edits(self, finished: Sequence[Job]) -> None:
        summaries = [self.manifest.folder_of(job).summary() for job in finished]
        if finished:
            warn_of_changed_variables(finished[0].config, summaries[0].get("provenance", {}))
        edits = [
            self._env_edits.get(job.name) or edited_files(job.config, summary)
            for job, summary in zip(finished, summaries, strict=True)
        ]
        if names := sorted({name for edited in edits for name in edited}):
            log.warning(
                "%s since %d of the jobs finished. They are not run again.",
                listing(names),
                sum(map(bool, edits)),
            )

    def _has_work_left(self, job: Job) -> bool:
        """A finished job is evaluated again if its evaluation has changed, unless its training env has too."""
        if not (folder := self.manifest.folder_of(job)).has_finished(goal_of(job.config)):
            return True
        watch = TaskWatch(job.config, earlier := Task.of_run(folder))
        self._env_edits[job.name] = watch.training_edits(earlier)
        if not self._env_edits[job.name] and earlier.changes(watch.task):
            self._stale_summaries[job.name] = folder.summary()
        return not (self._env_edits[job.name] or self._is_done(job))

    def _is_done(self, job: Job) -> bool:
        folder = self.manifest.folder_of(job)
        return folder.has_finished(goal_of(job.config)) and folder.summary() != self._stale_summaries.get(job.name)

    def _status(self, job: Job) -> str:
        summary = self.manifest.folder_of(job).summary()
        if self._is_done(job):
            if summary.get("score_source") == "none":
                return (
                    f"finished     no score after {length_of(summary)}, since there is no env{held_out_text(summary)}"
                )
            if summary["eval_return"] is None:
                return f"finished     no score after {length_of(summary)}, since no training episode ended"
            kind = "training return" if summary.get("score_source") == "training" else "score"
            caveat = ", in an earlier version of the env" if self._env_edits.get(job.name) else ""
            return f"finished     {kind} {score_of(summary):.5g} after {length_of(summary)}{caveat}"
        if summary == self._stale_summaries.get(job.name):
            return "trained      but not yet scored by the present evaluation"
        if summary.get("status") == "failed":
            first, *others = summary["error"].splitlines()
            return f"failed       {first} {others[-1].strip()}" if others else f"failed       {first}"
        if not summary:
            return "not started"
        return f"{'interrupted' if summary['status'] == 'interrupted' else 'unfinished':11}  at {position_of(summary)}"

    def _share_cores(self, jobs: Sequence[Job]) -> int:
        cores, asked = usable_cores(), self._config.hydra.launcher.n_jobs
        threads = max(job.config["trainer"]["threads"] for job in jobs)
        at_once = max(1, min(cores // threads, asked if asked > 0 else cores + 1 + asked))
        if asked > at_once and not self._task.cores:
            log.warning(
                "hydra.launcher.n_jobs is cut to %d, for %d cores and trainer.threads=%d.", at_once, cores, threads
            )
        self._launcher.joblib["n_jobs"], self._task.cores = at_once, max(1, cores // at_once)
        return int(at_once)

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
            raise RltrainError(
                f"The launcher failed, and other jobs may still be running: {describe(error)}"
            ) from error
        finally:
            is_over.set()


def _for_launcher(job: Job, has_overrides: bool) -> list[str]:
    """A launcher composes these in its own processes, where plain Hydra may not know some keys of these sections.

    They only serve Hydra's own settings and callbacks, since a job trains from the manifest.
    """
    left_out = ("agent.", "buffer.", "logger.")
    return [word for word in job.overrides if has_overrides and not word.lstrip("+~").startswith(left_out)]


def _own_launcher(node: dict[str, Any]) -> Any:
    """These take jobs from the manifest, with no need of Hydra."""
    launcher, settings = locate("hydra/launcher", node["_target_"]), {k: v for k, v in node.items() if k != "_target_"}
    if unknown := [name for name in settings if name not in inspect.signature(launcher).parameters]:
        raise SettingError(f"hydra.launcher.{unknown[0]}", "this launcher has no such setting.")
    return launcher(**settings)


def _remove_if_refused(folder: RunFolder) -> None:
    if not Manifest(folder.path).jobs:
        Path(folder.path, "multirun.yaml").unlink(missing_ok=True)
        folder.remove_if_unused()
