"""The native compiler's lowering, for a program that has neither torch nor a matrix kernel to call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from rltrain.backends.native.formulas import C_TYPES, ELEMENTWISE, call, cast
from rltrain.backends.native.lowering import Lowering, laid_out, tensors_in
from rltrain.backends.native.operations import Statement
from rltrain.backends.tracing import Trace

aten = torch.ops.aten

_FROM_LIBM = {name: name for name in ("sin", "cos", "atan2", "erf", "ceil", "pow")} | {"round": "rint"}
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_MAY_OVERFLOW = ("add", "sub", "rsub", "mul", "neg", "addcmul")
_ON_BOOLEANS = {"add": "logical_or", "mul": "logical_and"}


def _product(left: Tensor, right: Tensor) -> Tensor:
    """The terms fuse with their sum, so they are never stored."""
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def _variance(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    squares = (x - x.mean(dim, True)).square().sum(dim, keepdim)
    return squares / (x.numel() / squares.numel() - (1 if correction is None else correction))


def _attention(query: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """The second result is only for a backward pass, and torch's decomposition gives it in another shape."""
    return decomposition_table[_ATTENTION](query, *arguments, **options)[0], query.new_zeros(query.shape[:-1])


# These take precedence over torch's own decompositions.
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _product,
    aten.bmm.default: _product,
    aten.embedding.default: lambda table, index, *_: table.index_select(0, index.flatten()).view(*index.shape, -1),
    aten.max.dim: lambda x, dim, keepdim=False: (x.amax(dim, keepdim), x.argmax(dim, keepdim)),
    aten.min.dim: lambda x, dim, keepdim=False: (x.amin(dim, keepdim), (-x).argmax(dim, keepdim)),
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    _ATTENTION: _attention,
    aten.var.correction: _variance,
}


class UnsupportedOperationError(Exception):
    def __init__(self, function: Any, arguments: Any) -> None:
        others = [tensor.dtype for tensor in tensors_in(arguments) if tensor.dtype not in C_TYPES]
        self.operation = function.overloadpacket.__name__ + (f" on {others[0]}" if others else "")


class CompleteLowering(Lowering):
    """Its operations are all statements. One that it cannot lower raises `UnsupportedOperationError`."""

    def __init__(self, trace: Trace) -> None:
        self._decomposing: list[Any] = []
        super().__init__(trace)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = None
        if func is aten.lift_fresh.default:
            # A decomposition has made a tensor from a literal.
            self.fixed.append(args[0])
        try:
            result = super().__torch_dispatch__(func, types, args, kwargs)
            # Arrays have one type each, so no storage may be read as another.
            if func is aten.view.dtype:
                raise NotImplementedError
            if self.operations and not isinstance(self.operations[-1], Statement):
                self.operations.pop()
                return laid_out(self._decomposed(func, args, kwargs or {}), result)
        except Exception as error:
            # The trace has run before, so the fault is the lowering's. The outermost operation is the user's own.
            raise UnsupportedOperationError(func, (args, result)) from error
        return result

    def _decomposed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        rule = _DECOMPOSITIONS.get(func) or decomposition_table.get(func)
        if rule is None or func in self._decomposing:
            raise NotImplementedError
        self._decomposing.append(func)
        with self:
            parts = rule(*args, **kwargs)
        self._decomposing.pop()
        return parts

    def _rule(self, name: str, dtype: torch.dtype) -> Callable[..., str] | None:
        if dtype.is_floating_point:
            return call(f"{_FROM_LIBM[name]}_of") if name in _FROM_LIBM else ELEMENTWISE.get(name)
        if dtype is torch.bool or name not in _MAY_OVERFLOW:
            return ELEMENTWISE.get(_ON_BOOLEANS.get(name, name))

        # Integers wrap around in torch, which C guarantees only of unsigned ones.
        @functools.wraps(rule := ELEMENTWISE[name])
        def wrapping(*operands: str, **options: str) -> str:
            return cast(rule(*(f"(unsigned long long){x}" for x in operands), **options), dtype)

        return wrapping
