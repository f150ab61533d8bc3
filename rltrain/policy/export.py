"""A policy as one ONNX or `torch.export` file, which runs without rltrain."""

import contextlib
import io
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.text import Text
from torch.export import ExportedProgram

from rltrain.learning.model import Model
from rltrain.policy.export_checks import CHECKED_STEPS, check_actions, check_episodes, sample_inputs
from rltrain.policy.greedy_module import GreedyModule, unflatten
from rltrain.policy.loading import Policy
from rltrain.policy.models import restore_model
from rltrain.system.files import replacing
from rltrain.utils.errors import RltrainError, SettingError, describe
from rltrain.utils.trees import Array, leaves

_Act = Callable[[list[Array]], list[Array]]
"""An exported file, as a function from its inputs to its outputs."""
_File = tuple[bytes, _Act]

_CHECKED_SIZES = (1, 3, CHECKED_STEPS)
_TORCHS_OLDEST_OPSET = 18
_SKIPPED_DOMAIN = "rltrain"
_HINTS = {
    "Constraints? violated|specialized": "Its forward fixes the batch size. Write x.shape[0] for len(x), and do not loop over a batch's rows.",
    "[Dd]ata.dependent": "Its forward must not branch on a tensor's value, or turn one into a Python number. Use torch.where.",
    "data is not allocated": "Its forward must not take values out of tensors, as torch.tensor([x[0], x[1]]) does. Use torch.stack.",
}
"""The advice for an error of `torch.export`, by a pattern in its message."""


def export_policy(saved: dict[str, Any], path: Path, opset: int | None = None) -> list[str]:
    """Writes nothing unless the file acts as the policy does. Returns what its user must know, in lines."""
    model = restore_model(saved)
    module, is_onnx = GreedyModule(model, saved["progress"]).eval(), path.suffix.lower() == ".onnx"
    example, frames = sample_inputs(model, 2), saved["env"]["frame_stack"]
    left_out = [*saved["env"]["wrappers"], *([f"stacking {frames} frames"] if frames > 1 else [])]
    both = {f"{name}_space": model.spec.to_json()[f"{name}s"] for name in ("observation", "action")}
    names = {key: value for key, value in saved["spec"].items() if key.endswith("_names")}
    facts = {"env": saved["env"]["id"], "env_steps": saved["env_steps"], "left_out": left_out, **both, **names}
    facts |= {"agent": saved["agent"]} if "agent" in saved else {}
    metadata = {name: fact if isinstance(fact, str) else json.dumps(fact) for name, fact in facts.items()}
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.CRITICAL)
    onnx_hint = "If ONNX lacks an operation, export to F.pt2."
    if opset and opset < _TORCHS_OLDEST_OPSET:
        onnx_hint = f"torch writes opset 18 and up, and its conversion to {opset} can fail. Try --opset 18."
    with warnings.catch_warnings(action="ignore"):
        with _refusing(_HINTS):
            program = _program(module, example)
        with _refusing({"": onnx_hint} if is_onnx else {}):
            content, act = _as_onnx(program, module, metadata, opset) if is_onnx else _as_pt2(program, metadata)
            outputs = [(inputs, act(inputs)) for inputs in (sample_inputs(model, size) for size in _CHECKED_SIZES)]
    # Eager, since a trace could have frozen the same values that the export has.
    policy = Policy(saved, mode="eager")
    if model.memory_size:
        _check_with_memory(act, policy, model)
    else:
        for inputs, actions in outputs:
            check_actions(actions, leaves(policy.act(*unflatten(model, inputs))), model)
    with replacing(path) as file:
        file.write(content)
    lines = [f"Inputs: {_describe(module.names, example)}. Output: {_describe(module.output_names, outputs[0][1])}."]
    lines += [f"The {key.removesuffix('_names')}'s columns: {', '.join(value)}." for key, value in names.items()]
    if left_out:
        lines.append(f"Not in the file, so apply these to the env as in training: {', '.join(left_out)}.")
    if model.memory_size:
        lines.append("Give memory zeros at an episode's start, and after that the last step's next_memory.")
    return lines + _on_nan(lambda inputs: act(inputs)[: len(leaves(model.spec.actions.parts))], example)


