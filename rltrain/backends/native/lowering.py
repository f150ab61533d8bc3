"""Runs a trace once more, and notes each step as an `Operation` on the very tensors that torch made."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rltrain.backends.native.allowed import can_convert, is_covered
from rltrain.backends.native.decompositions import DECOMPOSITIONS
from rltrain.backends.native.formulas import C_TYPES, CHOICES, COMPARISONS, ELEMENTWISE, REDUCTIONS, converted, literal
from rltrain.backends.native.operations import Access, Call, Operation, Routine, Statement, storage_of
from rltrain.backends.steps import restored
from rltrain.backends.tracing import DispatchMode, Trace, changes_arguments, map_tensors

_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLED = {"scalar_tensor", "zero_"} | {
    form.format(name) for name in ("zeros", "ones", "full") for form in ("{}", "new_{}", "{}_like")
}
# These move a storage, or address it from its start, and the program keeps its tensors elsewhere.
_TIED_TO_STORAGE = {"resize_", "resize_as_", "set_", "as_strided_copy", "as_strided_scatter"}
_LONGEST_SUM = 1024
_signature = functools.cache(inspect.signature)


class Lowering(DispatchMode):
    def __init__(self, trace: Trace, decompositions: Mapping[str, Callable[..., Any]] = DECOMPOSITIONS) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._decompositions = decompositions
        self.operations: list[Operation] = []
        self.temporaries: dict[int, int] = {}
        """The size of each storage that the program fills for itself. Every other stays where it is."""
        self.fixed: list[Tensor] = [tensor.detach() for tensor in trace.tensors]
        # Storages are identified by address, so every result is kept alive to stop its address from being reused.
        self._held: list[Any] = []
        with restored(trace.written), self:
            trace.run(self.fixed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        with self:
            # The decompositions use operations that torch defines by others, such as `square`.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if name in _TIED_TO_STORAGE:
            raise NotImplementedError(f"{name} depends on where a tensor's memory is")
        inputs = tensors_in((args, kwargs))
        given = set(map(storage_of, inputs))
        result = func(*args, **kwargs)
        self._held.append(result)
        outputs = tensors_in(result)
        if given != set(map(storage_of, inputs)):
            raise NotImplementedError(f"{name} moves a tensor's memory")
        if any(tensor.numel() and not (tensor.is_cpu and storage_of(tensor)) for tensor in outputs):
            raise NotImplementedError(f"{name} gives a tensor that is not in main memory")
        if func is torch.ops.aten.view.dtype and result.dtype is torch.bool:
            raise NotImplementedError("a view takes bytes for booleans, which C++ needs to be 0 or 1")
        is_view = outputs and all(storage_of(output) in given for output in outputs) and not changes_arguments(func)
        if is_view or torch.Tag.inplace_view in func.tags or (outputs and not any(map(Tensor.numel, outputs))):
            return result
        is_allowed = is_covered(func, inputs, outputs)
        if is_allowed and (rule := self._decompositions.get(name)):
            extra = {"result": result} if "result" in _signature(rule).parameters else {}
            with self:
                parts = rule(*args, **kwargs, **extra)
                if parts is not NotImplemented:
                    return laid_out(parts, result)
        for output in outputs:
            if storage_of(output) not in given and output.numel():
                self.temporaries[storage_of(output)] = output.untyped_storage().nbytes()
        if not (is_allowed and self._lower(name, result, args, kwargs)):
            returned = enumerate(result if isinstance(result, tuple | list) else [result])
            new = {i: t for i, t in returned if t is not None and t.numel() and storage_of(t) not in given}
            written = [*new.values(), *(inputs if changes_arguments(func) else ())]
            reads, writes = ([Access.of(tensor) for tensor in tensors] for tensors in (inputs, written))
            # A later `t_()` or `squeeze_()` changes a tensor's shape, and not that of a detached view.
            arguments, new = map_tensors(Tensor.detach, ((args, kwargs), new))
            self.operations.append(Call(func, arguments, new, reads, writes))
        return result

    def _lower(self, name: str, result: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if name in _EMPTY:
            return True
        if name in _FILLED:
            self._store(result, [], literal(result.reshape(-1)[0].item(), result.dtype))
        elif name in ("arange", "linspace") and not tensors_in(args):
            self.fixed.append(result.clone())
            self._store(result, self.fixed[-1:], "{0}")
        elif name == "mm" and result.dtype is torch.float32:
            numbers = *args[0].shape, result.shape[1], *(stride for x in (result, *args) for stride in x.stride())
            self.operations.append(Routine("product", Access.of(result), list(map(Access.of, args)), numbers))
        elif name == "copy_":
            return self._apply(lambda x: x, result.dtype, result, args[1:2], {})
        elif name == "sum" and not can_convert(args[0], result.dtype):
            return False
        elif name == "sum" and result.dtype is torch.float32 and args[0].numel() > _LONGEST_SUM * result.numel():
            # One running total of float32 would drift.
            total = torch.empty_like(result, dtype=torch.float64)
            self._held.append(total)
            self.temporaries[storage_of(total)] = total.untyped_storage().nbytes()
            self._reduce(name, total, *args[:2])
            self._store(result, [total], "{0}")
        elif name in REDUCTIONS:
            self._reduce(name, result, *args[:2])
        elif name in ("gather", "scatter_add") and args[0].ndim and args[2].ndim:
            self._follow_index(result, *args)
        else:
            return self._elementwise(name.removesuffix("_"), result, args, kwargs)
        return True

    def _elementwise(self, name: str, result: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        rule = self._rule(name, result.dtype) if isinstance(result, Tensor) else None
        if rule is None or not _takes(rule, args, kwargs):
            return False
        if name in (*COMPARISONS, "logical_and", "logical_or"):
            dtype = torch.result_type(*args)
        else:
            dtype = args[0].dtype if name == "isnan" else result.dtype
        # An operation in place, as `float32.sub_(float64)`, may work in a wider dtype than its result's.
        if result is args[0] and any(torch.result_type(result, x) is not dtype for x in tensors_in(args[1:])):
            return False
        return dtype in C_TYPES and self._apply(rule, dtype, result, args, kwargs)

    def _rule(self, name: str, dtype: torch.dtype) -> Callable[..., str] | None:
        """The formula of an elementwise operation whose result has this dtype."""
        return ELEMENTWISE.get(name)

    def _apply(
        self, rule: Callable[..., str], dtype: torch.dtype, result: Tensor, args: Any, kwargs: dict[str, Any]
    ) -> bool:
        """Stores the rule's formula, with every operand converted to `dtype`."""
        if not all(can_convert(operand, dtype) for operand in (*args, *kwargs.values())):
            return False
        sources: list[Tensor] = []

        def expression(value: Any) -> Any:
            if isinstance(value, Tensor):
                sources.append(value)
                name, is_kept = f"{{{len(sources) - 1}}}", value.dtype is torch.bool and rule in CHOICES
                return name if is_kept else converted(name, value.dtype, dtype)
            return literal(value, dtype) if isinstance(value, int | float) else value

        formula = rule(*map(expression, args), **{key: expression(value) for key, value in kwargs.items()})
        self._store(result, sources, formula)
        return True

    def _store(self, target: Tensor, sources: Sequence[Tensor], formula: str) -> None:
        order = _memory_order(target)
        accesses = [Access.of(source.expand(target.shape), order) for source in sources]
        self.operations.append(Statement(Access.of(target, order), accesses, formula))

    def _reduce(self, name: str, result: Tensor, source: Tensor, dim: Any = None) -> None:
        listed = [dim] if isinstance(dim, int) else dim
        is_all = listed is None or not (listed or name in ("any", "all"))
        axes = range(source.ndim) if is_all else [axis % max(source.ndim, 1) for axis in listed]
        target = result.view([1 if axis in axes else n for axis, n in enumerate(source.shape)]).expand(source.shape)
        order, (formula, initial) = _memory_order(source), REDUCTIONS[name]
        if name == "sum":
            formula = formula.replace("{0}", converted("{0}", source.dtype, result.dtype))
        accesses = Access.of(target, order), [Access.of(source, order)]
        self.operations.append(Statement(*accesses, formula, "reduce", literal(initial, result.dtype)))

    def _follow_index(self, result: Tensor, x: Tensor, dim: int, index: Tensor, added: Tensor | None = None) -> None:
        """`gather`, or with something `added`, `scatter_add`."""
        indexed = x if added is None else result
        strides = [0 if axis == dim % x.ndim else stride for axis, stride in enumerate(indexed.stride())]
        start = Access.of(indexed.as_strided(index.shape, strides), is_indirect=True)
        place = f"checked({{0}}, {x.shape[dim]}, failed) * {indexed.stride(dim)}"
        if added is None:
            self.operations.append(Statement(Access.of(result), [Access.of(index), start], f"(&{{1}})[{place}]"))
            return
        self._store(result, [x], "{0}")
        sources = [Access.of(index), Access.of(added.as_strided(index.shape, added.stride()))]
        self.operations.append(Statement(start, sources, f"(&{{target}})[{place}] += {{1}}", "scatter"))


def tensors_in(arguments: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, arguments)
    return found


def _takes(rule: Callable[..., str], args: Any, kwargs: dict[str, Any]) -> bool:
    """Not so for a form with more options, such as a division that rounds."""
    try:
        _signature(rule).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def laid_out(parts: Any, expected: Any) -> Any:
    """The trace's later views were recorded on the strides that torch gives its own results."""
    if isinstance(expected, tuple):
        return tuple(
            None if wanted is None else laid_out(*pair) for *pair, wanted in zip(parts, expected, expected, strict=True)
        )
    is_alike = (parts.shape, parts.dtype) == (expected.shape, expected.dtype)
    if is_alike and Access.of(parts).loops == Access.of(expected).loops:
        return parts
    return torch.empty_like(expected).copy_(parts)


def _memory_order(tensor: Tensor) -> list[int]:
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda axis: -(strides[axis] or math.inf))
