"""`hydra/launcher=ray`: each job is a Ray task, which writes into the sweep's folder."""

import contextlib
import logging
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rltrain.distributed.connection import connect, enter_worker, last_line
from rltrain.storage.manifest import Job, Manifest
from rltrain.sweeps.worker import Worker
from rltrain.system.signals import Stopped, StopRequest
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import keep_ray_local, require_extra
from rltrain.utils.settings import Natural, NonNegative

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


@dataclass(kw_only=True)
class RayLauncher:
    address: str | None
    num_cpus: NonNegative
    num_gpus: NonNegative
    memory_gb: NonNegative
    resources: dict[str, float]
    max_retries: Natural

    def __post_init__(self) -> None:
        require_extra("ray", "hydra.launcher", "ray")
        if not self.address:
            keep_ray_local()

    def train(self, manifest: Manifest, jobs: Sequence[Job]) -> None:
        stop = StopRequest()
        with stop.listening():
            connect("hydra.launcher.address", self.address, [job.config for job in jobs])
            import ray

            # Ray's native calls cannot pass on a signal's exception.
            stop.is_deferred = True
            self._check_fits(ray.cluster_resources())
            needs = {"num_cpus": self.num_cpus, "num_gpus": self.num_gpus, "memory": int(self.memory_gb * 1e9)}
            # Ray frees GPU memory by ending the worker with its job, but only if `ray.remote` itself gets `num_gpus`.
            options: dict[str, Any] = needs | {"resources": self.resources, "max_retries": self.max_retries}
            task: Any = ray.remote(**options)(_train)
            pending = {task.remote(manifest.folder, job.name): manifest.folder_of(job) for job in jobs}
            while pending and not stop.is_set():
                for future in ray.wait(list(pending), timeout=_POLL_SECONDS)[0]:
                    try:
                        problem = ray.get(future)
                    except ray.exceptions.RayError as error:
                        problem = f"Ray could not finish it: {last_line(error)}"
                    folder = pending.pop(future)
                    if problem and not folder.is_in_use():
                        folder.record_failure(problem)
            # A running job gets this as a SIGINT. Waiting jobs are cancelled first, or they would take its place.
            for future in reversed(pending):
                ray.cancel(future, recursive=False)
            while any(folder.is_in_use() for folder in pending.values()):
                time.sleep(_POLL_SECONDS)
        if stop.is_set():
            raise Stopped(stop.signal)

    def _check_fits(self, offered: dict[str, float]) -> None:
        """Ray would wait for ever. A cluster may still grow, but this machine will not."""
        asked = {"CPU": self.num_cpus, "GPU": self.num_gpus, "memory": self.memory_gb * 1e9} | self.resources
        for name, needed in asked.items():
            if needed > offered.get(name, 0):
                problem = f"each job asks for {needed:g} of {name}, and Ray has {offered.get(name, 0):g}."
                if not self.address:
                    raise SettingError("hydra.launcher", problem)
                log.warning("Waiting for the cluster to grow: %s", problem)


def _train(folder: Path, name: str) -> str | None:
    """Returns any problem that the job could not note in its own folder."""
    enter_worker()
    if name not in Manifest(folder).jobs:
        return f"The node {socket.gethostname()} does not see {folder}. Put hydra.sweep.dir on a shared file system."
    with contextlib.suppress(Stopped):
        Worker(folder).train(name)
    return None
