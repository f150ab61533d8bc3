"""What a launcher runs for each job, in the supervisor's process or in another."""

import functools
import math
import multiprocessing
import os
import signal
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from rltrain.config.schema import Config
from rltrain.run.job import JobFailedError, run_job
from rltrain.storage.manifest import Manifest
from rltrain.system.processes import signal_main_thread
from rltrain.system.signals import Stopped
from rltrain.system.terminal import writing_as

must_stop = threading.Event()
"""Once a worker process has been asked to stop, it starts no further job."""
_is_busy = threading.Lock()


@dataclass
class Worker:
    """Trains with the config in the manifest, whatever has become of the files that it was composed from."""

    folder: Path
    supervisor_pid: int | None = None
    cores: int | None = None
    """Each job's share, where several run on one machine."""

    def __call__(self, _composed: DictConfig) -> float:
        """The task function for Hydra's launchers."""
        name = str(HydraConfig.get().sweep.subdir)
        if os.getpid() == self.supervisor_pid:
            return self.train(name)
        if os.environ.get("SUBMITIT_EXECUTOR"):
            return self._train_until_requeued(name)
        _stop_with_supervisor()
        with _is_busy:
            try:
                return math.nan if must_stop.is_set() else self.train(name)
            except Stopped:
                must_stop.set()
                return math.nan

    def train(self, name: str) -> float:
        """The final policy's score, or NaN if the job fails."""
        job = Manifest(self.folder).jobs[name]
        config = Config.from_dict(job.config)
        if self.cores and config.sampler.mode == "processes" and not config.sampler.num_workers:
            job = replace(job, config=config.updated({"sampler.num_workers": self.cores}).to_dict())
        with writing_as(name, is_foreground=os.getpid() == self.supervisor_pid):
            try:
                return run_job(self.folder / name, lambda: job, "sweep")
            except JobFailedError:
                return math.nan

    def _train_until_requeued(self, name: str) -> float:
        """Saves before submitit's own handler requeues the job, since that handler exits at once."""
        from submitit import JobEnvironment

        def stop(*_: object) -> None:
            is_preempted.set()
            signal.raise_signal(signal.SIGTERM)

        is_preempted, number = threading.Event(), getattr(signal, f"SIG{JobEnvironment.USR_SIG}")
        requeue = signal.signal(number, stop)
        try:
            # Slurm also sends SIGTERM ahead of a pre-emption. The job saves, and trains on until submitit's signal comes.
            while not is_preempted.is_set():
                try:
                    return self.train(name)
                except Stopped as stopped:
                    if stopped.status == 128 + signal.SIGINT:
                        return math.nan
        finally:
            signal.signal(number, requeue)
        signal.raise_signal(number)
        return math.nan


@functools.cache
def _stop_with_supervisor() -> None:
    """If the supervisor is killed, its workers save and exit."""

    def follow(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        signal_main_thread(signal.SIGTERM)
        must_stop.set()
        with _is_busy:
            os._exit(1)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=follow, args=(parent,), daemon=True).start()
