"""Records the tensor operations of a pure function, its backward pass included.

`make_fx` would do, but it costs seconds of imports. This takes milliseconds, so every run can trace its own
program and use that as the key of the compile cache.
"""

import contextlib
import functools
import hashlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from unittest import mock

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from rltrain.backends.probes import Probe
from rltrain.backends.steps import UntraceableError

aten = torch.ops.aten
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)
_ESCAPES = ("numpy", "tolist", "data_ptr", "__dlpack__", "__float__", "__int__", "__index__", "__complex__", "__bool__")
"""The methods that hand a tensor's values to Python, where a trace would keep them as constants."""

Writes: TypeAlias = Callable[[], Sequence[tuple[Tensor, Tensor]]]
"""Reads whichever tensors it likes, and returns (destination, value) pairs."""


@dataclass(eq=False, slots=True)
class Node:
    """A call of `target`, or an input if that is `None`. An `fx.Node` takes longer to make than the call itself."""

    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    sources: Sequence["Node"] = ()
    """The nodes among its arguments, in order."""
    dtype: torch.dtype | None = None
    """Of its result, if that is one tensor."""

    def __repr__(self) -> str:
        return "%"

    def arguments(self, value_of: Callable[["Node"], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return _replaced(Node, value_of, self.args, self.kwargs)

    def run(self, values: Mapping["Node", Any]) -> Any:
        args, kwargs = self.arguments(values.__getitem__)
        return self.target(*args, **kwargs)


@dataclass
class Trace:
    """The `calls` start from the `inputs`, and end with one that copies a result into each tensor that is `written`."""

    inputs: dict[Node, Tensor]
    calls: list[Node]
    written: list[Tensor]
    probed: list[Tensor]
    """Where the calls leave a copy of each value that their probe saw."""
    dtypes: set[torch.dtype]

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.inputs.values())

    @functools.cached_property
    def is_random(self) -> bool:
        return any(map(draws_at_random, self.calls))

    def run(self, tensors: Sequence[Tensor]) -> dict[Node, Any]:
        """Makes the calls with these as the inputs, and returns each node's value."""
        values: dict[Node, Any] = dict(zip(self.inputs, tensors, strict=True))
        for node in self.calls:
            values[node] = node.run(values)
        return values

    def as_module(self) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(self.inputs)}
        for node in self.calls:
            copies[node] = graph.call_function(node.target, *node.arguments(copies.__getitem__))
        graph.output(())
        return fx.GraphModule({}, graph)

    def as_function(self, module: Callable[..., object] | None = None) -> Callable[[], object]:
        """Makes the calls from Python, or runs a `module` that was compiled from `as_module`."""
        module = self.as_module().forward if module is None else module
        return functools.partial(module, *(tensor.detach() for tensor in self.tensors))

    def fingerprint(self) -> str:
        """Captured tensors are inputs too, so their values need no place here."""
        layouts = [(t.shape, t.stride(), t.dtype) for t in self.tensors]
        position = {node: index for index, node in enumerate([*self.inputs, *self.calls])}
        steps = [(str(call.target), call.args, call.kwargs, [*map(position.get, call.sources)]) for call in self.calls]
        return hashlib.sha256(repr((layouts, steps)).encode()).hexdigest()


def trace(function: Writes, is_learning: bool = False, has_users_code: bool = True) -> Trace:
    """Users' code is recorded twice, to see that it does the same each time."""
    first = _record(function, is_learning)
    if has_users_code:
        second = _record(function, is_learning)
        are_same = (a is b or torch.equal(a, b) for a, b in zip(first.tensors, second.tensors, strict=True))
        if first.fingerprint() != second.fingerprint() or not all(are_same):
            raise UntraceableError("it does something different each time that it is called")
    return first


def _record(function: Writes, is_learning: bool) -> Trace:
    recorder, visits = _Recorder(), []
    calls = recorder.calls

    def visit(value: Tensor) -> Tensor:
        visits.append((value, recorder.node(value), len(calls)))
        return value

    def copying(destination: Tensor, source: Node) -> Node:
        nodes = recorder.node(destination), source
        return Node(aten.copy_.default, nodes, {}, nodes)

    random_state = torch.get_rng_state()
    try:
        with _refusing_escapes(recorder), Probe(visit, is_learning), recorder:
            writes = function()
    finally:
        # Only if the function drew from it, since other threads' draws would be taken back too.
        if any(map(draws_at_random, calls)):
            torch.set_rng_state(random_state)
    probed = [torch.zeros_like(value) for value, _, _ in visits]
    for copy, (_, node, position) in reversed(list(zip(probed, visits, strict=True))):
        calls.insert(position, copying(copy, node))
    calls += [copying(output, recorder.node(value)) for output, value in writes]
    needed: set[Node] = set()
    for node in reversed(calls):
        if node in needed or _has_effect(node):
            needed.update((node, *node.sources))
    inputs = {node: tensor for node, tensor in recorder.inputs.items() if node in needed}
    kept = [node for node in calls if node in needed]
    return Trace(inputs, kept, [output for output, _ in writes], probed, recorder.dtypes)


