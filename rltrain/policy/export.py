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
from rltrain.base.trees import Array, leaves, tree_map, walk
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
        _check(actions, policy.act(*_unflatten(model, inputs)), model)
    with replacing(path) as file:
        file.write(content)
    shapes = [f"{name}: {_describe(array)}" for name, array in zip(module.names, example, strict=True)]
    return f"Inputs: {', '.join(shapes)}. Output: action: {_describe(outputs[0][1])}."


class _Greedy(nn.Module):
    def __init__(self, model: Model, progress: float) -> None:
        super().__init__()
        self._model, self.names = model, _input_names(model)
        feed = HyperFeed(model.agent)
        feed.refresh(progress, 0)
        self._hyper = {name: value.clone() for name, value in feed.by_name(feed.vector).items()}

        def forward(*inputs: Tensor) -> Tensor:
            return self._act(inputs)

        # torch.export names the file's inputs after these.
        named = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in self.names]
        forward.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
        self.forward = forward

    def _act(self, inputs: tuple[Tensor, ...]) -> Tensor:
        model, space = self._model, self._model.spec.action_space
        observations, masks = _unflatten(model, inputs)
        actions = model.act(model.state, observations, None if masks is None else masks != 0, None, self._hyper)
        if isinstance(space, spaces.Discrete):
            return actions + int(space.start)
        assert isinstance(space, spaces.Box)
        arrays = (*model.spec.action_scale, space.low, space.high)
        centre, radius, low, high = (torch.from_numpy(np.array(array, space.dtype)) for array in arrays)
        return torch.minimum(torch.maximum(centre + radius * actions.reshape(-1, *space.shape), low), high)


def _input_names(model: Model) -> list[str]:
    """Each observation array's keys, as a Python name."""
    names: list[str] = []
    mask = ["mask"] if model.has_masks else []
    reserved = {"action", "self", *keyword.kwlist, *mask}
    for path, _ in walk(space_tree(model.spec.observation_space)):
        name = re.sub(r"\W", "_", "_".join(map(str, path)), flags=re.ASCII)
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
        draws = random.random((size, model.spec.action_size))
        inputs.append((draws < 0.5) | (draws == draws.max(axis=1, keepdims=True)))
    return inputs


def _serialize(module: _Greedy, example: list[Array], is_onnx: bool) -> bytes:
    batch, file = torch.export.Dim("batch"), io.BytesIO()
    shapes = tuple({0: batch} for _ in example)
    program = torch.export.export(module, tuple(map(torch.from_numpy, example)), dynamic_shapes=shapes)
    if not is_onnx:
        torch.export.save(program, file)
        return file.getvalue()
    names = {"input_names": module.names, "output_names": ["action"]}
    converted: Any = torch.onnx.export(program, dynamic_shapes=shapes, verbose=False, **names)  # type: ignore[arg-type]
    return bytes(converted.model_proto.SerializeToString())


def _load(content: bytes, names: list[str], is_onnx: bool) -> Callable[[list[Array]], Array]:
    if is_onnx:
        import onnxruntime

        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]
    module = torch.export.load(io.BytesIO(content)).module()
    return lambda inputs: module(*map(torch.from_numpy, inputs)).numpy(force=True)


def _check(actions: Array, wanted: Array, model: Model) -> None:
    if actions.shape != wanted.shape:
        is_same = False
    elif model.spec.is_discrete:
        is_same = bool((actions != wanted).sum() <= _TIES_ALLOWED * len(wanted) // max(_CHECKED_SIZES))
    else:
        is_same = bool(np.isclose(actions, wanted, rtol=1e-3, atol=1e-3 * model.spec.action_scale[1]).all())
    if not is_same:
        raise RltrainError(
            f"The export acts differently from the policy on a batch of {len(wanted)}. No file was written."
        )


def _describe(array: Array) -> str:
    return f"{array.dtype}[{', '.join(['batch', *map(str, array.shape[1:])])}]"
