"""A trace as tables of calls, which the runtime makes with no Python between them."""

import ctypes
import functools
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.backends.native.arena import Arena
from rltrain.backends.native.calls import NativeCall
from rltrain.backends.native.helpers import Helpers
from rltrain.backends.native.operations import Call, is_left_to_torch
from rltrain.backends.native.stages import Row, Stages, address_of
from rltrain.backends.steps import Program, run_in_turn
from rltrain.backends.tracing import Trace, map_tensors
from rltrain.utils.errors import RltrainError


def compile_trace(name: str, trace: Trace, addresses: dict[str, int]) -> Program:
    """`addresses` holds the kernels that the run has built, since its programs share many. It gains the new ones."""
    threads = torch.get_num_threads()
    built = Stages(name, trace, addresses, threads)
    runtime, arena = built.runtime, built.arena

    def sequence(has_helpers: bool) -> Program:
        programs: list[Program] = []
        for is_torchs, group in itertools.groupby(built.stages, is_left_to_torch):
            if is_torchs:
                programs += [_torch_program(stage, arena) for stage in group if isinstance(stage, Call)]
            else:
                calls = [built.calls_of(stage, has_helpers) for stage in group]
                programs.append(_Table(name, runtime, calls, has_helpers, held=(arena, built.fixed)))
        return programs[0] if len(programs) == 1 else functools.partial(run_in_turn, programs)

    alone = sequence(has_helpers=False)
    if not built.is_large:
        return alone
    helped, helpers = sequence(has_helpers=True), Helpers(address_of(runtime.help), threads)
    if isinstance(alone, _Table) and isinstance(helped, _Table):
        return _LargeTable(alone, helped, helpers)
    return lambda: helped() if helpers.wake() else alone()


class _Table(NativeCall):
    """Calls as `runtime.cpp` reads them. `held` is whatever owns the memory that they point at."""

    def __init__(self, name: str, runtime: ctypes.CDLL, stages: list[list[Row]], has_helpers: bool, held: Any) -> None:
        self._arguments = np.array([word for calls in stages for _, words in calls for word in words], np.int64)
        rows, start = [], self._arguments.ctypes.data
        for calls in stages:
            for function, words in calls:
                rows.append((function, start, len(calls) - 1))
                start += self._arguments.itemsize * len(words)
        self._rows = np.array(rows, np.int64)
        table = np.array([self._rows.ctypes.data, self._rows.ctypes.data + self._rows.nbytes, has_helpers], np.int64)
        error = RltrainError(f"An index is out of range in {name}. trainer.compile=eager shows where.")
        super().__init__(address_of(runtime.run), table, error, held)


class _LargeTable(NativeCall):
    """Its words are those of whichever of its two tables suits the cores that are free."""

    is_large = True

    def __init__(self, alone: _Table, helped: _Table, helpers: Helpers) -> None:
        super().__init__(alone.function, alone.words.copy(), alone.error, held=None)
        self._alone, self._helped, self._helpers = alone, helped, helpers

    def __call__(self) -> None:
        self.invite_helpers(True)
        super().__call__()

    def invite_helpers(self, are_welcome: bool) -> None:
        self.words[:] = (self._helped if are_welcome and self._helpers.wake() else self._alone).words


def _torch_program(call: Call, arena: Arena) -> Program:
    args, kwargs = map_tensors(arena.twin, call.arguments)
    function = functools.partial(call.function, *args, **kwargs)
    targets = [(place, arena.twin(tensor)) for place, tensor in call.results.items()]

    def program() -> None:
        results = function()
        for place, target in targets:
            target.copy_(results if isinstance(results, Tensor) else results[place])

    return program
