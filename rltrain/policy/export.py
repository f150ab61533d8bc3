"""A policy as one ONNX or `torch.export` file, which runs without rltrain."""

import copy
import inspect
import io
import keyword
import logging
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from rich.text import Text
from torch import Tensor, nn

from rltrain.agents.feeds import HyperFeed
from rltrain.agents.model import Model
from rltrain.base.errors import RltrainError, describe
from rltrain.base.trees import Array, TreePath, leaves, tree_map, walk
from rltrain.data.actions import ActionPart
from rltrain.data.spaces import space_tree
from rltrain.policy.loading import Policy
from rltrain.policy.models import restore_model
from rltrain.system.files import replacing

_CHECKED_SIZES = (1, 3, 200)
# Rounding may tip a near tie between two discrete actions.
_TIES_ALLOWED = 2


def export_policy(saved: dict[str, Any], path: Path) -> str:
    """Writes nothing unless the file acts as the policy does. Returns its inputs and output in words."""
    model = restore_model(saved)
    module, is_onnx = _Greedy(model, saved["progress"]).eval(), path.suffix.lower() == ".onnx"
    example = _sample(model, 2)
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            content = _serialize(module, example, is_onnx)
            act = _load(content, module.names, is_onnx)
            outputs = [(inputs, act(inputs)) for inputs in (_sample(model, size) for size in _CHECKED_SIZES)]
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            hint = " If ONNX lacks an operation, export to F.pt2." if is_onnx else ""
            raise RltrainError(
                f"This network cannot be exported: {Text.from_ansi(describe(cause)).plain.splitlines()[0]}\n"
                f"For any batch size, its forward must have x.shape[0] for len(x), and branch on no value.{hint}"
            ) from error
    policy = Policy(model, saved["env_steps"], saved["progress"], None)
    for inputs, actions in outputs:
        _check(actions, leaves(policy.act(*_unflatten(model, inputs))), model)
    with replacing(path) as file:
        file.write(content)
    return f"Inputs: {_describe(module.names, example)}. Output: {_describe(module.output_names, outputs[0][1])}."


