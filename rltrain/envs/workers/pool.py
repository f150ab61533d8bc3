"""An engine whose envs are shared out among threads or processes."""

import contextlib
import itertools
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rltrain.envs.engine import Engine, EngineBuilder, EngineStatus, Fault, InfoTotals, Traits
from rltrain.envs.faults import hang_fault
from rltrain.envs.gym_engine import agreed_spec
from rltrain.envs.lasting_state import EnvState
from rltrain.envs.workers.handles import Worker, WorkerDiedError
from rltrain.envs.workers.shard import shared_arrays
from rltrain.specs.env_output import Arena, BatchOutMinimalBuffers
from rltrain.system.files import memory_file
from rltrain.system.watchdog import Watchdog
from rltrain.utils.errors import EnvError
from rltrain.utils.trees import Array, Tree, assign

_POLL_SECONDS = 0.25


class EnginePool(Engine):
    """Its workers write into `out`, which is the only record that `step` and `reset` may be given."""

    def __init__(
        self,
        builder: EngineBuilder,
        num_envs: int,
        worker_type: type[Worker],
        num_workers: int,
        timeout_seconds: float | None,
    ) -> None:
        self.num_envs = num_envs
        self._builder, self._worker_type, self._timeout = builder, worker_type, timeout_seconds
        edges = [num_envs * index // num_workers for index in range(num_workers + 1)]
        self._shares = [range(start, stop) for start, stop in itertools.pairwise(edges)]
        self._file = memory_file()
        self._workers: dict[range, Worker] = {}
        try:
            for share in self._shares:
                self._start(share)
            self.spec = agreed_spec([self._answer(share) for share in self._shares])
            measure = Arena()
            shared_arrays(measure, self.spec, num_envs)
            self._file.truncate(measure.size)
            self.out, self._actions = shared_arrays(Arena(mmap.mmap(self._file.fileno(), 0)), self.spec, num_envs)
            self._ask_all("attach", num_envs)
        except BaseException:
            self.close()
            raise

    def step(self, actions: Tree, out: BatchOutMinimalBuffers) -> Sequence[Fault]:
        assign(self._actions, actions)
        out.engine_status[:] = EngineStatus.PENDING
        for worker in self._workers.values():
            worker.send("step")
        return [fault for share in self._shares for fault in self._collect(share)]

    def reset(self, rows: Sequence[int], seeds: Sequence[int], out: BatchOutMinimalBuffers) -> Sequence[Fault]:
        out.engine_status[list(rows)] = EngineStatus.PENDING
        asked = [share for share in self._shares if any(row in share for row in rows)]
        for share in asked:
            if share not in self._workers:
                self._start(share)
                agreed_spec([self.spec, self._answer(share)])
                self._ask(share, "attach", self.num_envs)
            own = [(row - share.start, seed) for row, seed in zip(rows, seeds, strict=True) if row in share]
            self._workers[share].send("reset", *zip(*own, strict=True))
        return [fault for share in asked for fault in self._collect(share)]

    def traits(self) -> Traits:
        traits: list[Traits] = self._ask_all("traits")
        return next((own for own in traits if own.mask_source), traits[0])

    def inner_score(self, row: int) -> float:
        share = self._share_of(row)
        return float(self._ask(share, "inner_score", row - share.start))

    def env_states(self) -> dict[int, EnvState]:
        return self._gather_rows("env_states")

    def reachable_states(self) -> dict[int, dict[str, str]]:
        return self._gather_rows("reachable_states")

    def load_env_states(self, states: Mapping[int, list[Any] | None]) -> None:
        for share in self._workers:
            if own := {row - share.start: state for row, state in states.items() if row in share and state}:
                self._ask(share, "load_env_states", own)

    def has_unsaved_randomness(self) -> bool:
        with contextlib.suppress(EnvError):
            return any(self._ask_all("has_unsaved_randomness"))
        return False

    def drain_info(self, row: int | None = None) -> InfoTotals:
        totals = InfoTotals()
        for share in [share for share in self._workers if row is None or row in share]:
            # A worker that died while idle is reported, and replaced, at the next step.
            with contextlib.suppress(EnvError):
                totals.add_totals(self._ask(share, "drain_info", None if row is None else row - share.start))
        return totals

    def heuristic_actions(self) -> Array | None:
        shares = [self._ask(share, "heuristic_actions") for share in self._shares]
        return None if shares[0] is None else np.concatenate(shares)

    def goal_outcomes(self, achieved: Array, desired: Array) -> tuple[Array, Array | None]:
        outcomes: tuple[Array, Array | None] = self._ask(self._shares[0], "goal_outcomes", achieved, desired)
        return outcomes

    def mark_broken(self, row: int) -> None:
        share = self._share_of(row)
        if share in self._workers:
            self._ask(share, "mark_broken", row - share.start)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.send("close")
        for worker in self._workers.values():
            worker.stop(grace_seconds=2)
        self._workers.clear()
        self._file.close()

    def _share_of(self, row: int) -> range:
        return next(share for share in self._shares if row in share)

    def _start(self, share: range) -> None:
        self._workers[share] = self._worker_type(self._file.fileno())
        self._workers[share].send("build", self._builder, share, self._timeout)

    def _gather_rows(self, command: str) -> dict[int, Any]:
        """The rows of a worker that has died are left out."""
        answers: dict[int, Any] = {}
        for share in self._workers:
            with contextlib.suppress(EnvError):
                answers |= {share.start + row: answer for row, answer in self._ask(share, command).items()}
        return answers

    def _ask_all(self, command: str, *arguments: Any) -> list[Any]:
        return [self._ask(share, command, *arguments) for share in self._workers]

    def _ask(self, share: range, command: str, *arguments: Any) -> Any:
        self._workers[share].send(command, *arguments)
        return self._answer(share)

    def _answer(self, share: range) -> Any:
        try:
            return self._workers[share].receive(None)
        except WorkerDiedError as death:
            raise EnvError(f"The worker of envs {share.start} to {share.stop - 1} died: {death}") from None

    def _collect(self, share: range) -> list[Fault]:
        """Waits for a worker's step or reset for as long as it keeps moving from one env to the next."""
        worker = self._workers[share]
        stuck_in, waited = -1, 0.0
        while True:
            try:
                return [replace(fault, row=fault.row + share.start) for fault in worker.receive(_POLL_SECONDS)]
            except WorkerDiedError as death:
                return self._lose(share, Fault(self._busy_row(share), EngineStatus.DIED, f"it died: {death}"))
            except TimeoutError:
                row = self._busy_row(share)
                stuck_in, waited = row, waited + _POLL_SECONDS if row == stuck_in else 0.0
                if self._timeout and waited >= Watchdog.limit(self._timeout + worker.watchdog_seconds):
                    return self._lose(share, hang_fault(row, worker.stack()))

    def _busy_row(self, share: range) -> int:
        pending = self.out.engine_status[share.start : share.stop] == EngineStatus.PENDING
        return share.start + int(np.argmax(pending))

    def _lose(self, share: range, fault: Fault) -> list[Fault]:
        self._workers.pop(share).stop(grace_seconds=0)
        self.out.engine_status[share.start : share.stop] = EngineStatus.LOST
        self.out.engine_status[fault.row] = fault.status
        return [fault]
