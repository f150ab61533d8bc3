"""Hydra's launchers behind one method, `train(manifest, jobs)`, which `RayLauncher` has too."""

import importlib
import logging
import multiprocessing
import os
import time
from collections.abc import Sequence
from typing import Any

from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from rltrain.config.components import Component
from rltrain.config.hydra_app import build_launcher
from rltrain.config.schema import Config
from rltrain.storage.manifest import Job, Manifest
from rltrain.sweeps.worker import Worker
from rltrain.system.processes import START_METHOD, pass_on_stop
from rltrain.system.resources import usable_cores
from rltrain.system.signals import StopRequest
from rltrain.utils.errors import describe

log = logging.getLogger(__name__)

_PRELOAD = "rltrain.sweeps.preload"
# A launcher composes a job's overrides again, for Hydra's own settings and callbacks. In another process that is plain
# Hydra, which lacks our rules for the default env and for several loggers, and so may not know these keys.
_NOT_FOR_LAUNCHERS = ("agent.", "buffer.", "logger.")


def launcher_for(manifest: Manifest, context: HydraContext, config: DictConfig) -> Any:
    launcher = Component.from_dict("hydra.launcher", manifest.launcher)
    if launcher.is_built_in:
        return launcher.checked().build()
    return (_Joblib if launcher.name == "JoblibLauncher" else _HydraLauncher)(manifest, context, config)


class _HydraLauncher:
    def __init__(self, manifest: Manifest, context: HydraContext, config: DictConfig) -> None:
        self._worker = Worker(manifest.folder, os.getpid())
        self._plugin: Any = build_launcher(Plugins.instance(), context, self._worker, config)

    def train(self, manifest: Manifest, jobs: Sequence[Job]) -> None:
        kept = (
            [word for word in job.overrides if not word.lstrip("+~").startswith(_NOT_FOR_LAUNCHERS)] for job in jobs
        )
        batch = [[*overrides, f"hydra.sweep.subdir='{job.name}'"] for job, overrides in zip(jobs, kept, strict=True)]
        for job, result in zip(jobs, self._plugin.launch(batch, initial_job_idx=0), strict=True):
            if isinstance(result._return_value, Exception):
                log.error("[%s] %s", job.name, describe(result._return_value))


class _Joblib(_HydraLauncher):
    """Adds what Hydra's plugin lacks: quick starts, saving on a signal, and surviving a worker's death."""

    def __init__(self, manifest: Manifest, context: HydraContext, config: DictConfig) -> None:
        from joblib.externals.loky.backend.context import set_start_method

        super().__init__(manifest, context, config)
        self._asked: int = config.hydra.launcher.n_jobs
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            os.environ.setdefault(name, "1")
        set_start_method(START_METHOD, force=True)
        self._plugin.joblib.update(initializer=importlib.import_module, initargs=(_PRELOAD,))
        if START_METHOD == "forkserver":
            from multiprocessing import forkserver

            # The server imports torch once for all workers, while the jobs are being validated.
            multiprocessing.set_forkserver_preload([_PRELOAD])
            forkserver.ensure_running()

    def train(self, manifest: Manifest, jobs: Sequence[Job]) -> None:
        def stop_workers() -> None:
            for worker in multiprocessing.active_children():
                pass_on_stop(worker)
            # joblib kills its workers once this returns.
            while any(manifest.folder_of(job).is_in_use() for job in jobs):
                time.sleep(0.05)

        if self._share_cores(jobs) == 1:
            return super().train(manifest, jobs)
        with StopRequest(first=stop_workers).listening():
            waiting = list(jobs)
            while waiting:
                waiting = self._train_until_a_worker_dies(manifest, waiting)

    def _train_until_a_worker_dies(self, manifest: Manifest, jobs: list[Job]) -> list[Job]:
        """A death breaks the whole pool, so the jobs under way are retried one at a time. Returns those not yet started."""
        before = {job.name: manifest.folder_of(job).summary() for job in jobs}
        if self._pool_survives(manifest, jobs):
            return []
        started = [job for job in jobs if manifest.folder_of(job).summary() != before[job.name]] or jobs[:1]
        for job in started:
            has_ended = manifest.folder_of(job).summary().get("status") in ("finished", "failed")
            if not (has_ended or self._pool_survives(manifest, [job])):
                problem = "Its process died, in a crash or for lack of memory. sampler=processes shows an env's crash."
                manifest.folder_of(job).record_failure(problem)
                log.error("[%s] %s", job.name, problem)
        return [job for job in jobs if job not in started]

    def _pool_survives(self, manifest: Manifest, jobs: Sequence[Job]) -> bool:
        from joblib.externals.loky import BrokenProcessPool

        try:
            super().train(manifest, jobs)
        except BrokenProcessPool:
            return False
        return True

    def _share_cores(self, jobs: Sequence[Job]) -> int:
        """Returns how many jobs run at once."""
        cores, asked = usable_cores(), self._asked
        threads = max(Config.from_dict(job.config).trainer.threads for job in jobs)
        at_once = max(1, min(cores // threads, asked if asked > 0 else cores + 1 + asked))
        if asked > at_once and not self._worker.cores:
            log.warning(
                "hydra.launcher.n_jobs is cut to %d, for %d cores and trainer.threads=%d.", at_once, cores, threads
            )
        self._plugin.joblib["n_jobs"], self._worker.cores = at_once, max(1, cores // at_once)
        return at_once
