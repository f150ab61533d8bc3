"""What Hydra's joblib launcher leaves open: quick starts, signals, and workers that die."""

import contextlib
import functools
import importlib
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rltrain.storage.manifest import Job, Manifest
from rltrain.system.processes import START_METHOD, pass_on_stop, signal_main_thread
from rltrain.system.signals import Stopped, StopRequest

log = logging.getLogger(__name__)

_PRELOAD = "rltrain.sweeps.preload"

worker_must_stop = threading.Event()
_worker_is_busy = threading.Lock()


def prepare_workers(joblib_options: dict[str, Any]) -> None:
    from joblib.externals.loky.backend import context

    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    context.set_start_method(START_METHOD, force=True)
    joblib_options.update(initializer=importlib.import_module, initargs=(_PRELOAD,))
    if START_METHOD == "forkserver":
        from multiprocessing import forkserver

        # It imports torch once for all workers, while the jobs are being validated.
        multiprocessing.set_forkserver_preload([_PRELOAD])
        forkserver.ensure_running()


def launch_side_by_side(launch: Callable[[Sequence[Job]], None], manifest: Manifest, jobs: Sequence[Job]) -> None:
    """A dead worker takes the whole pool along, so the jobs that were under way are then tried one at a time."""
    from joblib.externals.loky import BrokenProcessPool

    def stop_workers() -> None:
        for worker in multiprocessing.active_children():
            pass_on_stop(worker)
        # joblib kills its workers once this returns.
        while any(manifest.folder_of(job).is_in_use() for job in jobs):
            time.sleep(0.05)

    def launch_or_break(batch: Sequence[Job]) -> bool:
        try:
            launch(batch)
        except BrokenProcessPool:
            return False
        return True

    with StopRequest(first=stop_workers).listening():
        waiting = list(jobs)
        while waiting:
            before = {job.name: manifest.folder_of(job).summary() for job in waiting}
            if launch_or_break(waiting):
                return
            summaries = {job.name: manifest.folder_of(job).summary() for job in waiting}
            touched = [job for job in waiting if summaries[job.name] != before[job.name]] or waiting[:1]
            waiting = [job for job in waiting if job not in touched]
            for job in touched:
                if summaries[job.name].get("status") not in ("finished", "failed") and not launch_or_break([job]):
                    problem = (
                        "Its process died, in a crash or for lack of memory. sampler=processes shows an env's crash."
                    )
                    manifest.folder_of(job).record_failure(problem)
                    log.error("[%s] %s", job.name, problem)


@contextlib.contextmanager
def worker_turn() -> Iterator[bool]:
    """Gives whether a job may start. Once one has been stopped, no other does."""
    _follow_supervisor()
    with _worker_is_busy:
        try:
            yield not worker_must_stop.is_set()
        except Stopped:
            worker_must_stop.set()


@functools.cache
def _follow_supervisor() -> None:
    """If the supervisor is killed, its workers save and exit."""

    def follow(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        signal_main_thread(signal.SIGTERM)
        worker_must_stop.set()
        with _worker_is_busy:
            os._exit(1)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=follow, args=(parent,), daemon=True).start()
