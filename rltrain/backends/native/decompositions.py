"""torch's larger operations in terms of its simplest. One that returns `NotImplemented` stays as it is."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_FEW_ROWS = 2
_MEAN, _SUM = 1, 2
"""torch's numbers for a loss's `reduction`."""


def _mm(left: Tensor, right: Tensor) -> Any:
    (rows, terms), columns = left.shape, right.shape[1]
    if terms == 1:
        return left * right
    # As a sum, such a product fuses with its neighbours.
    if rows <= _FEW_ROWS or columns == 1:
        return (left[:, :, None] * right).sum(1)
    if columns <= _FEW_ROWS:
        return right.t().mm(left.t()).t()
    return NotImplemented


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    # torch's rule for `@` imports SymPy, which would slow the start of every compiled run.
    return left.mm(right) + bias if beta == alpha == 1 else NotImplemented


def _cat(tensors: Sequence[Tensor], dim: int = 0, *, result: Tensor) -> Tensor:
    whole, start = torch.empty_like(result), 0
    for tensor in filter(Tensor.numel, tensors):
        whole.narrow(dim, start, tensor.shape[dim]).copy_(tensor)
        start += tensor.shape[dim]
    return whole


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None, *, result: Tensor) -> Tensor:
    return x.sum(dim, keepdim=keepdim, dtype=dtype) / (x.numel() // result.numel())


def _pow(x: Any, exponent: Any, *, result: Tensor) -> Any:
    if isinstance(exponent, Tensor) or exponent not in (0.5, 1, 2, 3) or x.dtype != result.dtype:
        return NotImplemented
    return x.sqrt() if exponent == 0.5 else math.prod([x] * int(exponent))


def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None or not x.ndim:
        return NotImplemented
    places = torch.arange(x.shape[dim]).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    return torch.where((x == x.amax(dim, True)) | (x != x), places, x.shape[dim]).amin(dim, keepdim)


def _softmax(x: Tensor, dim: int, _half_to_float: bool) -> Tensor:
    powers = (x - x.amax(dim, True)).exp()
    return powers * powers.sum(dim, True).reciprocal()


def _log_softmax(x: Tensor, dim: int, _half_to_float: bool) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def _normed(x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """`x - mean` would be computed before the scale is known, and so be stored and loaded again."""
    return torch.addcmul(-mean * scale, x, scale)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> tuple[Tensor, ...]:
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, True)
    scale = ((x - mean).square().mean(axes, True) + epsilon).rsqrt()
    output = _normed(x, mean, scale) * (1 if weight is None else weight)
    return output if bias is None else output + bias, mean, scale


def _layer_norm_backward(
    gradient: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, scale: Tensor, weight: Any, *_: Any
) -> tuple[Tensor, ...]:
    axes, normed, scaled = (
        list(range(-len(shape), 0)),
        _normed(x, mean, scale),
        gradient * (1 if weight is None else weight),
    )
    to_weight, to_bias = (part.reshape(-1, *shape).sum(0) for part in (gradient * normed, gradient))
    return (scaled - scaled.mean(axes, True) - normed * (scaled * normed).mean(axes, True)) * scale, to_weight, to_bias


def _huber(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    size = (x - target).abs()
    losses = torch.where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


def _huber_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return gradient * (x - target).clamp(-delta, delta) / (x.numel() if reduction == _MEAN else 1)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return scale * torch.where(x > 0, x, alpha * (x * input_scale).expm1())


def _elu_backward(gradient: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor) -> Any:
    if is_result:
        return NotImplemented
    return gradient * scale * torch.where(x > 0, 1.0, alpha * input_scale * (x * input_scale).exp())


def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    if posinf is not None or neginf is not None or not x.is_floating_point():
        return NotImplemented
    return torch.where(x != x, nan or 0.0, x.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max))


def _along(index: Tensor, dim: int, like: Tensor) -> Tensor:
    """A list of places on one axis, as `gather` and `scatter_add` take it."""
    return index.reshape(-1, *[1] * (like.ndim - 1 - dim % like.ndim)).expand(like.shape).long()


def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Any:
    return x.scatter_add(dim, _along(index, dim, source), source) if x.ndim and alpha == 1 else NotImplemented


def _index_select(x: Tensor, dim: int, index: Tensor, *, result: Tensor) -> Any:
    return x.gather(dim, _along(index, dim, result)) if x.ndim else NotImplemented


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    *skipped, index = indices
    # Bytes and booleans are masks.
    is_list = index is not None and index.ndim == 1 and index.dtype in (torch.int32, torch.int64)
    if index is None or not is_list or any(other is not None for other in skipped):
        return NotImplemented
    return x.index_select(len(skipped), torch.where(index < 0, index + x.shape[len(skipped)], index))


def _among_zeros(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def backward(gradient: Tensor, shape: Sequence[int], *place: int) -> Tensor:
        view(whole := gradient.new_zeros(shape), *place).copy_(gradient)
        return whole

    return backward


# One that takes `result` is given torch's own, for its shape and dtype.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "mm": _mm,
    "addmm": _addmm,
    "cat": _cat,
    "stack": lambda tensors, dim=0: torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim),
    "mean": _mean,
    "pow": _pow,
    "argmax": _argmax,
    "_softmax": _softmax,
    "_softmax_backward_data": lambda gradient, y, dim, _: y * (gradient - (gradient * y).sum(dim, True)),
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda gradient, y, dim, _: gradient - y.exp() * gradient.sum(dim, True),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "huber_loss": _huber,
    "huber_loss_backward": _huber_backward,
    "softplus": _softplus,
    "softplus_backward": lambda gradient, x, beta, top: gradient * torch.where(x * beta > top, 1, (x * beta).sigmoid()),
    "nan_to_num": _nan_to_num,
    "silu": lambda x: x * x.sigmoid(),
    "silu_backward": lambda gradient, x: gradient * (share := x.sigmoid()) * (1 + x * (1 - share)),
    "elu": _elu,
    "elu_backward": _elu_backward,
    "index": _index,
    "index_add": _index_add,
    "index_select": _index_select,
    "select_backward": _among_zeros(torch.select),
    "slice_backward": _among_zeros(torch.ops.aten.slice),
}
