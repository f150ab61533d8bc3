"""Adds the copies that let a loop use whole vectors, and drops those that a program can do without."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from rltrain.backends.native.formulas import cast
from rltrain.backends.native.fusion import Nest, Stage
from rltrain.backends.native.operations import Access, Call, Operation, Routine, Statement

# A smaller matrix does not fill the runtime's vectors, and fewer elements do not repay a pass of their own.
_SHORTEST_SIDE, _FEWEST_TRANSPOSED = 8, 2048
_SHORT_ROWS, _FEWEST_FLATTENED = {length for length in range(32) if length % 8}, 128


def with_transpositions(operations: Sequence[Operation], temporaries: dict[int, int]) -> Iterator[Operation]:
    """A loop that reads a matrix down its columns takes one number at a time, so it is given a transposed copy."""
    for operation in operations:
        if isinstance(operation, Statement) and operation.kind == "store":
            reads = list(operation.reads)
            for position, source in enumerate(reads):
                if _is_transposed(source):
                    reads[position] = _contiguous_twin(source, temporaries)
                    loops = [(1, 0), *source.loops][-3:]
                    yield Routine("transposition", reads[position], [source], tuple(itertools.chain(*loops)))
            operation = replace(operation, reads=reads)
        yield operation


def _is_transposed(source: Access) -> bool:
    if source.dtype is not torch.float32 or source.is_indirect or len(source.loops) not in (2, 3):
        return False
    (rows, row_stride), (columns, column_stride) = source.loops[-2:]
    is_large = min(rows, columns) >= _SHORTEST_SIDE and source.spans[-1] >= _FEWEST_TRANSPOSED
    return is_large and row_stride == 1 and column_stride > 1


def flattened(stage: Stage, temporaries: dict[int, int]) -> list[Stage]:
    """Short rows would leave vectors half empty, so costly functions get one long loop, between two of copies."""
    if not isinstance(stage, Nest) or len(stage.spans) < 2 or stage.spans[0] not in _SHORT_ROWS:
        return [stage]
    stores = [statement for statement in stage.statements if statement.kind == "store"]
    loaded, stored = dict.fromkeys(stage.reads), dict.fromkeys(statement.target for statement in stores)
    whole = stage.spans[-1]
    is_costly = whole >= _FEWEST_FLATTENED and any("_of(" in statement.formula for statement in stores)
    if not is_costly or any(a.is_indirect for a in (*loaded, *stage.writes)) or _overwrites_what_it_reduces(stage):
        return [stage]
    flat = ((whole, 0),), ((whole, 1),)
    twins = {access: _contiguous_twin(access, temporaries) for access in loaded | stored if access.loops not in flat}
    statements = [
        replace(s, target=twins.get(s.target, s.target), reads=[twins.get(source, source) for source in s.reads])
        for s in stage.statements
    ]
    before = [Statement(twin, [access], "{0}") for access, twin in twins.items() if access in loaded]
    after = [Statement(access, [twin], "{0}") for access, twin in twins.items() if access in stored]
    nests = (
        Nest(stage.spans, before),
        Nest([whole], [statement for statement in statements if statement.kind == "store"]),
        Nest(stage.spans, [*after, *(statement for statement in statements if statement.kind != "store")]),
    )
    return [nest for nest in nests if nest.statements]


def _overwrites_what_it_reduces(nest: Nest) -> bool:
    reduced: set[Access] = set()
    for statement in nest.statements:
        if statement.target in reduced:
            return True
        reduced.update(statement.reads if statement.kind == "reduce" else ())
    return False


def _contiguous_twin(access: Access, temporaries: dict[int, int]) -> Access:
    """Adds a temporary, under a negative number, which no tensor's address can be."""
    storage, size = -1 - len(temporaries), access.spans[-1]
    temporaries[storage] = size * access.dtype.itemsize
    return Access(storage, 0, access.dtype, ((size, 1),))


class Merging:
    """Where two temporaries hold the same numbers for good, moves one onto the other and drops the copy.

    A gradient is then computed in its place in the flat vector, and a convolution's patches are gathered once.
    """

    def __init__(self, operations: Sequence[Operation], temporaries: dict[int, int]) -> None:
        self._sizes, self._moves = temporaries, dict[int, tuple[int, int]]()
        # Each storage's uses: the operation's position, the access, and whether it writes.
        self._uses: defaultdict[int, list[tuple[int, Access, bool]]] = defaultdict(list)
        for position, operation in enumerate(operations):
            for accesses, is_write in ((operation.reads, False), (operation.writes, True)):
                for access in accesses:
                    self._uses[access.storage].append((position, access, is_write))
        # torch is handed the tensors that the trace was lowered with, so those stay where they are.
        self._pinned = {a.storage for call in operations if isinstance(call, Call) for a in (*call.reads, *call.writes)}
        self._copies: dict[tuple[Access, int], Access] = {}
        needed = [operation for n, operation in enumerate(operations) if not self._drops(n, operation)]
        self.operations = [self._relocated(operation) for operation in needed]

    def moved(self, access: Access) -> Access:
        while access.storage in self._moves:
            storage, shift = self._moves[access.storage]
            access = replace(access, storage=storage, offset=access.offset + shift)
        return access

    def _relocated(self, operation: Operation) -> Operation:
        if isinstance(operation, Call):
            return operation
        return replace(operation, target=self.moved(operation.target), reads=list(map(self.moved, operation.reads)))

    def _drops(self, position: int, operation: Operation) -> bool:
        if not _is_copy(operation):
            return False
        target, source = self.moved(operation.writes[0]), self.moved(operation.reads[0])
        if target.storage not in self._sizes or not _is_contiguous(target):
            return False
        if any(n < position or (n > position and is_write) for n, is_write in self._touching(target)):
            return False
        writes = [n for n, is_write in self._touching(source) if is_write]
        if not (_is_contiguous(source) and source.storage in self._sizes and max(writes, default=0) < position):
            # An earlier copy will do, if the original has not changed since.
            version = max((n for n in writes if n < position), default=-1)
            source = self.moved(self._copies.setdefault((source, version), target))
        if source.storage == target.storage or not (self._move(target, source) or self._move(source, target)):
            return False
        uses = self._uses[self.moved(target).storage]
        uses[:] = [use for use in uses if use[0] != position]
        return True

    def _touching(self, access: Access) -> list[tuple[int, bool]]:
        return [(n, is_write) for n, other, is_write in self._uses[access.storage] if other.may_overlap(access)]

    def _move(self, whole: Access, onto: Access) -> bool:
        """Only if the first covers its storage."""
        uses = self._uses[whole.storage]
        is_whole = math.prod(whole.spans[-1:]) * whole.dtype.itemsize == self._sizes[whole.storage]
        # A view of a wider dtype might lose its alignment.
        if not is_whole or whole.storage in self._pinned or any(a.dtype is not whole.dtype for _, a, _ in uses):
            return False
        self._moves[whole.storage] = onto.storage, onto.offset
        self._uses[onto.storage] += [(n, self.moved(access), is_write) for n, access, is_write in uses]
        return True


def _is_copy(operation: Operation) -> bool:
    if isinstance(operation, Statement):
        is_plain = operation.kind == "store" and operation.formula == cast("{0}", operation.target.dtype)
        return is_plain and operation.reads[0].dtype is operation.target.dtype
    return isinstance(operation, Routine) and operation.name == "transposition"


def _is_contiguous(access: Access) -> bool:
    return [stride for _, stride in access.loops] in ([], [1])
