"""The same step of several jobs as one step, under `vmap`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from rltrain.execution.executor import Executor
from rltrain.execution.steps import Role, Step
from rltrain.execution.tracing import Trace
from rltrain.trees import Array, leaves

_ALIGNMENT = 64


class Stack:
    """Each job has a seat, which is its row in every block. A row's results depend on no other row."""

    def __init__(self, executor: Executor, seats: Sequence[int], size: int) -> None:
        self.executor, self._seats, self._size = executor, seats, size
        self._blocks: dict[int, Tensor] = {}
        self._feeds: list[list[Array]] = []
        self._live = set(range(size))

    def bind(self, role: Role, step: Step, traces: Sequence[Trace]) -> Callable[[Sequence[int]], None]:
        """`traces` has each job's trace of its own step, and `step` is the first job's.

        The program takes the seats that it is to serve, and leaves the others as they are.
        """
        kept, named = ({id(tensor) for tensor in leaves(tree)} for tree in (step.kept, (step.inputs, step.outputs)))
        nodes = list(traces[0].graph.nodes)
        written = [nodes.index(node.args[0]) for node in nodes[-1 - traces[0].writes : -1]]
        blocks, axes = [], []
        fed: list[tuple[Array, list[Array]]] = []
        fetched: list[tuple[Array, list[Array]]] = []
        for position, tensors in enumerate(zip(*(recorded.tensors for recorded in traces), strict=True)):
            is_shared = id(tensors[0]) not in named and all(torch.equal(tensors[0], other) for other in tensors)
            axes.append(None if is_shared else 0)
            if id(tensors[0]) in kept:
                blocks.append(self._adopt(tensors))
            elif id(tensors[0]) not in named:
                blocks.append(tensors[0] if is_shared else torch.stack(self._by_seat(tensors)))
            else:
                blocks.append(torch.stack(self._by_seat(tensors)))
                arrays = [tensor.numpy().reshape(-1) for tensor in self._by_seat(tensors)]
                (fetched if position in written else fed).append((blocks[-1].numpy().reshape(-1), arrays))
        self._feeds += [arrays for _, arrays in fed]
        is_kept = [id(tensor) in kept or id(tensor) not in named for tensor in traces[0].tensors]
        replay = torch.vmap(torch.func.functionalize(_values_of(traces[0])), in_dims=tuple(axes))

        def stacked(served: Tensor, blocks: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(
                torch.where(served.view(-1, *[1] * (new.ndim - 1)), new, blocks[position]) if is_kept[position] else new
                for position, new in zip(written, replay(*blocks), strict=True)
            )

        served = torch.zeros(self._size, dtype=torch.bool)
        inputs = {"served": served, "blocks": tuple(blocks)}
        # An operation that vmap cannot take must show here, and not in mid-run.
        self.executor.call(stacked, inputs)
        on_device = tuple(block for block, stays in zip(blocks, is_kept, strict=True) if stays)
        outputs = tuple(blocks[position] for position in written)
        name = f"{step.name} for {self._size} jobs"
        program = self.executor.bind(role, Step(name, stacked, inputs, outputs, on_device))
        flags, rows = served.numpy(), [(block.reshape(self._size, -1), arrays) for block, arrays in fetched]

        def serve(seats: Sequence[int]) -> None:
            flags[:] = False
            flags[seats] = True
            for block, arrays in fed:
                np.concatenate(arrays, out=block)
            program()
            for block, arrays in rows:
                for seat in seats:
                    arrays[seat][:] = block[seat]

        return serve

    def keep_only(self, seats: Sequence[int]) -> bool:
        """Makes every other row a copy of a live one, so that it cannot raise. Returns whether any was not yet."""
        vacated, self._live = self._live - set(seats), set(seats)
        tables: list[Any] = [*self._blocks.values(), *self._feeds]
        for seat in set(range(self._size)) - self._live if seats else ():
            for rows in tables:
                rows[seat] = rows[seats[0]]
        return bool(vacated)

    def _by_seat(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """An empty seat repeats the first job."""
        taken = dict(zip(self._seats, tensors, strict=True))
        return [taken.get(seat, tensors[0]) for seat in range(self._size)]

    def _adopt(self, tensors: Sequence[Tensor]) -> Tensor:
        """Makes each tensor a row of one block. Rows stay aligned, so a job's evaluation gives its usual bits."""
        first = tensors[0]
        if id(first) not in self._blocks:
            width = math.ceil(first.nbytes / _ALIGNMENT) * _ALIGNMENT // first.itemsize if first.ndim else 1
            block = first.new_zeros(self._size, width)[:, : first.numel()].view(self._size, *first.shape)
            self._blocks[id(first)] = block.copy_(torch.stack(self._by_seat(tensors)))
            for seat, tensor in zip(self._seats, tensors, strict=True):
                tensor.set_(block[seat])  # type: ignore[call-overload]
        return self._blocks[id(first)]


def _values_of(recorded: Trace) -> Callable[..., tuple[Tensor, ...]]:
    """The trace as a function that returns what it would write."""
    nodes = list(recorded.graph.nodes)
    steps, writes = nodes[len(recorded.tensors) : -1 - recorded.writes], nodes[-1 - recorded.writes : -1]

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        values: dict[Any, Any] = dict(zip(nodes, tensors, strict=False))
        for node in steps:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = _FOR_ANY_STRIDES.get(node.target, node.target)(*args, **kwargs)
        return tuple(values[node.args[1]] for node in writes)

    return run


# Stacking changes strides, so what was a view may need a copy.
_FOR_ANY_STRIDES: dict[Any, Any] = {
    torch.ops.aten.view.default: torch.reshape,
    torch.ops.aten._unsafe_view.default: torch.reshape,
}
