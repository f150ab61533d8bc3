"""A small convolution and its gradients, on which torch spends most of its time outside the arithmetic.

They become matrix products with a row for each patch of the input, or for planes of booleans, calls of `planes.cpp`.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rltrain.backends.native.decompositions import DECOMPOSITIONS
from rltrain.backends.native.libraries import own_source
from rltrain.backends.native.lowering import Lowering
from rltrain.backends.native.operations import Access, Routine, storage_of
from rltrain.backends.tracing import Trace

# In numbers. The patches repeat the input, and with more of them torch's kernels are as quick.
_LARGEST_PATCHES = 800_000
# `planes.cpp` keeps its canvas on the stack, fills whole vectors on any processor, and reads a mask's bits at once.
_LARGEST_CANVAS, _WIDEST_VECTOR, _MASK_BITS = 16384, 16, 64
_SIZES = (
    *("COUNT", "HEIGHT", "WIDTH", "INPUTS", "KERNEL_HEIGHT", "KERNEL_WIDTH", "OUTPUTS"),
    *("ROW_PADDING", "COLUMN_PADDING", "IS_GRADIENT"),
)


class _Convolution:
    """Tensors here have their channels last, so that a patch is a few long runs of memory."""

    def __init__(self, x: Tensor, weight: Tensor, output: Tensor, options: Sequence[Any], is_boolean: bool) -> None:
        *geometry, is_transposed, _, groups = options
        self.x, self.weight = x.movedim(1, -1), weight.movedim(1, -1)
        self._kernel, self._terms = weight.shape[2:], math.prod(weight.shape[1:])
        # One number stands for every axis.
        self._stride, self._padding, self._dilation = ([*own] * (len(self._kernel) // len(own)) for own in geometry)
        self.is_of_planes = is_boolean and self._fits_planes()
        is_small = self.is_of_planes or output.numel() // len(weight) * self._terms <= _LARGEST_PATCHES
        self.is_native = is_small and weight.dtype is torch.float32 and groups == 1 and not is_transposed

    def patches(self) -> Tensor:
        if any(self._padding):
            self._inside(padded := self._padded_zeros()).copy_(self.x)
        else:
            padded = self.x.contiguous()
        return self._windows(padded).contiguous().view(-1, self._terms)

    def summed(self, patches: Tensor) -> Tensor:
        """Adds each row to the place that its patch came from."""
        windows = self._windows(padded := self._padded_zeros())
        # Windows overlap, but their elements at one place in the kernel do not.
        for place in itertools.product(*map(range, self._kernel)):
            index: Any = ..., *place, slice(None)
            windows[index].add_(patches.view(windows.shape)[index])
        return self._inside(padded)

    def planes_kernel(self, is_gradient: bool) -> str:
        sizes = *self.x.shape, *self._kernel, len(self.weight), *self._padding, int(is_gradient)
        constants = ", ".join(f"{name} = {size}" for name, size in zip(_SIZES, sizes, strict=True))
        return f"namespace planes_@ {{\nconstexpr int {constants};\n{own_source('planes.cpp')}}}\n"

    def _fits_planes(self) -> bool:
        axes, outputs = list(zip(self.x.shape[1:-1], self._kernel, self._padding, strict=True)), len(self.weight)
        is_plain = len(axes) == 2 and {*self._stride, *self._dilation} == {1} and all(p < k for _, k, p in axes)
        fits = math.prod(side + size - 1 for side, size, _ in axes) * outputs <= _LARGEST_CANVAS
        return is_plain and fits and outputs % _WIDEST_VECTOR == 0 and math.prod(self.x.shape[1:]) >= _MASK_BITS

    def _padded_zeros(self) -> Tensor:
        count, *sides, channels = self.x.shape
        return self.x.new_zeros(count, *(n + 2 * edge for n, edge in zip(sides, self._padding, strict=True)), channels)

    def _inside(self, padded: Tensor) -> Tensor:
        return padded[:, *(slice(edge, -edge or None) for edge in self._padding)]

    def _windows(self, padded: Tensor) -> Tensor:
        """A view of shape [batch, *positions, *kernel, channels]."""
        for axis, (size, stride, gap) in enumerate(zip(self._kernel, self._stride, self._dilation, strict=True), 1):
            padded = padded.unfold(axis, (size - 1) * gap + 1, stride)[..., ::gap]
        return padded.movedim(len(self._kernel) + 1, -1)


class ConvolvingLowering(Lowering):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace, DECOMPOSITIONS | {"convolution": self._forward, "convolution_backward": self._backward})

    def _forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any, result: Tensor) -> Any:
        own, expected = _Convolution(x, weight, result, options, self._holds_booleans(x)), result.movedim(1, -1)
        if not own.is_native:
            return NotImplemented
        if own.is_of_planes:
            output = self._planes(own.planes_kernel(is_gradient=False), expected, own.x, weight.movedim(0, -1))
        else:
            output = own.patches().mm(own.weight.flatten(1).t()).view(expected.shape)
        return (output if bias is None else output + bias).movedim(-1, 1)

    def _backward(self, gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any, result: Any) -> Any:
        own = _Convolution(x, weight, gradient, options[:-1], self._holds_booleans(x))
        if not own.is_native:
            return NotImplemented
        rows = gradient.movedim(1, -1).flatten(0, -2)

        def to_x() -> Tensor:
            return own.summed(rows.mm(own.weight.flatten(1))).movedim(-1, 1)

        def to_weight() -> Tensor:
            if own.is_of_planes:
                kernel = own.planes_kernel(is_gradient=True)
                return self._planes(kernel, result[1].movedim(0, -1), own.x, rows).movedim(-1, 0)
            return rows.t().mm(own.patches()).view(own.weight.shape).movedim(-1, 1)

        def to_bias() -> Tensor:
            return rows.sum(0)

        gradients = zip((to_x, to_weight, to_bias), result, strict=True)
        return tuple(None if wanted is None else find() for find, wanted in gradients)

    def _holds_booleans(self, x: Tensor) -> bool:
        """Such planes, as of a board or of MinAtar, are mostly 0. A wrong answer would cost only time."""
        writers = (op for op in reversed(self.operations) if any(a.storage == storage_of(x) for a in op.writes))
        return (last := next(writers, None)) is not None and [access.dtype for access in last.reads] == [torch.bool]

    def _planes(self, kernel: str, expected: Tensor, *factors: Tensor) -> Tensor:
        target, reads = expected.new_empty(expected.shape), [Access.of(factor.contiguous()) for factor in factors]
        # The rest of the trace runs on this tensor too, so it needs values on which torch raises no error.
        target.numpy()[...] = expected.numpy()
        self.operations.append(Routine("planes", Access.of(target), reads, kernel=kernel))
        return target
