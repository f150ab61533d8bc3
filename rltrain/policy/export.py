"""A policy as one ONNX or `torch.export` file, which runs without rltrain."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from rich.text import Text

from rltrain.agents.model import Model
from rltrain.base.errors import RltrainError, SettingError, describe
from rltrain.base.trees import Array, leaves
from rltrain.data.spaces import space_tree
from rltrain.policy.greedy_module import GreedyModule, unflatten
from rltrain.policy.loading import Policy
from rltrain.policy.models import restore_model
from rltrain.system.files import replacing

_CHECKED_SIZES, _EPISODE_STEPS = (1, 3, 200), 50
# Rounding may tip a near tie between two discrete actions.
_TIES_ALLOWED = 2


def export_policy(saved: dict[str, Any], path: Path, opset: int | None = None) -> list[str]:
    """Writes nothing unless the file acts as the policy does. Returns what its user must know, in lines."""
    model = restore_model(saved)
    module, is_onnx = GreedyModule(model, saved["progress"]).eval(), path.suffix.lower() == ".onnx"
    example, left_out = _sample(model, 2), _left_out(saved["env"])
    both = {f"{name}_space": saved["spec"][f"{name}s"] for name in ("observation", "action")}
    facts = {"env": saved["env"]["id"], "env_steps": saved["env_steps"], "left_out": left_out, **both}
    metadata = {name: fact if isinstance(fact, str) else json.dumps(fact) for name, fact in facts.items()}
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = _program(module, example)
            content = _as_onnx(program, module, metadata, opset) if is_onnx else _as_pt2(program, metadata)
            act = _load(content, module.names, is_onnx)
            outputs = [(inputs, act(inputs)) for inputs in (_sample(model, size) for size in _CHECKED_SIZES)]
        except SettingError:
            raise
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            hint = " If ONNX lacks an operation, export to F.pt2." if is_onnx else ""
            raise RltrainError(
                f"This network cannot be exported: {Text.from_ansi(describe(cause)).plain.splitlines()[0]}\n"
                f"For any batch size, its forward must have x.shape[0] for len(x), and branch on no value.{hint}"
            ) from error
    policy = Policy(saved)
    if model.recall:
        _check(*_play_episodes(act, policy, model), model)
    else:
        for inputs, actions in outputs:
            _check(actions, leaves(policy.act(*unflatten(model, inputs))), model)
    with replacing(path) as file:
        file.write(content)
    lines = [f"Inputs: {_describe(module.names, example)}. Output: {_describe(module.output_names, outputs[0][1])}."]
    if left_out:
        lines.append(f"Not in the file, so apply these to the env as in training: {', '.join(left_out)}.")
    if model.recall:
        lines.append("Give memory zeros at an episode's start, and after that the last step's next_memory.")
    return lines + _on_nan(lambda inputs: act(inputs)[: len(leaves(model.spec.actions.parts))], example)


def _play_episodes(
    act: Callable[[list[Array]], list[Array]], policy: Policy, model: Model
) -> tuple[list[Array], list[Array]]:
    """The file's actions and the policy's, over whole episodes in which each carries its own memory."""
    *inputs, memories = _sample(model, max(_CHECKED_SIZES))
    from_file, from_policy = [], []
    for step in range(len(memories)):
        if step % _EPISODE_STEPS == 0:
            memory, own = np.zeros_like(memories[:1]), np.zeros_like(memories[0])
        *parts, memory = act([*(array[step : step + 1] for array in inputs), memory])
        from_file.append(parts)
        from_policy.append(leaves(policy._act(*unflatten(model, [array[step] for array in inputs]), False, own)))
    return [np.concatenate(part) for part in zip(*from_file, strict=True)], [
        np.stack(part) for part in zip(*from_policy, strict=True)
    ]


def _left_out(env: dict[str, Any]) -> list[str]:
    return [*env["wrappers"], *([f"stacking {env['frame_stack']} frames"] if env["frame_stack"] > 1 else [])]


def _on_nan(act: Callable[[list[Array]], list[Array]], example: list[Array]) -> list[str]:
    if not any(array.dtype.kind == "f" for array in example):
        return []
    actions = act([np.full_like(array, np.nan) if array.dtype.kind == "f" else array for array in example])
    result = "gives NaN" if any(np.isnan(part).any() for part in actions) else "gives an ordinary-looking action"
    return [f"The file checks no input: a NaN input {result}, with no error."]


def _sample(model: Model, size: int) -> list[Array]:
    """Measurements are drawn around what the normaliser has seen, where there is one: a space's bounds may be vast."""
    random, inputs = np.random.default_rng(size), []
    for position, space in enumerate(copy.deepcopy(leaves(space_tree(model.spec.observation_space)))):
        space.seed(size)
        if isinstance(space, spaces.Box) and space.dtype.kind == "f":
            moments = model.state["normalizer"].get(f"observation{position}", {"shift": 0, "scale": 1})
            # An input that never varied has a scale of 0.
            spread = 1 / np.where(np.asarray(moments["scale"]), moments["scale"], 1)
            drawn = random.normal(np.asarray(moments["shift"]), spread, (size, *space.shape))
            inputs.append(drawn.clip(space.low, space.high).astype(space.dtype))
        else:
            inputs.append(np.array([space.sample() for _ in range(size)], space.dtype))
    if model.has_masks:
        heads = [random.random((size, n)) for n in model.spec.actions.layout.choices]
        inputs.append(np.hstack([(draws < 0.5) | (draws == draws.max(axis=1, keepdims=True)) for draws in heads]))
    return [*inputs, np.zeros((size, model.recall.size), np.float32)] if model.recall else inputs


def _program(module: GreedyModule, example: list[Array]) -> torch.export.ExportedProgram:
    batch = torch.export.Dim("batch")
    program = torch.export.export(
        module, tuple(map(torch.from_numpy, example)), dynamic_shapes=[{0: batch}] * len(example)
    )
    for node in program.graph.nodes:
        # It names this machine's files.
        node.meta.pop("stack_trace", None)
    return program


def _as_pt2(program: torch.export.ExportedProgram, metadata: dict[str, str]) -> bytes:
    torch.export.save(program, file := io.BytesIO(), extra_files=metadata)
    return file.getvalue()


def _as_onnx(
    program: torch.export.ExportedProgram, module: GreedyModule, metadata: dict[str, str], opset: int | None
) -> bytes:
    import onnx

    options: dict[str, Any] = {"input_names": module.names, "output_names": module.output_names, "opset_version": opset}
    shapes = tuple({0: "batch"} for _ in module.names)
    converted: Any = torch.onnx.export(program, dynamic_shapes=shapes, verbose=False, **options)
    proto = converted.model_proto
    written = next(entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx"))
    # torch keeps its own opset, with no error, where it cannot convert.
    if opset and written != opset:
        raise SettingError(
            "--opset",
            f"torch writes opset {written}, and cannot convert this network's operations to {opset}. Try {written}.",
        )
    for node in proto.graph.node:
        del node.metadata_props[:]
    # A runtime that stops at an old opset refuses a newer file format too.
    proto.ir_version = min(proto.ir_version, max(7, onnx.helper.find_min_ir_version_for(proto.opset_import, True)))
    onnx.helper.set_model_props(proto, metadata)
    return bytes(proto.SerializeToString())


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
