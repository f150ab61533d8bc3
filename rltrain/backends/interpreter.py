"""Replays a trace in TorchScript's C++ interpreter, which needs no compiler."""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from rltrain.backends.steps import restored
from rltrain.backends.torch_settings import own_torch_settings
from rltrain.backends.tracing import Trace


def interpret(trace: Trace) -> Callable[[], object]:
    if not hasattr(torch.jit, "trace"):
        return own_torch_settings()(trace.as_function())
    # TorchScript's optimizer is slow to start, and its fusions would change the bits.
    with (
        restored(trace.written),
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
        torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
    ):
        script = torch.jit.trace(_Module(trace), (), check_trace=False)
        script()
    # The public `inference_mode` takes as long as a small network does.
    forward, inference_mode = script.forward, torch._C._InferenceMode

    # The method does not own the module, whose buffers it reads.
    def program(_owner: object = script) -> None:
        with inference_mode(True):
            forward()

    return program


class _Module(nn.Module):
    """Inputs keep their memory for life, so every view of one is taken here, once."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        nodes = list(trace.graph.nodes)
        fixed: dict[fx.Node, Any] = {node: t.detach() for node, t in zip(nodes, trace.tensors, strict=False)}
        self._steps: list[Any] = []
        for node in nodes[len(fixed) : -1]:
            is_view = node.target is operator.getitem or node.target.is_view
            if is_view and all(source in fixed for source in node.all_input_nodes):
                fixed[node] = _run(node, fixed)
            else:
                self._steps.append(node)
        self._names = {node: node.name + "_" for step in self._steps for node in step.all_input_nodes if node in fixed}
        for node, name in self._names.items():
            self.register_buffer(name, fixed[node].detach())

    def forward(self) -> Tensor:
        values = {node: getattr(self, name) for node, name in self._names.items()}
        for node in self._steps:
            values[node] = _run(node, values)
        last: Tensor = values[self._steps[-1]]
        return last


def _run(node: Any, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if args and isinstance(args[-1], list) and args[-1] and isinstance(args[-1][0], bool):
        return _run_scripted(node.target, args)
    return node.target(*args, **kwargs)


def _run_scripted(operation: Any, args: Sequence[Any]) -> Any:
    """The tracer rejects lists of booleans, which the backward passes of convolutions and norms take."""
    tensors = {f"t{position}": arg for position, arg in enumerate(args) if isinstance(arg, Tensor)}
    words = [f"t{position}" if isinstance(arg, Tensor) else repr(arg) for position, arg in enumerate(args)]
    call = f"torch.ops.{operation.overloadpacket}({', '.join(words)})"
    # The last argument says which gradients are wanted. The tracer rejects the undefined others too.
    wanted = [f"gradients[{position}]" for position, is_wanted in enumerate(args[-1]) if is_wanted]
    source = f"def run({', '.join(tensors)}):\n  gradients = {call}\n  return ({', '.join(wanted)},)\n"
    gradients = iter(_script(source).run(*tensors.values()))
    return [next(gradients) if is_wanted else None for is_wanted in args[-1]]


@functools.cache
def _script(source: str) -> Any:
    """Kept for good, because a traced program calls it without owning it."""
    return torch.jit.CompilationUnit(source)