def _replaced(
    kind: type, function: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """An operation's arguments, with `function` applied to those of one `kind`."""

    def replace(item: Any) -> Any:
        if isinstance(item, kind):
            return function(item)
        return list(map(replace, item)) if isinstance(item, list | tuple) else item

    return tuple(map(replace, args)), {name: replace(item) for name, item in kwargs.items()}


def map_tensors(function: Callable[[Tensor], Any], arguments: Any) -> Any:
    return fx.node.map_aggregate(arguments, lambda item: function(item) if isinstance(item, Tensor) else item)


def _has_effect(node: Node) -> bool:
    if node.target is operator.getitem:
        return False
    is_evaluating = node.target in _BATCH_NORMS and not node.args[5]
    return (changes_arguments(node.target) and not is_evaluating) or draws_at_random(node)


def changes_arguments(operation: Any) -> bool:
    # Batch norm updates its running statistics without declaring it.
    return bool(operation._schema.is_mutable) or operation in _BATCH_NORMS


def draws_at_random(node: Node) -> bool:
    if "scaled_dot_product_flash_attention_for_cpu" in node.target.__name__:
        return any(node.args[3:4])
    return _has_tag(node.target, "nondeterministic_seeded")


@functools.cache
def _has_tag(operation: Any, *names: str) -> bool:
    return any(getattr(torch.Tag, name) in getattr(operation, "tags", ()) for name in names)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch would otherwise import the whole of dynamo, which takes seconds."""
        return False


class _Recorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inputs: dict[Node, Tensor] = {}
        self.calls: list[Node] = []
        self.dtypes: set[torch.dtype] = set()
        # Holding each tensor keeps its id from being reused.
        self._seen: dict[int, tuple[Tensor, Node]] = {}

    def node(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._seen:
            self.inputs[node := Node()] = tensor
            self._seen[id(tensor)] = tensor, node
        return self._seen[id(tensor)][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _depends_on_values(func, args):
            raise UntraceableError(f"its control flow or shapes depend on values ({func})")
        result, sources = func(*args, **kwargs), list[Node]()

        def source(tensor: Tensor) -> Node:
            sources.append(self.node(tensor))
            return sources[-1]

        args, kwargs = _replaced(Tensor, source, args, kwargs)
        if func is aten.detach.default:
            node = sources[0]
        else:
            # A literal tensor is made anew in each eager call, so a replay must not change the original.
            target = aten.clone.default if func is aten.lift_fresh.default else func
            self.calls.append(node := Node(target, args, kwargs, sources))
        if isinstance(result, Tensor):
            self._seen[id(result)], node.dtype = (result, node), result.dtype
            self.dtypes.add(node.dtype)
        elif isinstance(result, list | tuple):
            for position, item in enumerate(result):
                if isinstance(item, Tensor):
                    self.calls.append(Node(operator.getitem, (node, position), {}, [node]))
                    self._seen[id(item)] = item, self.calls[-1]
        return result


def _depends_on_values(func: Any, args: Any) -> bool:
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return _has_tag(func, "data_dependent_output", "dynamic_output_shape")


@contextlib.contextmanager
def _refusing_escapes(recorder: _Recorder) -> Iterator[None]:
    """Patches the class. A `TorchFunctionMode` is off in backward passes and inside `torch.tensor([x, y])`."""

    def refusing(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            # The stack is this thread's own, so other threads' tensors work as ever.
            if recorder in _get_current_dispatch_mode_stack():
                raise UntraceableError(f"it takes a tensor's values into Python (Tensor.{name})")
            return method(*args, **kwargs)

        return call

    with contextlib.ExitStack() as patches:
        for name in _ESCAPES:
            patches.enter_context(mock.patch.object(Tensor, name, refusing(name, getattr(Tensor, name))))
        yield
