"""The pool's handle on a worker thread or a worker process. The two have the same methods.

`receive` returns the answer to the last command, or raises `TimeoutError`. `stack` says where a hung worker is.
"""

import contextlib
import queue
import signal
import sys
import tempfile
import threading
import traceback
from typing import Any

import cloudpickle
import numpy as np

from rltrain.envs.engine import format_stack
from rltrain.envs.workers.worker import Worker
from rltrain.system.processes import Child


class WorkerDiedError(Exception):
    pass


class ThreadWorker:
    watchdog_seconds = 0.0

    def __init__(self, memory_descriptor: int) -> None:
        self._worker = Worker(memory_descriptor)
        self._commands: queue.SimpleQueue[tuple[str, tuple[Any, ...]] | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # It is a daemon, because a hung thread can only be left behind.
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def send(self, command: str, *arguments: Any) -> None:
        self._commands.put((command, arguments))

    def receive(self, timeout_seconds: float | None) -> Any:
        try:
            return self._answers.get(timeout=timeout_seconds)
        except queue.Empty:
            raise TimeoutError from None

    def stack(self) -> str:
        frames = traceback.extract_stack(sys._current_frames()[self._thread.ident or 0])
        return format_stack(frame for frame in frames if frame.filename != threading.__file__)

    def stop(self, grace_seconds: float) -> None:
        self._commands.put(None)
        self._thread.join(grace_seconds)
        if self._thread.is_alive():
            self._worker.run("abandon", ())

    def _serve(self) -> None:
        while message := self._commands.get():
            self._answers.put(self._worker.run(*message))


class ProcessWorker:
    watchdog_seconds = 3.0
    """How long past the timeout the worker's own watchdog may need to break a hang."""

    def __init__(self, memory_descriptor: int) -> None:
        # The worker's faulthandler writes here, so that a crash in native code leaves a traceback.
        self._crash_log = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115
        # A fresh interpreter inherits no torch, no locks and no `__main__`.
        self._child = Child(Worker.__module__, [memory_descriptor, self._crash_log.fileno()])
        self._child.connection.send((sys.path, np.random.randint(2**31)))

    def send(self, command: str, *arguments: Any) -> None:
        # A death is reported by `receive`.
        with contextlib.suppress(ConnectionError):
            self._child.connection.send_bytes(cloudpickle.dumps((command, arguments)))

    def receive(self, timeout_seconds: float | None) -> Any:
        try:
            if self._child.connection.poll(timeout_seconds):
                return self._child.connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerDiedError(self._cause_of_death()) from None
        raise TimeoutError

    def stack(self) -> str:
        self._child.abort()
        return self._cause_of_death().partition("\n")[2]

    def stop(self, grace_seconds: float) -> None:
        self._child.wait(grace_seconds)
        self._child.kill()
        self._crash_log.close()

    def _cause_of_death(self) -> str:
        code = self._child.wait(2) or 0
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        self._crash_log.seek(0)
        return f"its process {cause}.\n{self._crash_log.read().partition('Extension modules')[0].strip()}"
