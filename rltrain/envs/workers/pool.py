"""An engine whose envs are shared out among threads or processes, and its handles on those workers.

Both kinds of handle have the same methods. `receive` returns the answer to the last command, or raises `TimeoutError`.
`stack` says where a hung worker is.
"""

import contextlib
import itertools
import queue
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from rltrain.envs.engine import HUNG, Engine, EngineBuilder, EngineStatus, Fault, agreed_spec, format_stack
from rltrain.envs.workers.worker import SharedArrays, Worker
from rltrain.system.files import memory_file
from rltrain.system.processes import Child
from rltrain.system.signals import Watchdog
from rltrain.utils.errors import EnvError
from rltrain.utils.trees import Tree, assign

_POLL_SECONDS = 0.25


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


class EnginePool(Engine):
    """It needs no `attach`, since its `out` is the memory that it shares with its workers."""

    def __init__(
        self, builder: EngineBuilder, num_envs: int, num_workers: int, uses_threads: bool, timeout_seconds: float | None
    ) -> None:
        self.num_envs, self._builder, self._timeout = num_envs, builder, timeout_seconds
        self._worker_type = ThreadWorker if uses_threads else ProcessWorker
        edges = [num_envs * index // num_workers for index in range(num_workers + 1)]
        self._shares = [range(start, stop) for start, stop in itertools.pairwise(edges)]
        self._file = memory_file()
        self._workers: dict[range, ThreadWorker | ProcessWorker] = {}
        try:
            for share in self._shares:
                self._start(share)
            self.spec = agreed_spec([self._answer(share) for share in self._shares])
            self._file.truncate(SharedArrays(self.spec, num_envs, None).size)
            shared = SharedArrays(self.spec, num_envs, self._file.fileno())
            self.out, self._actions = shared.out, shared.actions
            for share in self._shares:
                self._call(share, "attach", num_envs)
        except BaseException:
            self.close()
            raise

    def step(self, actions: Tree) -> Sequence[Fault]:
        assign(self._actions, actions)
        self.out.engine_status[:] = EngineStatus.PENDING
        for worker in self._workers.values():
            worker.send("step")
        return [fault for share in self._shares for fault in self._wait_for_envs(share)]

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> Sequence[Fault]:
        self.out.engine_status[list(rows)] = EngineStatus.PENDING
        asked = [share for share in self._shares if any(row in share for row in rows)]
        for share in asked:
            if share not in self._workers:
                self._start(share)
                agreed_spec([self.spec, self._answer(share)])
                self._call(share, "attach", self.num_envs)
            own = [(row - share.start, seed) for row, seed in zip(rows, seeds, strict=True) if row in share]
            self._workers[share].send("reset", *zip(*own, strict=True))
        return [fault for share in asked for fault in self._wait_for_envs(share)]

    def ask(self, row: int, method: str, *arguments: Any) -> Any:
        """Returns `None` if the row's worker was lost and has yet to be replaced."""
        share = next((share for share in self._workers if row in share), None)
        return share and self._call(share, "ask", row - share.start, method, *arguments)

    def ask_all(self, method: str, *arguments: Any) -> dict[int, Any]:
        for worker in self._workers.values():
            worker.send("ask_all", method, *arguments)
        answers = {}
        for share, worker in self._workers.items():
            # A worker that died while idle is reported, and replaced, at the next step.
            with contextlib.suppress(WorkerDiedError):
                answers[share.start] = worker.receive(None)
        return {first + row: value for first in sorted(answers) for row, value in _checked(answers[first]).items()}

    def close(self) -> None:
        for worker in self._workers.values():
            worker.send("close")
        for worker in self._workers.values():
            worker.stop(grace_seconds=2)
        self._workers.clear()
        self._file.close()

    def _start(self, share: range) -> None:
        self._workers[share] = self._worker_type(self._file.fileno())
        self._workers[share].send("build", self._builder, share, self._timeout)

    def _call(self, share: range, command: str, *arguments: Any) -> Any:
        self._workers[share].send(command, *arguments)
        return self._answer(share)

    def _answer(self, share: range) -> Any:
        try:
            return _checked(self._workers[share].receive(None))
        except WorkerDiedError as death:
            raise EnvError(f"The worker of envs {share.start} to {share.stop - 1} died: {death}") from None

    def _wait_for_envs(self, share: range) -> list[Fault]:
        """Waits for a worker's step or reset for as long as it keeps moving from one env to the next."""
        worker = self._workers[share]
        stuck_in, waited = -1, 0.0
        while True:
            try:
                return [
                    fault._replace(row=fault.row + share.start) for fault in _checked(worker.receive(_POLL_SECONDS))
                ]
            except WorkerDiedError as death:
                return self._lose(share, Fault(self._busy_row(share), EngineStatus.DIED, f"it died: {death}"))
            except TimeoutError:
                row = self._busy_row(share)
                stuck_in, waited = row, waited + _POLL_SECONDS if row == stuck_in else 0.0
                if self._timeout and waited >= Watchdog.limit(self._timeout + worker.watchdog_seconds):
                    return self._lose(share, Fault(row, EngineStatus.HUNG, f"{HUNG}\n{worker.stack()}"))

    def _busy_row(self, share: range) -> int:
        pending = self.out.engine_status[share.start : share.stop] == EngineStatus.PENDING
        return share.start + int(np.argmax(pending))

    def _lose(self, share: range, fault: Fault) -> list[Fault]:
        self._workers.pop(share).stop(grace_seconds=0)
        self.out.engine_status[share.start : share.stop] = EngineStatus.LOST
        self.out.engine_status[fault.row] = fault.status
        return [fault]


def _checked(answer: Any) -> Any:
    """Raises what the worker's command raised."""
    if isinstance(answer, Exception):
        raise answer
    return answer
