"""Which calls the compiler may turn into C++. This is an allow-list: every other call is left to torch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rltrain.backends.native.formulas import C_TYPES
from rltrain.backends.native.operations import Access

# An operation's other overloads, such as `div.Tensor_mode` or `sum.IntList_out`, take options that no rule reads.
_OVERLOADS = {"default", "Tensor", "Scalar", "Tensor_Scalar", "self", "dim", "dims", "dim_IntList", "start", "start_step"}  # fmt: skip


def is_covered(function: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Whether a rule for the operation, if there is one, holds for this overload and for these tensors."""
    name, _, overload = function.__name__.partition(".")
    if function.namespace != "aten" or overload not in _OVERLOADS:
        return False
    # A lazily conjugated or negated view does not hold the values that it stands for.
    if any(t.dtype not in C_TYPES or t.is_conj() or t.is_neg() for t in (*inputs, *outputs)):
        return False
    if name != "cat" and not all(map(Tensor.numel, (*inputs, *outputs))):
        return False
    return not any(_depends_on_order(output, inputs) for output in outputs)


def _depends_on_order(target: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Whether a write in place changes an element twice, or changes one that it also reads elsewhere."""
    written, extent = Access.of(target), 0
    for length, stride in sorted(written.loops, key=lambda loop: loop[1]):
        if stride <= extent:
            return True
        extent += (length - 1) * stride
    reads = [Access.of(tensor) for tensor in inputs]
    return any(read.storage == written.storage and read != written and read.may_overlap(written) for read in reads)


def can_convert(value: Any, dtype: torch.dtype) -> bool:
    """Whether C++ turns an operand into `dtype` as torch does. Out of range, torch wraps, saturates or raises."""
    if isinstance(value, Tensor):
        is_truncated = value.is_floating_point() and not dtype.is_floating_point and dtype is not torch.bool
        return not is_truncated or dtype in (torch.int32, torch.int64)
    if not isinstance(value, int | float):
        return True
    if isinstance(value, float):
        return dtype.is_floating_point and (abs(value) <= torch.finfo(dtype).max or not math.isfinite(value))
    if dtype is torch.bool:
        return value in (0, 1)
    limits = torch.iinfo(torch.int64 if dtype.is_floating_point else dtype)
    return limits.min <= value <= limits.max
