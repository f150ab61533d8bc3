"""A pure function bound to the tensors that every call of it reads and writes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from torch import Tensor

from rltrain.backends.torch_settings import own_torch_settings
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import Tree, descend, leaves, tree_map, walk

Program: TypeAlias = Callable[[], object]
Role: TypeAlias = Literal["acting", "learning", "assessing", "scoring", "publishing"]
"""Assessing values a rollout, and scoring is an evaluation's acting. Publishing copies the weights that acting reads."""
Twins: TypeAlias = dict[int, Tensor]
"""For the id of a host tensor, its copy on the device."""

HOT_ROLES: tuple[Role, ...] = ("acting", "learning", "assessing")
"""Only these are compiled."""


@own_torch_settings()
def run_in_turn(programs: Sequence[Program]) -> None:
    for program in programs:
        program()


@contextlib.contextmanager
def restored(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Undoes what a trial run writes into these. Expanded tensors are skipped, since nothing can write to them."""
    saved = [(tensor.detach(), tensor.detach().clone()) for tensor in tensors if 0 not in tensor.stride()]
    try:
        yield
    finally:
        for tensor, before in saved:
            tensor.copy_(before)


class UntraceableError(Exception):
    """The function does something that a fixed list of tensor operations cannot repeat."""


@dataclass(frozen=True, eq=False)
class Step:
    """Writes `function(**inputs)` into `outputs`. The two may share tensors."""

    name: str
    function: Callable[..., Tree]
    inputs: Tree
    outputs: Tree
    kept: Tree = None
    """The tensors that live on the model's device. The host fills or reads the others through NumPy."""
    data: Tree = None
    """The inputs that come from an env, if any. The first checks against eager wait for these to change."""

    @own_torch_settings()
    def writes(self) -> list[tuple[Tensor, Tensor]]:
        """Runs the function, and pairs each destination with its new value."""
        # New containers, since a function may assign into one that it was given.
        results = self.function(**tree_map(lambda tensor: tensor, self.inputs))
        overwritten = {tensor.untyped_storage().data_ptr() for tensor in leaves(self.outputs)}
        pairs = []
        for path, destination in walk(self.outputs):
            value = descend(results, path)
            if value is destination:
                continue
            if value.shape != destination.shape:
                shapes = f"the shape {list(value.shape)}, not {list(destination.shape)}"
                raise RltrainError(f"{self.name} gave {'.'.join(map(str, path))} {shapes}.")
            # An earlier write must not change what a later one reads.
            is_exposed = value.untyped_storage().data_ptr() in overwritten
            pairs.append((destination, value.detach().clone() if is_exposed else value.detach()))
        return pairs

    def on_host(self, tree: Tree) -> list[Tensor]:
        """Those tensors of `tree` that are not kept on the device."""
        kept = set(map(id, leaves(self.kept)))
        return [tensor for tensor in leaves(tree) if id(tensor) not in kept]

    def moved(self, input_twins: Twins, output_twins: Twins) -> "Step":
        def swap(tree: Tree, twins: Twins) -> Tree:
            return tree_map(lambda tensor: twins.get(id(tensor), tensor), tree)

        inputs, data = swap((self.inputs, self.data), input_twins)
        return replace(self, inputs=inputs, data=data, outputs=swap(self.outputs, output_twins))

    def run_eagerly(self, probe: contextlib.AbstractContextManager[object] | None = None) -> None:
        with probe or contextlib.nullcontext():
            writes = self.writes()
        for destination, value in writes:
            destination.copy_(value)
