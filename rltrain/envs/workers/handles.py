"""The pool's handle on one thread or one process."""

import contextlib
import queue
import signal
import sys
import tempfile
import threading
import traceback
from abc import ABC, abstractmethod
from typing import Any

import cloudpickle
import numpy as np

from rltrain.envs.faults import format_stack
from rltrain.envs.workers.shard import Shard
from rltrain.system.processes import Child


class WorkerDiedError(Exception):
    pass


class Worker(ABC):
    watchdog_seconds = 0.0
    """How long past the timeout the worker's own watchdog may need to break a hang."""

    @abstractmethod
    def __init__(self, memory_descriptor: int) -> None: ...

    @abstractmethod
    def send(self, command: str, *arguments: Any) -> None: ...

    def receive(self, timeout_seconds: float | None) -> Any:
        """The answer to the last command. Raises what the command raised, or `TimeoutError`."""
        answer = self._receive(timeout_seconds)
        if isinstance(answer, Exception):
            raise answer
        return answer

    @abstractmethod
    def _receive(self, timeout_seconds: float | None) -> Any: ...

    @abstractmethod
    def stack(self) -> str:
        """Where the worker is now."""

    @abstractmethod
    def stop(self, grace_seconds: float) -> None: ...


class ThreadWorker(Worker):
    def __init__(self, memory_descriptor: int) -> None:
        self._shard = Shard(memory_descriptor)
        self._commands: queue.SimpleQueue[tuple[str, tuple[Any, ...]] | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # A daemon, because a hung thread can only be left behind.
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def send(self, command: str, *arguments: Any) -> None:
        self._commands.put((command, arguments))

    def stack(self) -> str:
        frames = traceback.extract_stack(sys._current_frames()[self._thread.ident or 0])
        return format_stack(frame for frame in frames if frame.filename != threading.__file__)

    def stop(self, grace_seconds: float) -> None:
        if self._shard.engine:
            self._shard.engine.abandon()
        self._commands.put(None)
        self._thread.join(grace_seconds)

    def _receive(self, timeout_seconds: float | None) -> Any:
        try:
            return self._answers.get(timeout=timeout_seconds)
        except queue.Empty:
            raise TimeoutError from None

    def _serve(self) -> None:
        while message := self._commands.get():
            self._answers.put(self._shard.run(*message))


class ProcessWorker(Worker):
    watchdog_seconds = 3.0

    def __init__(self, memory_descriptor: int) -> None:
        # The worker's faulthandler writes here, so that a crash in native code leaves a traceback.
        self._last_words = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115
        # A fresh interpreter inherits no torch, no locks and no `__main__`.
        self._child = Child("rltrain.envs.workers.process_main", [memory_descriptor, self._last_words.fileno()])
        self._connection = self._child.connection
        self._connection.send((sys.path, np.random.randint(2**31)))

    def send(self, command: str, *arguments: Any) -> None:
        # A death is reported by `receive`.
        with contextlib.suppress(ConnectionError):
            self._connection.send_bytes(cloudpickle.dumps((command, arguments)))

    def stack(self) -> str:
        self._child.abort()
        return self._obituary().partition("\n")[2]

    def stop(self, grace_seconds: float) -> None:
        self._child.wait(grace_seconds)
        self._child.kill()
        self._last_words.close()

    def _receive(self, timeout_seconds: float | None) -> Any:
        try:
            if self._connection.poll(timeout_seconds):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerDiedError(self._obituary()) from None
        raise TimeoutError

    def _obituary(self) -> str:
        code = self._child.wait(2) or 0
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        self._last_words.seek(0)
        return f"its process {cause}.\n{self._last_words.read().partition('Extension modules')[0].strip()}"
