"""Loggers for experiment trackers, which never stall or fail a run.

A tracker's client runs in a process of its own (`tracker_process.py`). There it can be abandoned when its server hangs,
its retries draw nothing from this process's random generators, and it does not see rltrain's command line.
"""

import contextlib
import json
import logging
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, Literal

from rltrain.system.processes import Child
from rltrain.system.signals import Watchdog

log = logging.getLogger(__name__)

# The longest waits at the end of a run: for the client to finish loading, and then for its server.
_LOAD_SECONDS, _SERVER_SECONDS = 120.0, 30.0
_POLL_SECONDS = 0.1
_URL_CREDENTIALS = re.compile(r"(?<=://)\S+@")


class Tracker:
    """Queues what is logged for the client's process. The tracker's id for the run is kept in the run's folder."""

    extra: ClassVar[str]
    title: ClassVar[str]

    def __init__(self, run_dir: Path, **arguments: str | None) -> None:
        # A folder with no checkpoint starts over, perhaps with other settings.
        if not any(run_dir.glob("checkpoints/state-*.npz")):
            (run_dir / f"{self.extra}.id").unlink(missing_ok=True)
        self._child = Child("rltrain.logs.tracker_process", [])
        # A write to a full pipe blocks, so a thread does the writing.
        self._sender = ThreadPoolExecutor(1)
        self._has_loaded = threading.Event()
        self._has_warned = self._is_complete = False
        self._status = "finished"
        self._post(self.extra, str(run_dir.absolute()), arguments)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._post("rows", (step, {tag: float(value) for tag, value in scalars.items()}, time.time()))

    def log_settings(self, settings: dict[str, Any]) -> None:
        # A logger's own arguments may hold a password.
        self._post("settings", {key: value for key, value in settings.items() if not key.startswith("logger.")})

    def log_status(self, status: str) -> None:
        self._status = status

    def close(self) -> None:
        """Gives the client a limited time to send the rest, and less once the run has been asked to stop."""
        self._post("status", self._status)
        try:
            self._has_loaded.wait(_LOAD_SECONDS)
            started = time.monotonic()
            while self._listener.is_alive() and time.monotonic() - started < Watchdog.limit(_SERVER_SECONDS):
                self._listener.join(_POLL_SECONDS)
        finally:
            self._sender.shutdown(wait=False, cancel_futures=True)
            self._child.kill()
        if not self._is_complete:
            self._say("problem", "did not get all of this run. The curves are in its metrics.jsonl.")

    def _post(self, *message: Any) -> None:
        self._sender.submit(self._child.connection.send, json.dumps(message, default=str))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while not self._is_complete:
                kind, text = self._child.connection.recv()
                self._has_loaded.set()
                self._is_complete = kind == "complete"
                if text:
                    self._say(kind, text)
        self._has_loaded.set()

    def _say(self, kind: str, text: str) -> None:
        """Only the first problem is a warning."""
        is_warning = kind == "problem" and not self._has_warned
        self._has_warned |= is_warning
        log.log(logging.WARNING if is_warning else logging.INFO, "%s %s", self.title, _URL_CREDENTIALS.sub("", text))


class MlflowLogger(Tracker):
    extra, title = "mlflow", "MLflow"

    def __init__(self, run_dir: Path, tracking_uri: str | None, experiment: str) -> None:
        super().__init__(run_dir, tracking_uri=tracking_uri, experiment=experiment)


class WandbLogger(Tracker):
    extra, title = "wandb", "W&B"

    def __init__(
        self, run_dir: Path, project: str, entity: str | None, mode: Literal["online", "offline"] | None
    ) -> None:
        super().__init__(run_dir, project=project, entity=entity, mode=mode)
