"""Puts statements that walk the same elements into one nest of loops, where their values stay in registers."""

import itertools
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from rltrain.backends.native.operations import Access, Call, Operation, Routine, Statement, is_left_to_torch


@dataclass(eq=False)
class Nest:
    spans: list[int] = field(default_factory=list)
    """As in `Access`. Each divides the next. With none, the statements are of single numbers."""
    statements: list[Statement] = field(default_factory=list)

    @property
    def reads(self) -> list[Access]:
        """From memory."""
        known: set[Access] = set()
        loaded = []
        for statement in self.statements:
            loaded += [source for source in statement.reads if source not in known]
            known |= {*statement.reads, statement.target}
        return loaded

    @property
    def writes(self) -> list[Access]:
        return [statement.target for statement in self.statements]


Stage: TypeAlias = Nest | Routine | Call


def fuse(operations: Sequence[Operation], temporaries: Container[int]) -> list[Stage]:
    # Even positions are for scalars, such as Adam's step size. They are computed as early as possible, so that they
    # do not separate two statements that could share a nest.
    stages: list[Stage] = [Nest()]
    # Each storage's uses so far: the stage, the access, and whether that is plain. A plain access touches each
    # element in its own turn of the loop and in no other.
    reads, writes = (defaultdict[int, list[tuple[int, Access, bool]]](list) for _ in range(2))
    for operation in _needed(operations, temporaries):
        is_store = isinstance(operation, Statement) and operation.kind == "store"
        own = [(access, False, not access.is_indirect) for access in operation.reads]
        own += [(access, True, is_store) for access in operation.writes]
        earliest = 0
        for access, is_write, is_plain in own:
            for position, other, was_plain in writes[access.storage] + (reads[access.storage] if is_write else []):
                if other.may_overlap(access):
                    can_share = is_plain and was_plain and other == access
                    earliest = max(earliest, position + (not can_share))
        position = _place(operation, stages, earliest)
        for access, is_write, is_plain in own:
            (writes if is_write else reads)[access.storage].append((position, access, is_plain))
    return [stage for stage in stages if not isinstance(stage, Nest) or stage.statements]


def _needed(operations: Sequence[Operation], temporaries: Container[int]) -> list[Operation]:
    kept, wanted = [], set()
    for operation in reversed(operations):
        targets = [access.storage for access in operation.writes]
        if is_left_to_torch(operation) or any(t in wanted or t not in temporaries for t in targets):
            kept.append(operation)
            wanted |= {access.storage for access in operation.reads}
    return kept[::-1]


def _place(operation: Operation, stages: list[Stage], earliest: int) -> int:
    if not isinstance(operation, Statement):
        stages += [operation, Nest()]
        return len(stages) - 2
    spans = sorted({span for access in (operation.target, *operation.reads) for span in access.spans})
    position = earliest + (earliest % 2 != bool(spans))
    while position >= len(stages):
        stages += [Nest(), Nest()]
    if spans and not _fits(stages[position], spans):
        position = len(stages)
        stages += [Nest(), Nest()]
    nest = stages[position]
    assert isinstance(nest, Nest)
    nest.spans = sorted({*nest.spans, *spans})
    nest.statements.append(operation)
    return position


def _fits(stage: Stage, spans: list[int]) -> bool:
    if not isinstance(stage, Nest):
        return False
    joined = sorted({*stage.spans, *spans})
    is_as_large = not stage.spans or stage.spans[-1] == spans[-1]
    return is_as_large and all(outer % inner == 0 for inner, outer in itertools.pairwise(joined))
