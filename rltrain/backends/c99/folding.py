"""Computes in advance whatever a trace derives from its weights alone, and drops the weights that it does not read."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx

from rltrain.backends.native.lowering import tensors_in
from rltrain.backends.native.operations import storage_of
from rltrain.backends.tracing import Trace

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


def fold_constants(trace: Trace, inputs: Sequence[Tensor]) -> Trace:
    """Only `inputs` change from call to call. Each constant of the result has a storage to itself."""
    interpreter = fx.Interpreter(fx.GraphModule({}, trace.graph), garbage_collect_values=False)
    interpreter.run(*trace.tensors)
    values = interpreter.env
    storages = {node: {storage_of(t) for t in tensors_in(value) if t.numel()} for node, value in values.items()}
    # A tensor that is written in place has several values, and only the last one is at hand.
    written = [node for node in values if hasattr(node.target, "_schema") and node.target._schema.is_mutable]
    changing = set(map(storage_of, inputs)).union(*(storages[node] for node in written))
    probed = set(map(storage_of, trace.probed))
    graph, tensors, copies = fx.Graph(), list[Tensor](), dict[fx.Node, fx.Node]()

    def placeholder(tensor: Tensor) -> fx.Node:
        tensors.append(tensor)
        return graph.placeholder(f"input_{len(tensors)}")

    def copy(node: fx.Node) -> fx.Node:
        def argument(source: fx.Node) -> fx.Node:
            return copies.get(source) or placeholder(_alone(values[source], node.target in _PRODUCTS))

        return placeholder(values[node]) if node.op == "placeholder" else graph.node_copy(node, argument)

    for node in trace.graph.nodes:
        varies = storages[node] & changing or any(source in copies for source in node.all_input_nodes)
        if varies and not storages[node] & probed:
            copies[node] = copy(node)
    graph.output(())
    return replace(trace, graph=graph, tensors=tensors, probed=[])


def _alone(constant: Tensor, is_factor: bool) -> Tensor:
    """A product's weights are stored as [inputs, outputs], so that its inner loop vectorises without reordering a sum."""
    distinct = constant.detach()[tuple(slice(None if stride else 1) for stride in constant.stride())]
    layout = torch.contiguous_format if is_factor else torch.preserve_format
    return distinct.clone(memory_format=layout).expand(constant.shape)
