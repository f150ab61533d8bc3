"""A small convolution and its gradients as matrix products, with a row for each patch of the input.

At these sizes torch spends most of its time on preparing a call, and on changing the tensors' layouts.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# In numbers. The patches repeat the input, and above this they fit in no cache, so that torch's kernels are quicker.
_LARGEST_PATCHES = 1_000_000


class _Patches:
    """Tensors here have their channels last, so that a patch is a few long runs of memory."""

    def __init__(self, x: Tensor, weight: Tensor, *options: Sequence[int]) -> None:
        self._x, self._kernel = x.movedim(1, -1), weight.shape[2:]
        # One number stands for every axis.
        self._stride, self._padding, self._dilation = (
            [*option] * (len(self._kernel) // len(option)) for option in options
        )

    def matrix(self) -> Tensor:
        if any(self._padding):
            self.inside(padded := self.padded_zeros()).copy_(self._x)
        else:
            padded = self._x.contiguous()
        return self.windows(padded).contiguous().view(-1, math.prod(self._kernel) * self._x.shape[-1])

    def summed(self, matrix: Tensor) -> Tensor:
        """Adds each row to the place that its patch came from."""
        windows = self.windows(padded := self.padded_zeros())
        # Windows overlap, but their elements at one place in the kernel do not.
        for place in itertools.product(*map(range, self._kernel)):
            windows[..., *place, :].add_(matrix.view(windows.shape)[..., *place, :])
        return self.inside(padded).movedim(-1, 1)

    def padded_zeros(self) -> Tensor:
        count, *sides, channels = self._x.shape
        return self._x.new_zeros(count, *(n + 2 * edge for n, edge in zip(sides, self._padding, strict=True)), channels)

    def inside(self, padded: Tensor) -> Tensor:
        return padded[:, *(slice(edge, -edge or None) for edge in self._padding)]

    def windows(self, padded: Tensor) -> Tensor:
        """A view of shape [batch, *positions, *kernel, channels]."""
        for axis, (size, stride, dilation) in enumerate(
            zip(self._kernel, self._stride, self._dilation, strict=True), 1
        ):
            padded = padded.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        return padded.movedim(len(self._kernel) + 1, -1)


def _is_small(output: Tensor, weight: Tensor, is_transposed: bool, groups: int) -> bool:
    is_plain = weight.dtype is torch.float32 and groups == 1 and not is_transposed
    return is_plain and output.numel() // len(weight) * (weight.numel() // len(weight)) <= _LARGEST_PATCHES


def _rows(channels_first: Tensor) -> Tensor:
    return channels_first.movedim(1, -1).reshape(len(channels_first), -1)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any, result: Tensor) -> Any:
    *geometry, is_transposed, _, groups = options
    if not _is_small(result, weight, is_transposed, groups):
        return NotImplemented
    output = _Patches(x, weight, *geometry).matrix().mm(_rows(weight).t())
    return (output if bias is None else output + bias).view(result.movedim(1, -1).shape).movedim(-1, 1)


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *options: Any, result: Any) -> Any:
    _, *geometry, is_transposed, _, groups, _ = options
    if not _is_small(gradient, weight, is_transposed, groups):
        return NotImplemented
    patches, rows = _Patches(x, weight, *geometry), gradient.movedim(1, -1).reshape(-1, len(weight))
    gradients = (
        lambda: patches.summed(rows.mm(_rows(weight))),
        lambda: rows.t().mm(patches.matrix()).view(weight.movedim(1, -1).shape).movedim(-1, 1),
        lambda: rows.sum(0),
    )
    return tuple(None if wanted is None else find() for find, wanted in zip(gradients, result, strict=True))


CONVOLUTIONS: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
