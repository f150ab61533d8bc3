"""Runs several jobs in one thread, each in a greenlet that waits whenever it needs a stacked program."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from greenlet import getcurrent, greenlet
from numpy.random.mtrand import set_bit_generator

from rltrain.errors import RltrainError, describe
from rltrain.execution.executor import Executor
from rltrain.execution.generators import OwnGenerators
from rltrain.execution.stack import Stack
from rltrain.execution.steps import HOT_ROLES, Program, Role, Step
from rltrain.execution.tracing import Trace, UntraceableError, trace
from rltrain.runs.messages import voice
from rltrain.runs.signals import Stopped, StopRequest

log = logging.getLogger(__name__)


class Seat(Executor):
    """One job's executor. It binds nothing until `ready`, since stacking moves the job's weights."""

    def __init__(self, name: str, number: int, size: int, stop: StopRequest, job: Callable[["Seat"], object]) -> None:
        """`size` counts the seats of finished jobs too."""
        self.name, self.number, self.jobs, self.stop = name, number, size, stop
        self.thread = greenlet(lambda: job(self))
        self.wants = -1
        """The position in `steps` of what the job is waiting for."""
        self.steps: list[tuple[Role, Step]] = []
        self.traces: list[Trace] = []
        self._programs: list[Program] = []
        self._conductor, self._generators = getcurrent(), OwnGenerators()

    def take(self, own: Executor) -> Executor:
        """`own` is what the job would use alone."""
        super().__init__(own.way, own.device)
        self.own, self.is_asynchronous, self.overlaps = own, own.is_asynchronous, own.overlaps
        return self

    def bind(self, role: Role, *steps: Step) -> Program:
        if role not in HOT_ROLES:
            bound = functools.cache(lambda: self.own.bind(role, *steps))
            return lambda: bound()()
        (step,), position = steps, len(self.steps)
        self.steps.append((role, step))
        return lambda: self._programs[position]()

    def ready(self) -> str:
        if obstacle := self._trace():
            log.info("Runs alone, since %s.", obstacle)
        if seating := self._wait(-1):
            self._programs = [functools.partial(self._wait, position) for position in range(len(self.steps))]
            return str(seating)
        self._programs = [self.own.bind(role, step) for role, step in self.steps]
        return self.own.ready()

    def resume(self, answer: object = None) -> None:
        voice.job = self.name
        self.thread.switch(answer)

    def throw(self, error: BaseException) -> None:
        voice.job = self.name
        self.thread.throw(error)

    def _trace(self) -> str | None:
        if self.way == "eager":
            return "trainer.compile is eager"
        try:
            with torch.random.fork_rng(devices=[]):
                traces = [_trace_on(self.device, step) for _, step in self.steps]
        except UntraceableError as reason:
            return f"its network or agent cannot be traced: {reason}"
        if any(recorded.is_random for recorded in traces):
            return "its network draws from torch's own generator, as dropout does"
        self.traces = traces
        return None

    def _wait(self, position: int) -> Any:
        self.wants = position
        self._generators.put_aside()
        answer = self._conductor.switch()
        self._generators.take_up()
        return answer


def _trace_on(device: torch.device, step: Step) -> Trace:
    on_host = step.on_host((step.inputs, step.outputs))
    twins = {id(tensor): tensor.to(device) for tensor in on_host}
    recorded, originals = trace(step.moved(twins, twins).writes), {id(twins[id(t)]): t for t in on_host}
    recorded.tensors = [originals.get(id(tensor), tensor) for tensor in recorded.tensors]
    return recorded


def run_in_lockstep(seats: Sequence[Seat], stop: StopRequest, note: Callable[[list[str]], None]) -> None:
    """Sets each job up, then trains one stack of like jobs after another.

    If the jobs turn out to differ, they get new seats, and `note` is told each stack's names.
    """
    try:
        stacks: dict[object, list[Seat]] = defaultdict(list)
        for seat in seats:
            if stop.is_set():
                return
            set_bit_generator(np.random.MT19937())
            voice.job = seat.name
            seat.thread.switch()
            if seat.thread:
                stacks[(seat.way, *map(Trace.fingerprint, seat.traces)) if seat.traces else seat].append(seat)
        for members in stacks.values():
            stop.is_deferred = False
            if stop.is_set():
                return
            if len(stacks) > 1:
                for number, seat in enumerate(members):
                    seat.number, seat.jobs = number, len(members)
                note([seat.name for seat in members])
            _train(members)
    finally:
        stop.is_deferred = True
        for seat in (seat for seat in seats if seat.thread):
            seat.throw(Stopped(stop.signal))
        voice.job = ""


def _train(members: Sequence[Seat]) -> None:
    first, size = members[0], members[0].jobs
    if size == 1 and first.traces:
        voice.job = first.name
        log.info(
            "Runs alone, since its stack has room for no other job, or none has the same env, pace and traced update."
        )
    voice.job = ""
    stack = Stack(first.own, [seat.number for seat in members], size)
    programs = _stacked(members, stack) if size > 1 and first.traces else []
    for seat in members:
        seat.jobs = size if programs else 1
        seat.resume(programs and f"{first.own.ready()}, fused as job {seat.number + 1} of {size}")
    # Jobs that resume a little apart fall into step, since only those that want the same as the first go on.
    while members := [seat for seat in members if seat.thread]:
        served = [seat for seat in members if seat.wants == members[0].wants]
        try:
            programs[served[0].wants]([seat.number for seat in served])
        except (RuntimeError, IndexError) as error:
            _evict(members, served, stack, error)
            continue
        for seat in served:
            seat.resume()


def _evict(members: Sequence[Seat], served: Sequence[Seat], stack: Stack, error: Exception) -> None:
    """Fails the jobs whose own step raises too. The others then ask again, with those rows made harmless."""
    position = served[0].wants
    for seat in members:
        step = seat.steps[position][1]
        try:
            seat.own.call(step.function, step.inputs)
        except Exception as own_error:
            seat.throw(own_error)
    if not stack.keep_only([seat.number for seat in members if seat.thread]):
        for seat in (seat for seat in served if seat.thread):
            seat.throw(error)


def _stacked(members: Sequence[Seat], stack: Stack) -> list[Callable[[Sequence[int]], None]]:
    log.info("Training %d jobs as one.", len(members))
    try:
        return [
            stack.bind(role, step, [seat.traces[position] for seat in members])
            for position, (role, step) in enumerate(members[0].steps)
        ]
    except (RuntimeError, RltrainError) as error:
        log.warning("They run one by one, since stacking them failed: %s", describe(error).splitlines()[0])
        return []
