"""What a launcher runs for each job, in this process or in another."""

import copy
import math
import os
import signal
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from rltrain.run.job import JobFailedError, Origin, run_job
from rltrain.storage.manifest import Manifest
from rltrain.sweeps import parallel
from rltrain.system.signals import Stopped
from rltrain.system.terminal import writing_as
from rltrain.utils.overrides import typed_values


def train_job(manifest: Manifest, name: str) -> float:
    """The final policy's score, or NaN."""
    job = manifest.jobs[name]
    try:
        config, values = copy.deepcopy(job.config), typed_values(job.overrides)
        origin = Origin(
            command=job.command or ["rltrain", *job.overrides],
            tuned=job.tuned,
            config_files=job.config_files,
            sweep_values=values,
        )
        return run_job(manifest.folder / name, lambda: config, origin)
    except JobFailedError:
        return math.nan


@dataclass
class SweepTask:
    """Trains with the config that was validated, whatever has become of the files that it was composed from."""

    folder: Path
    supervisor_pid: int
    cores: int | None = None
    """Each job's share, where several run on one machine."""

    def __call__(self, _composed: DictConfig) -> float:
        name = str(HydraConfig.get().sweep.subdir)
        if os.getpid() == self.supervisor_pid:
            return self._train(name)
        if os.environ.get("SUBMITIT_EXECUTOR"):
            return self._train_until_requeued(name)
        with parallel.worker_turn() as may_start:
            if may_start:
                return self._train(name)
        return math.nan

    def _train(self, name: str) -> float:
        manifest = Manifest(self.folder)
        sampler = manifest.jobs[name].config["sampler"]
        if self.cores and sampler.get("mode") == "processes":
            sampler["num_workers"] = sampler["num_workers"] or self.cores
        with writing_as(name, is_foreground=os.getpid() == self.supervisor_pid):
            return train_job(manifest, name)

    def _train_until_requeued(self, name: str) -> float:
        """Saves before submitit's own handler requeues the job, since that one exits on the spot."""
        from submitit import JobEnvironment

        def stop(*_: object) -> None:
            warnings.append(number)
            signal.raise_signal(signal.SIGTERM)

        warnings: list[int] = []
        number = getattr(signal, f"SIG{JobEnvironment.USR_SIG}")
        requeue = signal.signal(number, stop)
        try:
            # Slurm sends SIGTERM ahead of a pre-emption too. The job saves, and waits to hear which it is.
            while not warnings:
                try:
                    return self._train(name)
                except Stopped as stopped:
                    if stopped.status == 128 + signal.SIGINT:
                        return math.nan
        finally:
            signal.signal(number, requeue)
        signal.raise_signal(number)
        return math.nan
