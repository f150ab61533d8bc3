"""Replays a trace in TorchScript's C++ interpreter, which needs no compiler.

The graph is written here, call by call. `torch.jit.trace` and TorchScript's optimizer would each take as long as a
hundred updates.
"""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rltrain.backends.steps import restored
from rltrain.backends.torch_settings import own_torch_settings
from rltrain.backends.tracing import Node, Trace, changes_arguments, draws_at_random

aten = torch.ops.aten
Value: TypeAlias = Any
"""A variable of the TorchScript graph."""

_CONSTANT_LISTS = ("List[int]", "List[float]", "List[bool]")
_HALF_PRECISION = (torch.bfloat16, torch.float16)
_ON_TENSORS = {packet.Scalar: packet.Tensor for packet in (aten.add, aten.sub, aten.rsub, aten.mul, aten.div)}
"""Each of these only makes a tensor of its number, which can be done once."""
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
"""TorchScript knows each by its position."""


def interpret(trace: Trace) -> Callable[[], object]:
    if not hasattr(torch.jit, "trace"):
        return own_torch_settings()(trace.as_function())
    script = _Script(trace)
    # The public `inference_mode` takes as long as a small network does.
    function, inference_mode = script.function(), torch._C._InferenceMode
    # A list of TorchScript's own is passed by reference, however many tensors it has.
    tensors = torch._C.ScriptList(script.tensors)

    def program() -> None:
        with inference_mode(True):
            function(tensors)

    # The first call settles how every later one runs.
    with restored(trace.written), _unoptimized():
        program()
    return program


@contextlib.contextmanager
def _unoptimized() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        was_profiling = torch._C._jit_set_profiling_mode(False)
        try:
            yield
        finally:
            torch._C._jit_set_profiling_mode(was_profiling)


