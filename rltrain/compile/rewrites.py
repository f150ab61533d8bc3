"""Rewrites that help Inductor make quick CPU code of a trace."""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import inductor_prims, ir, lowering, mkldnn_ir
from torch._inductor.test_operators import realize
from torch._prims_common import make_contiguous_strides_for

_THIN = 4
_REUSES = 256
_LARGE = 1_500_000
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)
_CPU = torch.cpu.get_capabilities()
# MKL keeps to AVX2 on AMD's processors, where oneDNN is then twice as fast on large products.
_PREFERS_ONEDNN = "AMD" in _CPU["cpu_name"] and _CPU.get("avx512_f", False)


class Rewriter(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in _PRODUCTS and not kwargs:
            *bias, left, right = args
            # Added apart, a bias fuses with the activation. BLAS would first copy it into every row.
            return _product(left, right) + bias[0] if bias else _product(left, right)
        if torch.Tag.pointwise in getattr(target, "tags", ()):
            args = _with_small_operands_stored(args)
        return super().call_function(target, args, kwargs)


def _product(left: Tensor, right: Tensor) -> Tensor:
    sizes = (*left.shape[-2:], right.shape[-1])
    if min(sizes) <= _THIN:
        return _thin_product(left, right)
    if _PREFERS_ONEDNN and math.prod(sizes) >= _LARGE and left.dtype == torch.float32:
        return _linear(left, right.mT) if left.ndim == 2 else torch.stack(list(map(_linear, left, right.mT)))
    return left @ right


@torch.library.custom_op("rltrain::linear", mutates_args=())
def _linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """An operator of our own, since Inductor lowers oneDNN's for constant weights alone."""
    return inputs @ weight.mT


_linear.register_fake(lambda inputs, weight: inputs.new_empty(len(inputs), len(weight)))
lowering.register_lowering(torch.ops.rltrain.linear.default)(
    lambda inputs, weight: ir.TensorBox.create(mkldnn_ir.LinearUnary.create(inputs, weight, None, "none", [], ""))
)


def _thin_product(left: Tensor, right: Tensor) -> Tensor:
    """Calling BLAS costs more than such a product does. Written as a sum, it fuses with its neighbours."""
    rows, terms = left.shape[-2:]
    # Inductor leaves a loop scalar, with any tanh that follows it, unless its long side is contiguous.
    if terms <= _THIN < rows:
        right = _row_major(right)
    elif right.shape[-1] <= _THIN < rows and left.stride(-2) == 1:
        return _row_major(_thin_product(right.mT, left.mT)).mT.contiguous()
    return (left.unsqueeze(-2) * right.mT.unsqueeze(-3)).sum(-1)


def _row_major(matrix: Tensor) -> Tensor:
    stored: Tensor = inductor_prims.force_stride_order(matrix, make_contiguous_strides_for(matrix.shape))
    return stored


def _with_small_operands_stored(args: Any) -> list[Any]:
    """Inductor would work out a scalar, such as Adam's step size, anew for each element that it is applied to."""
    largest = max((arg.numel() for arg in args if isinstance(arg, Tensor)), default=0)
    return [realize(arg) if isinstance(arg, Tensor) and arg.numel() * _REUSES <= largest else arg for arg in args]
