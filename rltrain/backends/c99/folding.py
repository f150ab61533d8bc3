"""Computes in advance whatever a trace derives from its weights alone, and drops the weights that it does not read."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rltrain.backends.native.lowering import tensors_in
from rltrain.backends.native.operations import storage_of
from rltrain.backends.tracing import Node, Trace

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


def fold_constants(trace: Trace, inputs: Sequence[Tensor]) -> Trace:
    """Only `inputs` change from call to call. Each constant of the result has a storage to itself."""
    values = trace.run(trace.tensors)
    storages = {node: {storage_of(t) for t in tensors_in(value) if t.numel()} for node, value in values.items()}
    # A tensor that is written in place has several values, and only the last one is at hand.
    written = [node for node in values if hasattr(node.target, "_schema") and node.target._schema.is_mutable]
    changing = set(map(storage_of, inputs)).union(*(storages[node] for node in written))
    probed = set(map(storage_of, trace.probed))
    tensors, copies = dict[Node, Tensor](), dict[Node, Node]()

    def as_input(tensor: Tensor) -> Node:
        tensors[node := Node()] = tensor
        return node

    def copy(node: Node) -> Node:
        sources = {
            source: copies.get(source) or as_input(_alone(values[source], node.target in _PRODUCTS))
            for source in dict.fromkeys(node.sources)
        }
        return Node(node.target, *node.arguments(sources.__getitem__), list(sources.values()), node.dtype)

    for node in values:
        varies = storages[node] & changing or any(source in copies for source in node.sources)
        if varies and not storages[node] & probed:
            copies[node] = copy(node) if node.target else as_input(values[node])
    return replace(trace, inputs=tensors, calls=[node for node in copies.values() if node.target], probed=[])


def _alone(constant: Tensor, is_factor: bool) -> Tensor:
    """A product's weights are stored as [inputs, outputs], so that its inner loop vectorises without reordering a sum."""
    distinct = constant.detach()[tuple(slice(None if stride else 1) for stride in constant.stride())]
    layout = torch.contiguous_format if is_factor else torch.preserve_format
    return distinct.clone(memory_format=layout).expand(constant.shape)
