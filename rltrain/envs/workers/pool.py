"""An engine whose envs are shared out among threads or processes."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rltrain.envs.engine import HUNG, Engine, EngineBuilder, EngineStatus, Fault, agreed_spec
from rltrain.envs.workers.handles import ProcessWorker, ThreadWorker, WorkerDiedError
from rltrain.envs.workers.worker import SharedArrays
from rltrain.system.files import memory_file
from rltrain.system.watchdog import Watchdog
from rltrain.utils.errors import EnvError
from rltrain.utils.trees import Tree, assign

_POLL_SECONDS = 0.25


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