@contextlib.contextmanager
def _refusing(hints: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except SettingError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        text = Text.from_ansi(describe(cause)).plain
        hint = next((f"\n{hint}" for pattern, hint in hints.items() if re.search(pattern, text)), "")
        raise RltrainError(f"This network cannot be exported: {text.splitlines()[0]}{hint}") from error


def _check_with_memory(act: _Act, policy: Policy, model: Model) -> None:
    *inputs, _ = sample_inputs(model, CHECKED_STEPS)

    def in_file(step: int, memory: Array) -> list[Array]:
        *parts, next_memory = act([*(array[step : step + 1] for array in inputs), memory[None]])
        memory[:] = next_memory[0]
        return [part[0] for part in parts]

    def in_policy(step: int, memory: Array) -> list[Array]:
        return leaves(policy._act(*unflatten(model, [array[step] for array in inputs]), False, memory))

    check_episodes(in_file, in_policy, model.memory_size, model)


def _on_nan(act: _Act, example: list[Array]) -> list[str]:
    if not any(array.dtype.kind == "f" for array in example):
        return []
    actions = act([np.full_like(array, np.nan) if array.dtype.kind == "f" else array for array in example])
    result = "gives NaN" if any(np.isnan(part).any() for part in actions) else "gives an ordinary-looking action"
    return [f"The file checks no input: a NaN input {result}, with no error."]


def _program(module: GreedyModule, example: list[Array]) -> ExportedProgram:
    shapes = [{0: torch.export.Dim("batch")}] * len(example)
    program = torch.export.export(module, tuple(map(torch.from_numpy, example)), dynamic_shapes=shapes)
    for node in program.graph.nodes:
        # A stack trace holds paths of the machine that exported the file.
        node.meta.pop("stack_trace", None)
    return program


def _as_pt2(program: ExportedProgram, metadata: dict[str, str]) -> _File:
    torch.export.save(program, file := io.BytesIO(), extra_files=metadata)
    module = torch.export.load(io.BytesIO(content := file.getvalue())).module()
    return content, lambda inputs: [part.numpy(force=True) for part in leaves(module(*map(torch.from_numpy, inputs)))]


def _as_onnx(program: ExportedProgram, module: GreedyModule, metadata: dict[str, str], opset: int | None) -> _File:
    import onnx
    import onnxruntime

    asked = opset and max(opset, _TORCHS_OLDEST_OPSET)
    options: dict[str, Any] = {"input_names": module.names, "output_names": module.output_names, "opset_version": asked}
    shapes = tuple({0: "batch"} for _ in module.names)
    converted: Any = torch.onnx.export(program, dynamic_shapes=shapes, verbose=False, **options)
    proto = converted.model_proto
    written = next(entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx"))
    # torch keeps its own opset, with no error, where it cannot convert.
    if asked and written != asked:
        raise SettingError(
            "--opset",
            f"torch writes opset {written}, and cannot convert this network's operations to {opset}. Try {written}.",
        )
    for node in proto.graph.node:
        del node.metadata_props[:]
    if opset and opset < written:
        proto = _downgraded(proto, opset)
    # A runtime that stops at an old opset refuses a newer file format too.
    proto.ir_version = min(proto.ir_version, max(7, onnx.helper.find_min_ir_version_for(proto.opset_import, True)))
    onnx.helper.set_model_props(proto, metadata)
    session = onnxruntime.InferenceSession(content := proto.SerializeToString(), providers=["CPUExecutionProvider"])
    return content, lambda inputs: session.run(None, dict(zip(module.names, inputs, strict=True)))


def _downgraded(proto: Any, opset: int) -> Any:
    """torch would convert before it folds constants, and then fail on any reduction, whose axes must be constant."""
    import onnx

    # The converter has no rule for `Split`, which differs only by the attribute `num_outputs`. It passes over
    # operations of other domains.
    for node in proto.graph.node:
        node.domain = _SKIPPED_DOMAIN if node.op_type == "Split" else node.domain
    proto.opset_import.append(onnx.helper.make_opsetid(_SKIPPED_DOMAIN, 1))
    proto = onnx.version_converter.convert_version(proto, opset)
    proto.opset_import.remove(next(entry for entry in proto.opset_import if entry.domain == _SKIPPED_DOMAIN))
    for node in proto.graph.node:
        node.domain = node.domain.removeprefix(_SKIPPED_DOMAIN)
        # Attributes that the older opset lacks would make the graph invalid. The file is checked afterwards.
        known = onnx.defs.get_schema(node.op_type, opset, node.domain).attributes
        for attribute in [attribute for attribute in node.attribute if attribute.name not in known]:
            node.attribute.remove(attribute)
    return proto


def _describe(names: list[str], arrays: list[Array]) -> str:
    shapes = (", ".join(["batch", *map(str, array.shape[1:])]) for array in arrays)
    return ", ".join(f"{name}: {a.dtype}[{shape}]" for name, a, shape in zip(names, arrays, shapes, strict=True))
