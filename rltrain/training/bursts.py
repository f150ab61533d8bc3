"""Does a round's updates in one native call, and on a second thread if the envs are worth stepping meanwhile.

Python only notes each update's hyperparameters and beta. The kernels and the random numbers are those of single
updates, so neither the length of a burst nor its thread changes a weight.
"""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rltrain.backends.executor import Executor
from rltrain.backends.native.calls import NativeCall
from rltrain.backends.native.draws import Draw
from rltrain.backends.native.queue import Job, Queue
from rltrain.backends.steps import Program
from rltrain.learning.feeds import Feed
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.compiling import Recording
from rltrain.replay.sampler import BAD_ERROR
from rltrain.system.resources import Load, usable_cores
from rltrain.training.multipliers import Multipliers
from rltrain.training.novelty import NoveltyBonus
from rltrain.training.updater import Updater
from rltrain.utils.errors import DivergedError

# A burst cannot pause, so this is how long a signal may have to wait.
_MOST_SECONDS, _MOST_UPDATES = 0.2, 4096
# The least seconds that overlap must save in a round: if a core is idle, and if the threads may have to share one.
_LEAST_GAIN, _LEAST_GAIN_UNDER_LOAD = 6e-5, 5e-4
# The helper thread saves about this share of a large update, and needs the same core.
_HELPERS_GAIN = 0.3
_LOAD_SECONDS, _TIMED_EVERY = 0.25, 128


class _Turn(NamedTuple):
    feed: Feed
    skips_check: Callable[[], bool]
    update: Job
    preparation: Job
    """All of the `update` that comes before the `program`."""
    program: Program


class Bursts:
    """After `run`, `finish` its `queue` before touching replay, the learned state or the batch."""

    def __init__(
        self,
        buffer: ReplayBuffer,
        updater: Updater,
        executor: Executor,
        multipliers: Multipliers | None,
        novelty: NoveltyBonus,
        programs: Sequence[NativeCall],
    ) -> None:
        """`programs` are the compiled ones of the updater's `cycle`."""
        self._buffer, self._updater, self._executor = buffer, updater, executor
        self._multipliers, self._novelty, self._programs = multipliers, novelty, programs
        self._large = [program for program in programs if program.is_large]
        self._feed = np.zeros(len(updater.td_errors) + 1)
        self._beta: Any = self._feed[-1:].data
        self._update_seconds, self._untimed = _MOST_SECONDS, _TIMED_EVERY
        """How long an update takes, and how many bursts have run on the second thread since that was measured."""
        self._is_timed = False
        # Launchers and schedulers say with this how many cores a job may take.
        self._cores = 1 if os.environ.get("OMP_NUM_THREADS") == "1" else usable_cores()
        self._load, self._load_due, self._is_core_idle = Load(), time.perf_counter() + _LOAD_SECONDS, False
        self.queue = Queue()
        self._record()

    @classmethod
    def if_possible(
        cls, buffer: Any, updater: Updater, executor: Executor, multipliers: Multipliers | None, novelty: NoveltyBonus
    ) -> Self | None:
        """Each update must be native code throughout, and so must replay's work around it."""
        programs = [turn.unchecked for turn in updater.cycle if isinstance(turn.unchecked, NativeCall)]
        is_native = len(programs) == len(updater.cycle) and executor.can_defer_calls
        if is_native and isinstance(buffer, ReplayBuffer) and buffer.can_be_recorded:
            return cls(buffer, updater, executor, multipliers, novelty, programs)
        return None

    def run(self, done: int, due: int, progress: float, collect_seconds: float, seconds: dict[str, float]) -> int:
        """Does or begins some of the `due` updates, and returns how many. Its time is added to `seconds`.

        `collect_seconds` is how long the next round will take to collect, if that can overlap with these.
        """
        started = time.perf_counter()
        if self._recorded_values != (self._buffer.recorded_values(), self._novelty.is_adding):
            self._record()
        count, sampler, queue, turns = due, self._buffer.sampler, self.queue, self._turns
        if due > _MOST_UPDATES or due * self._update_seconds > _MOST_SECONDS:
            most = min(int(_MOST_SECONDS / self._update_seconds) or 1, _MOST_UPDATES)
            # Only the last burst overlaps, so it is a full one.
            count = due % most or most
        for updates in range(done, end := done + count):
            turn = turns[updates % len(turns)]
            turn.feed.refresh(progress, updates)
            self._beta[0] = sampler.beta(sampler.updates)
            sampler.updates += 1
            if not turn.skips_check():
                self._run_supervised(turn, updates)
                seconds["update"] += time.perf_counter() - started
                return updates + 1 - done
            if updates + 1 < end:
                queue.add(turn.update)
        self._executor.updates, prepared = end, time.perf_counter()
        seconds["sample"] += prepared - started
        overlaps = self._cores > 1 and count == due and self._should_overlap(count, collect_seconds, prepared)
        for program in self._large:
            program.invite_helpers(self._cores > 2 or not overlaps)
        if overlaps:
            self._untimed += 1
            queue.post(turn.update, may_spin=self._is_core_idle)
            return count
        queue.run(turn.update)
        seconds["update"] += (taken := time.perf_counter() - prepared)
        self._update_seconds += (taken / count - self._update_seconds) * (0.25 if self._is_timed else 1)
        self._untimed, self._is_timed = 0, True
        return count

    def _should_overlap(self, count: int, collect_seconds: float, now: float) -> bool:
        burst_seconds = count * self._update_seconds
        gain = min(collect_seconds, burst_seconds)
        if gain < _LEAST_GAIN or self._untimed >= _TIMED_EVERY:
            return False
        if now >= self._load_due:
            self._is_core_idle, self._load_due = self._load.leaves_cores(2), now + _LOAD_SECONDS
        if self._large and self._cores == 2 and gain < _HELPERS_GAIN * burst_seconds:
            return False
        return self._is_core_idle or gain >= _LEAST_GAIN_UNDER_LOAD

    def _run_supervised(self, turn: _Turn, updates: int) -> None:
        """Runs what is queued, and then one update that is compared with eager, or is eager."""
        self.queue.run(turn.preparation)
        self._executor.updates = updates
        turn.program()
        self._executor.updates = updates + 1
        self._write_priorities()

    def _record(self) -> None:
        buffer, batch, multipliers = self._buffer, self._updater.batch, self._multipliers
        filling, writing = Recording(), Recording(DivergedError(BAD_ERROR))
        buffer.view.draw(buffer, self._feed, batch, filling)
        draws = [Draw(buffer.sampler.random, "uniform", self._feed[:-1])]
        if multipliers:
            multipliers.charge(batch, filling)
            draws.append(multipliers.draw)
        if self._novelty.is_adding:
            self._novelty.add_to(batch, filling)
        buffer.record_priorities(batch.arrays.indices, self._updater.td_errors.numpy().ravel(), writing)
        fill, self._write_priorities, self._turns = filling.as_one(), writing.as_one(), list[_Turn]()
        for (feed, supervised, _, skips_check), program in zip(self._updater.cycle, self._programs, strict=True):
            calls, inputs = [*map(self.queue.call_for, [*draws, *feed.draws]), fill], [self._feed[-1:], feed.hyper]
            update = Job([*calls, program, self._write_priorities], inputs)
            self._turns.append(_Turn(feed, skips_check, update, Job(calls, inputs), supervised))
        self.queue.reserve([job for turn in self._turns for job in (turn.update, turn.preparation)], _MOST_UPDATES)
        self._recorded_values = buffer.recorded_values(), self._novelty.is_adding
