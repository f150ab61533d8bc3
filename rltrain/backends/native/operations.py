"""What a trace is lowered to. A view is only another way to walk some storage, so views need no operation."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor


@dataclass(frozen=True)
class Access:
    """The elements that a nest of loops visits, in order. Two that visit the same ones in the same order are equal."""

    storage: int
    offset: int
    """In bytes."""
    dtype: torch.dtype
    loops: tuple[tuple[int, int], ...]
    """Each one's length and stride, outermost first."""
    is_indirect: bool = False
    """An index is added, so any element of the storage may be meant."""

    @classmethod
    def of(cls, tensor: Tensor, order: Sequence[int] | None = None, is_indirect: bool = False) -> "Access":
        loops: list[tuple[int, int]] = []
        for axis in range(tensor.ndim) if order is None else order:
            length, stride = tensor.shape[axis], tensor.stride(axis)
            if loops and loops[-1][1] == length * stride:
                loops[-1] = loops[-1][0] * length, stride
            elif length > 1:
                loops.append((length, stride))
        return cls(storage_of(tensor), tensor.data_ptr() - storage_of(tensor), tensor.dtype, tuple(loops), is_indirect)

    @cached_property
    def spans(self) -> list[int]:
        """How many elements the innermost loop visits, the two innermost, and so on."""
        return list(itertools.accumulate((length for length, _ in reversed(self.loops)), operator.mul))

    @cached_property
    def _end(self) -> float:
        last = sum((length - 1) * stride for length, stride in self.loops)
        return math.inf if self.is_indirect else self.offset + (last + 1) * self.dtype.itemsize

    def may_overlap(self, other: "Access") -> bool:
        """With another access to the same storage."""
        return self.offset < other._end and other.offset < self._end

    def stride_over(self, span: int) -> int:
        """Of a loop whose every turn visits `span` elements."""
        inner = 1
        for length, stride in reversed(self.loops):
            if span < inner * length:
                return stride * (span // inner)
            inner *= length
        return 0


@dataclass(frozen=True, eq=False)
class Statement:
    """For each element, `formula` of what it `reads`, which it names {0}, {1} and so on."""

    target: Access
    reads: Sequence[Access]
    formula: str
    kind: Literal["store", "reduce", "scatter"] = "store"
    """To reduce, the formula also names the `{total}` so far. To scatter, it assigns by itself, relative to `{target}`."""
    initial: str = ""
    """What a reduction starts from."""

    @property
    def writes(self) -> Sequence[Access]:
        return (self.target,)


@dataclass(frozen=True, eq=False)
class Routine:
    """A function in C++, which takes the addresses of the `target` and the `reads`, and then the `numbers`."""

    name: Literal["product", "transposition", "planes"]
    target: Access
    reads: Sequence[Access]
    numbers: tuple[int, ...] = ()
    kernel: str = ""
    """Its source, which exports `kernel_@`, unless the runtime has it."""

    @property
    def writes(self) -> Sequence[Access]:
        return (self.target,)


@dataclass(frozen=True, eq=False)
class Call:
    """An operation on whole tensors that is left to torch, such as a large convolution."""

    function: Any
    arguments: tuple[Any, dict[str, Any]]
    results: dict[int, Tensor]
    """The new tensors, by their place among what it returns."""
    reads: Sequence[Access]
    writes: Sequence[Access]


Operation: TypeAlias = Statement | Routine | Call


def is_left_to_torch(operation: object) -> bool:
    return isinstance(operation, Call)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
