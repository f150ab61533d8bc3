"""Records the tensor operations of a pure function, its backward pass included.

`make_fx` would do, but it costs seconds of imports. This takes milliseconds, so every run can trace its own
program and use that as the key of the compile cache.
"""

import contextlib
import functools
import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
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


@dataclass
class Trace:
    """`graph` takes `tensors`, and ends by copying its results into those that are `written`."""

    graph: fx.Graph
    tensors: list[Tensor]
    written: list[Tensor]
    probed: list[Tensor]
    """Where the graph leaves a copy of each value that its probe saw."""
    dtypes: set[torch.dtype]

    @property
    def is_random(self) -> bool:
        return any(map(draws_at_random, self.graph.nodes))

    def as_function(self, module: Callable[..., object] | None = None) -> Callable[[], object]:
        """Makes the graph's calls from Python, or runs a `module` that was compiled from it."""
        module = fx.GraphModule({}, self.graph).forward if module is None else module
        return functools.partial(module, *(tensor.detach() for tensor in self.tensors))

    def fingerprint(self) -> str:
        """Captured tensors are inputs too, so their values need no place here."""
        layouts = [(t.shape, t.stride(), t.dtype) for t in self.tensors]
        position = {node: f"%{index}" for index, node in enumerate(self.graph.nodes)}
        calls = [node for node in position if node.op == "call_function"]
        steps = [(str(node.target), fx.map_arg((node.args, node.kwargs), position.get)) for node in calls]
        return hashlib.sha256(repr((layouts, steps)).encode()).hexdigest()


def trace(function: Callable[[], Sequence[tuple[Tensor, Tensor]]], is_learning: bool = False) -> Trace:
    """`function` reads whichever tensors it likes, and returns (destination, value) pairs."""
    first, second = _record(function, is_learning), _record(function, is_learning)
    are_same = (a is b or torch.equal(a, b) for a, b in zip(first.tensors, second.tensors, strict=True))
    if first.fingerprint() != second.fingerprint() or not all(are_same):
        raise UntraceableError("it does something different each time that it is called")
    return first


def _record(function: Callable[[], Sequence[tuple[Tensor, Tensor]]], is_learning: bool) -> Trace:
    recorder, visits = _Recorder(), []
    graph = recorder.graph

    def visit(value: Tensor) -> Tensor:
        visits.append((value, recorder.node(value), next(iter(reversed(graph.nodes)))))
        return value

    random_state = torch.get_rng_state()
    try:
        with _refusing_escapes(recorder), Probe(visit, is_learning), recorder:
            writes = function()
    finally:
        # Only if the function drew from it, since other threads' draws would be taken back too.
        if any(map(draws_at_random, graph.nodes)):
            torch.set_rng_state(random_state)
    probed = [torch.zeros_like(value) for value, _, _ in visits]
    for copy, (_, node, latest) in zip(probed, visits, strict=True):
        destination = recorder.node(copy)
        with graph.inserting_after(latest):
            graph.call_function(aten.copy_.default, (destination, node))
    for output, value in writes:
        graph.call_function(aten.copy_.default, (recorder.node(output), recorder.node(value)))
    graph.output(())
    for node in reversed(graph.nodes):
        if not node.users and not _has_effect(node):
            graph.erase_node(node)
    tensors = [recorder.inputs[node] for node in graph.nodes if node.op == "placeholder"]
    return Trace(graph, tensors, [output for output, _ in writes], probed, recorder.dtypes)


def map_tensors(function: Callable[[Tensor], Any], arguments: Any) -> Any:
    return fx.node.map_aggregate(arguments, lambda item: function(item) if isinstance(item, Tensor) else item)


def _has_effect(node: fx.Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem:
        return node.op == "output"
    is_evaluating = node.target in _BATCH_NORMS and not node.args[5]
    return (changes_arguments(node.target) and not is_evaluating) or draws_at_random(node)


def changes_arguments(operation: Any) -> bool:
    # Batch norm updates its running statistics without declaring it.
    return bool(operation._schema.is_mutable) or operation in _BATCH_NORMS


def draws_at_random(node: fx.Node) -> bool:
    if "scaled_dot_product_flash_attention_for_cpu" in str(node.target):
        return any(node.args[3:4])
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch would otherwise import the whole of dynamo, which takes seconds."""
        return False


class _Recorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self.inputs: dict[fx.Node, Tensor] = {}
        self.dtypes: set[torch.dtype] = set()
        # Holding each tensor keeps its id from being reused.
        self._seen: dict[int, tuple[Tensor, fx.Node]] = {}

    def node(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self._seen:
            with self.graph.inserting_before(None):
                placeholder = self.graph.placeholder(f"input_{len(self.inputs)}")
            self.inputs[placeholder] = tensor
            self._seen[id(tensor)] = tensor, placeholder
        return self._seen[id(tensor)][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _depends_on_values(func, args):
            raise UntraceableError(f"its control flow or shapes depend on values ({func})")
        result = func(*args, **kwargs)
        args, kwargs = map_tensors(self.node, (args, kwargs))
        if func is aten.detach.default:
            node = args[0]
        else:
            # A literal tensor is made anew in each eager call, so a replay must not change the original.
            target = aten.clone.default if func is aten.lift_fresh.default else func
            node = self.graph.call_function(target, args, kwargs)
        if isinstance(result, Tensor):
            self._seen[id(result)] = result, node
            self.dtypes.add(result.dtype)
        elif isinstance(result, list | tuple):
            for position, item in enumerate(result):
                if isinstance(item, Tensor):
                    self._seen[id(item)] = item, self.graph.call_function(operator.getitem, (node, position))
        return result


def _depends_on_values(func: Any, args: Any) -> bool:
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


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
