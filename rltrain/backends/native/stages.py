"""Takes a trace through the compiler's passes, to the calls that the runtime makes and the memory that they use."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rltrain.backends.native.arena import Arena
from rltrain.backends.native.convolutions import ConvolvingLowering
from rltrain.backends.native.copies import Merging, flattened, with_transpositions
from rltrain.backends.native.emission import Emission
from rltrain.backends.native.fusion import Nest, Stage, fuse
from rltrain.backends.native.libraries import load_libraries, runtime_source
from rltrain.backends.native.operations import Access, Call, Routine, storage_of
from rltrain.backends.tracing import Trace

# Below these, handing work to another core costs more than it saves. In multiplications, and in elements.
_LARGE_PROGRAM, _LARGE_PRODUCT, _LARGE_NEST = 4_000_000, 200_000, 16_000

Row = tuple[int, list[int]]
"""A function's address, and its arguments."""


class Stages:
    """Points the trace's `probed` tensors at the memory in which the program computes those values.

    The comparison with eager thus reads the very numbers that an update used, and no call pays for copying them.
    """

    def __init__(self, name: str, trace: Trace, addresses: dict[str, int], threads: int) -> None:
        """`addresses` holds the kernels that the run has built, since its programs share many. It gains the new ones."""
        lowered = ConvolvingLowering(trace)
        probed = {tensor: Access.of(tensor) for tensor in trace.probed if tensor.numel()}
        sizes = lowered.temporaries | {storage_of(tensor): tensor.untyped_storage().nbytes() for tensor in probed}
        merged = Merging(list(with_transpositions(lowered.operations, sizes)), sizes)
        kept = {merged.moved(access).storage for access in probed.values()}
        fused = fuse(merged.operations, sizes.keys() - kept)
        self.stages = stages = [part for stage in fused for part in flattened(stage, sizes)]
        self.is_large = any(_multiplications(stage) >= _LARGE_PROGRAM for stage in stages)
        self._parts = max(threads, 2) if self.is_large else 1
        discarded = sizes.keys() - kept - {access.storage for stage in stages for access in stage.reads}
        # A nest is split even when no helper comes, since a loop's last few elements may round in their own way.
        self._emissions = {s: Emission(s, discarded, self._parts_of(s)) for s in stages if isinstance(s, Nest)}
        kernels: dict[Stage, str] = {nest: emission.kernel() for nest, emission in self._emissions.items()}
        kernels |= {stage: stage.kernel for stage in stages if isinstance(stage, Routine) and stage.kernel}
        self.runtime = _load(name, list(kernels.values()), addresses)
        self._functions = {stage: addresses[kernel] for stage, kernel in kernels.items()}
        used = [self._emissions[s].pointers if isinstance(s, Nest) else [*s.reads, *s.writes] for s in stages]
        self.arena = Arena(sizes, [*([access.storage for access in accesses] for accesses in used), kept])
        self.fixed: list[Tensor] = lowered.fixed
        for tensor, access in probed.items():
            place = merged.moved(access)
            view = self.arena.view(place.storage, place.offset, tensor)
            tensor.set_(view.untyped_storage(), view.storage_offset(), view.shape, view.stride())

    def calls_of(self, stage: Stage, has_helpers: bool) -> list[Row]:
        """These may run at once."""
        assert not isinstance(stage, Call)
        if isinstance(stage, Routine):
            parts = self._parts if has_helpers and _multiplications(stage) >= _LARGE_PRODUCT else 1
            words = [*map(self._address, (stage.target, *stage.reads)), *stage.numbers]
            function = self._functions.get(stage) or address_of(self.runtime[stage.name])
            return [(function, [*words, part, parts]) for part in range(parts)]
        emission, function = self._emissions[stage], self._functions[stage]
        starts = [(self._address(access), emission.part_bytes(access)) for access in emission.pointers]
        return [(function, [at + part * step for at, step in starts]) for part in range(self._parts_of(stage))]

    def _address(self, access: Access) -> int:
        return self.arena.address(access.storage) + access.offset

    def _parts_of(self, nest: Nest) -> int:
        """The outermost loop can be split if no two of its turns write the same element."""
        inner, whole = [1, 1, *nest.spans][-2:]
        is_direct = not any(access.is_indirect for access in (*nest.reads, *nest.writes))
        # A reduction begins by filling its whole result.
        can_split = is_direct and all(statement.kind == "store" for statement in nest.statements)
        return self._parts if can_split and whole >= _LARGE_NEST and whole // inner % self._parts == 0 else 1


def _load(name: str, kernels: Sequence[str], addresses: dict[str, int]) -> ctypes.CDLL:
    """Returns the runtime. The kernels are built in two halves, side by side."""
    new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in addresses]
    halves = [half for half in (new[::2], new[1::2]) if half]
    sources = ["\n".join(kernel.replace("@", str(n)) for n, kernel in enumerate(half)) for half in halves]
    runtime, *libraries = load_libraries(name, [runtime_source(), *sources])
    for half, library in zip(halves, libraries, strict=True):
        addresses |= {kernel: address_of(library[f"kernel_{n}"]) for n, kernel in enumerate(half)}
    return runtime


def _multiplications(stage: Stage) -> int:
    return math.prod(stage.numbers[:3]) if isinstance(stage, Routine) and stage.name == "product" else 0


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