class _Script:
    """A function of one list of `tensors`."""

    def __init__(self, trace: Trace) -> None:
        self.tensors: list[Tensor] = []
        self._graph: Any = torch._C.Graph()
        self._unpacking = self._graph.insertNode(self._graph.create("prim::ListUnpack", [self._list_input()], 0))
        self._fixed: dict[Node, Any] = {node: tensor.detach() for node, tensor in trace.inputs.items()}
        self._values: dict[Node, Value] = {}
        self._constants: dict[Any, Value] = {}
        self._results: dict[Any, Value] = {}
        changing = _changed_in_place(trace)
        for node in trace.calls:
            is_view = node.target is operator.getitem or node.target.is_view
            if is_view and all(source in self._fixed for source in node.sources):
                # Inputs keep their memory for life, so every view of one is taken here, once.
                self._fixed[node] = node.run(self._fixed)
            elif node.target is operator.getitem:
                self._values[node] = self._item(self._values[node.args[0]], node.args[1])
            else:
                is_pure = not (changes_arguments(node.target) or draws_at_random(node))
                self._values[node] = self._call(node, is_pure and changing.isdisjoint((node, *node.sources)))

    def function(self) -> Any:
        self._graph.registerOutput(self._constant(None))
        return torch._C._create_function_from_graph("program", self._graph)

    def _list_input(self) -> Value:
        return self._graph.addInput().setType(torch._C.ListType.ofTensors())

    def _call(self, node: Node, is_shared: bool) -> Value:
        """A result that `is_shared` is computed once for all calls with the same arguments."""
        operation = node.target if node.dtype in _HALF_PRECISION else _ON_TENSORS.get(node.target, node.target)
        _, parameters, _ = _signature(operation)
        given = [*node.args, *(node.kwargs.get(name, default) for name, _, default in parameters[len(node.args) :])]
        values = [self._argument(item, kind, node) for item, (_, kind, _) in zip(given, parameters, strict=True)]
        if operation is aten.addmm.default and given[3:] == [1, 1]:
            # Saved runs were trained with the bias added after the product, which in a wide layer sets the last bits.
            product = self._emit(aten.mm.default, values[1:3], is_shared)
            return self._emit(aten.add.Tensor, [values[0], product, self._constant(1)], is_shared)
        return self._emit(operation, values, is_shared)

    def _emit(self, operation: Any, values: list[Value], is_shared: bool) -> Value:
        key = (operation, *values) if is_shared else None
        if key not in self._results or not is_shared:
            name, _, returns = _signature(operation)
            outputs = self._node(name, values, returns)
            self._results[key] = outputs[0] if len(outputs) == 1 else outputs
        return self._results[key]

    def _node(self, name: str, values: list[Value], kinds: list[Any]) -> list[Value]:
        node = self._graph.insertNode(self._graph.create(name, values, len(kinds)))
        return [node.outputsAt(position).setType(kind) for position, kind in enumerate(kinds)]

    def _item(self, results: Value, position: int) -> Value:
        if isinstance(results, list):
            return results[position]
        if (key := (operator.getitem, results, position)) not in self._results:
            values = [results, self._constant(position)]
            (self._results[key],) = self._node("aten::__getitem__", values, [torch._C.TensorType.get()])
        return self._results[key]

    def _argument(self, item: Any, kind: Any, node: Node) -> Value:
        """TorchScript picks an overload by the types of the values, so each must be of the `kind` that it takes."""
        if isinstance(item, Node):
            if item not in self._values:
                self._values[item] = self._input(self._fixed[item])
            return self._values[item]
        if isinstance(item, list) and not (item and str(kind) in _CONSTANT_LISTS):
            values = [self._argument(part, kind.getElementType(), node) for part in item]
            if (key := (str(kind), *values)) not in self._results:
                (self._results[key],) = self._node("prim::ListConstruct", values, [kind])
            return self._results[key]
        # Torch would convert such a number to the result's dtype in each call, unless that is of half precision.
        if isinstance(kind, torch._C.TensorType) and item is not None and node.dtype not in _HALF_PRECISION:
            if (key := (node.dtype, repr(item))) not in self._constants:
                self._constants[key] = self._input(torch.from_numpy(np.array(item)).to(node.dtype))
            return self._constants[key]
        if isinstance(item, bool) and isinstance(kind, torch._C.NumberType | torch._C.TensorType):
            return self._node("prim::unchecked_cast", [self._constant(item)], [torch._C.NumberType.get()])[0]
        return self._constant(_MEMORY_FORMATS.index(item) if isinstance(item, torch.memory_format) else item)

    def _input(self, tensor: Tensor) -> Value:
        self.tensors.append(tensor)
        return self._unpacking.addOutput()

    def _constant(self, item: Any) -> Value:
        # By its text, since 1, 1.0 and True are equal.
        if (key := repr(item)) not in self._constants:
            self._constants[key] = self._graph.insertConstant(item)
        return self._constants[key]


@functools.cache
def _signature(operation: Any) -> tuple[str, list[tuple[str, Any, Any]], list[Any]]:
    """Its name; each parameter's name, type and default; and the types of its results."""

    def required(kind: Any) -> Any:
        return kind.getElementType() if isinstance(kind, torch._C.OptionalType) else kind

    schema = operation._schema
    parameters = [(argument.name, required(argument.type), argument.default_value) for argument in schema.arguments]
    return schema.name, parameters, [result.type for result in schema.returns]


def _changed_in_place(trace: Trace) -> set[Node]:
    """The nodes whose memory may be written to before the trace's final copies. Inputs may share theirs."""
    probed = set(map(id, trace.probed))
    owners: dict[Node, Node | None] = dict.fromkeys(trace.inputs)
    changed: set[Node | None] = set()
    for node in trace.calls[: len(trace.calls) - len(trace.written)]:
        target = node.target
        changes = target is not operator.getitem and changes_arguments(target)
        shares = changes or target is operator.getitem or target.is_view or "unsafe" in target.__name__
        owners[node] = owners[node.sources[0]] if shares else node
        if changes and id(trace.inputs.get(node.sources[0])) not in probed:
            changed.update(owners[source] for source in node.sources)
    return {node for node, owner in owners.items() if owner in changed}
