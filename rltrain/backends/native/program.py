"""A trace as tables of calls, which the runtime makes with no Python between them."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.backends.native.arena import Arena
from rltrain.backends.native.emission import Emission
from rltrain.backends.native.fusion import Nest, Stage, fuse
from rltrain.backends.native.helpers import Helpers
from rltrain.backends.native.libraries import load_libraries, own_source
from rltrain.backends.native.lowering import Lowering
from rltrain.backends.native.operations import Call, is_left_to_torch
from rltrain.backends.steps import Program, run_in_turn
from rltrain.backends.tracing import Trace, map_tensors
from rltrain.utils.errors import RltrainError

# Below these, handing work to another core costs more than it saves. In multiplications, and in elements.
_LARGE_PROGRAM, _LARGE_PRODUCT, _LARGE_NEST = 4_000_000, 200_000, 16_000

_Row = tuple[int, list[int]]
"""A function's address, and its arguments."""


def compile_trace(name: str, trace: Trace, addresses: dict[str, int]) -> Program:
    """`addresses` holds the kernels that the run has built, since its programs share many. It gains the new ones."""
    lowered, threads = Lowering(trace), torch.get_num_threads()
    stages = fuse(lowered.operations, lowered.temporaries)
    is_large = any(_multiplications(stage) >= _LARGE_PROGRAM for stage in stages)
    parts = max(threads, 2) if is_large else 1
    discarded = lowered.temporaries.keys() - {access.storage for stage in stages for access in stage.reads}
    # A nest is split even when no helper comes, since a loop's last few elements may round in their own way.
    emissions = {s: Emission(s, discarded, _parts_of(s, parts)) for s in stages if isinstance(s, Nest)}
    kernels = {nest: emission.kernel() for nest, emission in emissions.items()}
    runtime = _load(name, list(kernels.values()), addresses)
    used = [emissions[s].pointers if isinstance(s, Nest) else [*s.reads, *s.writes] for s in stages]
    arena = Arena(lowered.temporaries, [[access.storage for access in accesses] for accesses in used])

    def calls_of(stage: Stage, has_helpers: bool) -> list[_Row]:
        if isinstance(stage, Call):
            shares = parts if has_helpers and _multiplications(stage) >= _LARGE_PRODUCT else 1
            result, left, right = map(arena.twin, (stage.results[0], *stage.arguments[0]))
            matrices = [word for matrix in (result, left, right) for word in (matrix.data_ptr(), *matrix.stride())]
            words = [*matrices, *left.shape, right.shape[1]]
            return [(_address_of(runtime.product), [*words, part, shares]) for part in range(shares)]
        emission, function = emissions[stage], addresses[kernels[stage]]
        starts = [(arena.address(a.storage) + a.offset, emission.part_bytes(a)) for a in emission.pointers]
        return [(function, [at + part * step for at, step in starts]) for part in range(_parts_of(stage, parts))]

    def sequence(has_helpers: bool) -> Program:
        programs: list[Program] = []
        for is_torchs, group in itertools.groupby(stages, is_left_to_torch):
            if is_torchs:
                programs += [_torch_program(stage, arena) for stage in group if isinstance(stage, Call)]
            else:
                calls = [calls_of(stage, has_helpers) for stage in group]
                programs.append(_Table(name, runtime, calls, has_helpers, held=(arena, lowered.fixed)))
        return programs[0] if len(programs) == 1 else functools.partial(run_in_turn, programs)

    alone = sequence(has_helpers=False)
    if not is_large:
        return alone
    helped, helpers = sequence(has_helpers=True), Helpers(_address_of(runtime.help), threads)
    return lambda: helped() if helpers.wake() else alone()


def _load(name: str, kernels: Sequence[str], addresses: dict[str, int]) -> ctypes.CDLL:
    """Returns the runtime. The kernels are built in two halves, side by side."""
    new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in addresses]
    halves = [half for half in (new[::2], new[1::2]) if half]
    sources = ["\n".join(kernel.replace("@", str(n)) for n, kernel in enumerate(half)) for half in halves]
    runtime, *libraries = load_libraries(name, [own_source("runtime.cpp"), *sources])
    for half, library in zip(halves, libraries, strict=True):
        addresses |= {kernel: _address_of(library[f"kernel_{n}"]) for n, kernel in enumerate(half)}
    return runtime


class _Table:
    """Calls as `runtime.cpp` reads them. `held` is whatever owns the memory that they point at."""

    def __init__(self, name: str, runtime: ctypes.CDLL, stages: list[list[_Row]], has_helpers: bool, held: Any) -> None:
        self._name, self._held = name, held
        self._arguments = np.array([word for calls in stages for _, words in calls for word in words], np.int64)
        rows, start = [], self._arguments.ctypes.data
        for calls in stages:
            for function, words in calls:
                rows.append((function, start, len(calls) - 1))
                start += self._arguments.itemsize * len(words)
        self._rows = np.array(rows, np.int64)
        runtime.run.restype = ctypes.c_bool
        ends = (ctypes.c_void_p(self._rows.ctypes.data + offset) for offset in (0, self._rows.nbytes))
        self._run = functools.partial(runtime.run, *ends, has_helpers)

    def __call__(self) -> None:
        if self._run():
            raise RltrainError(f"An index is out of range in {self._name}. trainer.compile=eager shows where.")


def _torch_program(call: Call, arena: Arena) -> Program:
    args, kwargs = map_tensors(arena.twin, call.arguments)
    function = functools.partial(call.function, *args, **kwargs)
    targets = [(place, arena.twin(tensor)) for place, tensor in call.results.items()]

    def program() -> None:
        results = function()
        for place, target in targets:
            target.copy_(results if isinstance(results, Tensor) else results[place])

    return program


def _multiplications(stage: Stage) -> int:
    return stage.results[0].numel() * len(stage.arguments[0][1]) if isinstance(stage, Call) and stage.is_product else 0


def _parts_of(nest: Nest, parts: int) -> int:
    """The outermost loop can be split if no two of its turns write the same element."""
    inner, whole = [1, 1, *nest.spans][-2:]
    is_direct = not any(access.is_indirect for access in (*nest.reads, *nest.writes))
    # A reduction begins by filling its whole result.
    can_split = is_direct and all(statement.kind == "store" for statement in nest.statements)
    return parts if can_split and whole >= _LARGE_NEST and whole // inner % parts == 0 else 1


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