class _Greedy(nn.Module):
    def __init__(self, model: Model, progress: float) -> None:
        super().__init__()
        self._model, self.output_names = model, _output_names(model)
        self.names = _input_names(model, self.output_names)
        feed = HyperFeed(model.agent)
        feed.refresh(progress, 0)
        self._hyper = {name: value.clone() for name, value in feed.by_name(feed.vector).items()}

        def forward(*inputs: Tensor) -> Any:
            return self._act(inputs)

        # torch.export names the file's inputs after these.
        named = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in self.names]
        forward.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
        self.forward = forward

    def _act(self, inputs: tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
        model = self._model
        observations, masks = _unflatten(model, inputs)
        actions = model.act(model.state, observations, None if masks is None else masks != 0, None, self._hyper)
        rows = actions[:, None] if model.spec.is_discrete else actions
        parts = tuple(_to_env(part, rows) for part in leaves(model.spec.actions.parts))
        return parts if len(parts) > 1 else parts[0]


def _to_env(part: ActionPart, rows: Tensor) -> Tensor:
    """As `ActionPart.to_env`. Discrete parts are int64, which every runtime has."""
    values = rows[:, part.columns].reshape(-1, *part.space.shape)
    if part.choices:
        return values.long() + torch.from_numpy(np.array(part.low, np.int64))
    dtype = np.float64 if part.is_whole else part.space.dtype
    arrays = (part.centre, part.radius, part.low, part.high)
    centre, radius, low, high = (torch.from_numpy(np.array(array, dtype)) for array in arrays)
    scaled = torch.minimum(torch.maximum(centre + radius * values, low), high)
    return scaled.round().long() if part.is_whole else scaled


def _output_names(model: Model) -> list[str]:
    names: list[str] = []
    for path, _ in walk(model.spec.actions.parts):
        name = _as_name(("action", *path))
        while name in names:
            name += "_"
        names.append(name)
    return names


def _as_name(path: TreePath) -> str:
    return re.sub(r"\W", "_", "_".join(map(str, path)), flags=re.ASCII)


def _input_names(model: Model, outputs: list[str]) -> list[str]:
    """Each observation array's keys, as a Python name."""
    names: list[str] = []
    mask = ["mask"] if model.has_masks else []
    reserved = {*outputs, "self", *keyword.kwlist, *mask}
    for path, _ in walk(space_tree(model.spec.observation_space)):
        name = _as_name(path)
        while not name.isidentifier() or name in reserved or name in names:
            name = f"observation_{name}".rstrip("_")
        names.append(name)
    return names + mask


def _unflatten(model: Model, inputs: Any) -> tuple[Any, Any]:
    remaining = iter(inputs)
    return tree_map(lambda _: next(remaining), space_tree(model.spec.observation_space)), next(remaining, None)


def _sample(model: Model, size: int) -> list[Array]:
    """Measurements are drawn around what the normaliser has seen, where there is one: a space's bounds may be vast."""
    random, inputs = np.random.default_rng(size), []
    for position, space in enumerate(copy.deepcopy(leaves(space_tree(model.spec.observation_space)))):
        space.seed(size)
        if isinstance(space, spaces.Box) and space.dtype.kind == "f":
            moments = model.state["normalizer"].get(f"observation{position}", {"shift": 0, "scale": 1})
            drawn = random.normal(np.asarray(moments["shift"]), 1 / np.asarray(moments["scale"]), (size, *space.shape))
            inputs.append(drawn.clip(space.low, space.high).astype(space.dtype))
        else:
            inputs.append(np.array([space.sample() for _ in range(size)], space.dtype))
    if model.has_masks:
        heads = [random.random((size, n)) for n in model.spec.actions.layout.choices]
        inputs.append(np.hstack([(draws < 0.5) | (draws == draws.max(axis=1, keepdims=True)) for draws in heads]))
    return inputs


def _serialize(module: _Greedy, example: list[Array], is_onnx: bool) -> bytes:
    batch, file = torch.export.Dim("batch"), io.BytesIO()
    shapes = tuple({0: batch} for _ in example)
    program = torch.export.export(module, tuple(map(torch.from_numpy, example)), dynamic_shapes=shapes)
    if not is_onnx:
        torch.export.save(program, file)
        return file.getvalue()
    names = {"input_names": module.names, "output_names": module.output_names}
    converted: Any = torch.onnx.export(program, dynamic_shapes=shapes, verbose=False, **names)  # type: ignore[arg-type]
    return bytes(converted.model_proto.SerializeToString())


def _load(content: bytes, names: list[str], is_onnx: bool) -> Callable[[list[Array]], list[Array]]:
    if is_onnx:
        import onnxruntime

        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))
    module = torch.export.load(io.BytesIO(content)).module()
    return lambda inputs: [part.numpy(force=True) for part in leaves(module(*map(torch.from_numpy, inputs)))]


def _check(actions: list[Array], wanted: list[Array], model: Model) -> None:
    for part, got, expected in zip(leaves(model.spec.actions.parts), actions, wanted, strict=True):
        if got.shape != expected.shape:
            is_same = False
        elif part.is_whole:
            is_same = (got != expected).sum() <= _TIES_ALLOWED * expected.size // max(_CHECKED_SIZES)
        else:
            is_same = bool(np.isclose(got, expected, rtol=1e-3, atol=1e-3 * part.radius).all())
        if not is_same:
            raise RltrainError(
                f"The export acts differently from the policy on a batch of {len(expected)}. No file was written."
            )


def _describe(names: list[str], arrays: list[Array]) -> str:
    shapes = (", ".join(["batch", *map(str, array.shape[1:])]) for array in arrays)
    return ", ".join(f"{name}: {a.dtype}[{shape}]" for name, a, shape in zip(names, arrays, shapes, strict=True))
