"""Rewrites that help Inductor make quick CPU code of a trace."""

from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.test_operators import realize

_THIN = 4
_REUSES = 256
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class Rewriter(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in _PRODUCTS and not kwargs:
            *bias, left, right = args
            if min(*left.shape[-2:], right.shape[-1]) <= _THIN:
                return _thin_product(left, right) + bias[0] if bias else _thin_product(left, right)
        if torch.Tag.pointwise in getattr(target, "tags", ()):
            args = _with_small_operands_stored(args)
        return super().call_function(target, args, kwargs)


def _thin_product(left: Tensor, right: Tensor) -> Tensor:
    """Calling BLAS costs more than such a product does. Written as a sum, it fuses with its neighbours."""
    return (left.unsqueeze(-2) * right.mT.unsqueeze(-3)).sum(-1)


def _with_small_operands_stored(args: Any) -> list[Any]:
    """Inductor would work out a scalar, such as Adam's step size, anew for each element that it is applied to."""
    largest = max((arg.numel() for arg in args if isinstance(arg, Tensor)), default=0)
    return [realize(arg) if isinstance(arg, Tensor) and arg.numel() * _REUSES <= largest else arg for arg in args]
