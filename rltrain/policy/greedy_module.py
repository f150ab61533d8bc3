"""A policy as one `nn.Module`, from raw observations to the env's action, in operations that ONNX has."""

import inspect
import keyword
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.learning.model import Model
from rltrain.specs.actions import ActionPart
from rltrain.specs.spaces import space_tree
from rltrain.utils.trees import Tree, TreePath, leaves, tree_map, walk


class GreedyModule(nn.Module):
    def __init__(self, model: Model, progress: float) -> None:
        super().__init__()
        self._model, self.output_names = model, _names(_paths(model.spec.actions.parts, "action"), [], "{}_")
        self.output_names += ["next_memory"] if model.memory_size else []
        last = [name for name, is_there in (("mask", model.has_masks), ("memory", model.memory_size)) if is_there]
        paths, reserved = _paths(space_tree(model.spec.observation_space)), ["self", *keyword.kwlist, *last]
        self.names = _names(paths, reserved + self.output_names, "observation_{}") + last
        _replace_adaptive_pools(model.encoders)
        self._hyper = {name: torch.tensor(float(x)) for name, x in model.agent.hyperparameters(progress, 0).items()}

        def forward(*inputs: Tensor) -> Any:
            return self._act(inputs)

        # torch.export names the file's inputs after these.
        named = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in self.names]
        forward.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
        self.forward = forward

    def _act(self, inputs: tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
        observations, masks = unflatten(self._model, inputs)
        carry = inputs[-1] if self._model.memory_size else None
        rows, carry = self.act_in_rows(observations, None if masks is None else masks != 0, carry)
        parts = tuple(leaves((*self.to_env(rows), carry)))
        return parts if len(parts) > 1 else parts[0]

    def act_in_rows(
        self, observations: Tree, masks: Tensor | None, carry: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The agent's own actions, and the next carry."""
        model = self._model
        actions, carry = model.act(model.state, observations, masks, None, self._hyper, carry)
        return actions[:, None] if model.spec.actions.layout.is_discrete else actions, carry

    def to_env(self, rows: Tensor) -> list[Tensor]:
        return [_to_env(part, rows) for part in leaves(self._model.spec.actions.parts)]


def _to_env(part: ActionPart, rows: Tensor) -> Tensor:
    """As `ActionPart.to_env`. Discrete parts are int64, which every runtime has."""
    values = rows[:, part.columns].reshape(-1, *part.space.shape)
    if part.discrete_sizes:
        return values.long() + torch.from_numpy(np.array(part.low, np.int64))
    dtype = np.float64 if part.is_whole else part.space.dtype
    arrays = (part.centre, part.radius, part.low, part.high)
    centre, radius, low, high = (torch.from_numpy(np.array(array, dtype)) for array in arrays)
    scaled = torch.minimum(torch.maximum(centre + radius * values.to(centre.dtype), low), high)
    return scaled.round().long() if part.is_whole else scaled


def _paths(tree: Tree, *prefix: str) -> list[TreePath]:
    return [path for path, _ in walk(tree, prefix)]


def _names(paths: list[TreePath], reserved: list[str], renamed: str) -> list[str]:
    """A Python name for each array, made of its keys. `renamed` is the pattern for a name that is invalid or taken."""
    names: list[str] = []
    for path in paths:
        name = re.sub(r"\W", "_", "_".join(map(str, path)), flags=re.ASCII)
        while not name.isidentifier() or name in reserved or name in names:
            name = renamed.format(name) if name.strip("_") else "observation"
        names.append(name)
    return names


def unflatten(model: Model, inputs: Any) -> tuple[Any, Any]:
    """The observations and any masks, from a file's flat list of inputs."""
    remaining = iter(inputs)
    return as_tree(model, remaining), next(remaining) if model.has_masks else None


def as_tree(model: Model, arrays: Iterable[Any]) -> Tree:
    """The first of these arrays, in the structure of an observation."""
    remaining = iter(arrays)
    return tree_map(lambda _: next(remaining), space_tree(model.spec.observation_space))


class _FixedMaxPool(nn.Module):
    """Adaptive max pooling, which ONNX lacks, for images of a known size."""

    def __init__(self, size: Any) -> None:
        super().__init__()
        self._sizes = size if isinstance(size, tuple) else (size, size)

    def forward(self, images: Tensor) -> Tensor:
        for axis, size in zip((-2, -1), self._sizes, strict=True):
            length = images.shape[axis]
            spans = [(i * length // size, -(-(i + 1) * length // size)) for i in range(size or 0)]
            if spans:
                images = torch.stack([images.narrow(axis, a, b - a).amax(axis) for a, b in spans], dim=axis)
        return images


def _replace_adaptive_pools(encoders: list[nn.Module]) -> None:
    for parent in [module for encoder in encoders for module in encoder.modules()]:
        for name, child in parent.named_children():
            if type(child) is nn.AdaptiveMaxPool2d and not child.return_indices:
                setattr(parent, name, _FixedMaxPool(child.output_size))
