"""A policy as a C99 file and its header, which need nothing but libm."""

import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rltrain.backends.c99.lowering import UnsupportedOperationError
from rltrain.backends.c99.source import Source, as_c
from rltrain.backends.steps import UntraceableError
from rltrain.backends.tracing import Trace, trace
from rltrain.policy.c_header import MARK, Footprint, header, signature
from rltrain.policy.export_checks import CHECKED_STEPS, EPISODE_STEPS, check_episodes, sample_inputs, sample_masks
from rltrain.policy.flat import FlatPolicy, Status
from rltrain.policy.greedy_module import as_tree
from rltrain.policy.loading import Policy
from rltrain.policy.models import isolated
from rltrain.specs.columns import from_columns, to_columns
from rltrain.system.files import replacing
from rltrain.system.toolchain import LIBRARY_SUFFIX, c_compiler, library_flags
from rltrain.utils.budget import position_of
from rltrain.utils.errors import RltrainError, SettingError
from rltrain.utils.trees import Array, Tree, leaves, tree_map

_Act = Callable[[Array, Array, Array, Array], int]
"""The C function, on NumPy's arrays."""

_INPUTS = {"observation": torch.float64, "mask": torch.uint8, "memory": torch.float32}
# A header of one of these names would hide the standard one that the file includes.
_TAKEN_NAMES = ("float", "math", "stdbool")


def export_c(saved: dict[str, Any], path: Path) -> list[str]:
    """Writes nothing unless the file acts as the policy does. Returns what its user must know, in lines."""
    name, header_path, compiler = _checked_name(path), path.with_suffix(".h"), c_compiler()
    policy = FlatPolicy(saved)
    episodes = _Episodes(policy)
    step = _Step(policy, episodes)
    sizes, source = policy.sizes, step.source
    stack = source.stack_bytes + 8 * sizes["action"] + 4 * sizes["memory"] + sizes["mask"] * policy.mask_is_optional
    footprint = Footprint(source.constant_bytes, source.constant_bytes + source.code_bytes, stack)
    files = {
        path: f'/* See {name}.h. */\n#include "{name}.h"\n\n{source.text}\n\n{_entry_point(name, policy)}\n',
        header_path: header(name, saved, policy, footprint, is_checked=compiler is not None),
    }
    # Windows cannot delete a library that is loaded.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # With no compiler, the trace can still be checked for values that it has frozen.
        episodes.check(_built(compiler, files, Path(folder)) if compiler else step.replay, saved)
    if header_path.exists() and MARK.encode() not in header_path.read_bytes():
        raise SettingError("--output", f"would overwrite {header_path}, which rltrain did not write.")
    with replacing(path) as code, replacing(header_path) as declarations:
        code.write(files[path].encode())
        declarations.write(files[header_path].encode())
    return _report(saved, list(files), policy, footprint, is_checked=compiler is not None)


def _checked_name(path: Path) -> str:
    name = path.stem
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        problem = "so it must be a letter followed by letters, digits or _"
        raise SettingError("--output", f"the file's name, {name!r}, begins the function's, {problem}.")
    if name.lower() in _TAKEN_NAMES:
        raise SettingError("--output", f"{name}.h would hide C's own header of that name.")
    return name


class _Episodes:
    """Sampled inputs, which the file and the policy's own actor both play through."""

    def __init__(self, policy: FlatPolicy) -> None:
        self._policy = policy
        observations = as_tree(policy.model, sample_inputs(policy.model, CHECKED_STEPS))
        self._observations: Tree = tree_map(lambda part: part[:, -1] if policy.frames > 1 else part, observations)
        self.rows = np.stack(to_columns(policy.spec.observation_space, self._observations), 1, dtype=np.float64)
        self.masks = sample_masks(policy.model, np.random.default_rng(0), CHECKED_STEPS).astype(np.uint8)

    def check(self, act: _Act, saved: dict[str, Any]) -> None:
        model, sizes = self._policy.model, self._policy.sizes
        # Eager, since a trace could have frozen the same values that the export has.
        policy = Policy(saved, mode="eager")
        actors = [policy.start() for _ in range(0, CHECKED_STEPS, EPISODE_STEPS)]

        def in_file(step: int, memory: Array) -> list[Array]:
            action = np.full(sizes["action"], np.nan)
            if status := act(self.rows[step].copy(), self.masks[step].copy(), memory, action):
                raise RltrainError(f"The export returns {status} where the policy acts. No file was written.")
            return [part[0] for part in leaves(from_columns(model.spec.action_space, action[None]))]

        def in_policy(step: int, memory: Array) -> list[Array]:
            actor, mask = actors[step // EPISODE_STEPS], self.masks[step] if sizes["mask"] else None
            actor._memory = memory if memory.size else None
            try:
                return leaves(actor(tree_map(itemgetter(step), self._observations), mask))
            except ValueError as error:
                raise RltrainError(f"The policy fails on an input of the check. No file was written. {error}") from None

        check_episodes(in_file, in_policy, sizes["memory"], model)


class _Step:
    """The trace of one step, and its C."""

    def __init__(self, policy: FlatPolicy, episodes: _Episodes) -> None:
        sizes = policy.sizes
        self._inputs = {name: torch.zeros(sizes[name], dtype=dtype) for name, dtype in _INPUTS.items() if sizes[name]}
        self._fill(episodes.rows[0], episodes.masks[0], np.zeros(sizes["memory"]))
        with isolated():
            self._outputs = {name: torch.zeros_like(value) for name, value in policy(**self._inputs).items()}
            try:
                self._trace: Trace = trace(lambda: [(self._outputs[k], v) for k, v in policy(**self._inputs).items()])
                self.source: Source = as_c(self._trace, self._inputs, self._outputs)
            except UnsupportedOperationError as error:
                problem = f"it uses the operation {error.operation}. ONNX has more operations, so try F.onnx"
                raise RltrainError(f"This network cannot be exported to C: {problem}.") from None
            except UntraceableError as error:
                raise RltrainError(f"This network cannot be exported to C: {error}.") from None

    def replay(self, observation: Array, mask: Array, memory: Array, action: Array) -> int:
        self._fill(observation, mask, memory)
        with isolated():
            self._trace.as_function()()
        action[:], memory[:] = (self._outputs.get(name, torch.zeros(0)).numpy() for name in ("action", "next_memory"))
        return int(self._outputs["status"])

    def _fill(self, *arrays: Array) -> None:
        for name, array in zip(_INPUTS, arrays, strict=True):
            if array.size:
                self._inputs[name].copy_(torch.from_numpy(array))


def _entry_point(name: str, policy: FlatPolicy) -> str:
    """Results go through arrays of their own, so that a call that fails changes nothing."""
    macro, sizes = name.upper(), policy.sizes
    results = {"action": "double"} | ({"memory": "float"} if sizes["memory"] else {})
    arguments = [*(array for array in _INPUTS if sizes[array]), "&status", *(f"next_{array}" for array in results)]
    lines = ["int status;", *(f"{kind} next_{array}[{sizes[array]}];" for array, kind in results.items())]
    if_null = {"mask": f"return {macro}_{Status.BAD_MASK.name}", "memory": f"return {macro}_{Status.BAD_MEMORY.name}"}
    if policy.mask_is_optional:
        lines += [f"unsigned char all[{sizes['mask']}];", f"for (long i = 0; i < {sizes['mask']}; i++) all[i] = 1;"]
        if_null["mask"] = "mask = all"
    lines += [f"if (!{array}) {remedy};" if sizes[array] else f"(void){array};" for array, remedy in if_null.items()]
    lines += [
        f"const bool failed = compute({', '.join(arguments)});",
        f"if (status || failed) return status ? status : {macro}_{Status.NO_ACTION.name};",
        *(f"for (long i = 0; i < {sizes[array]}; i++) {array}[i] = next_{array}[i];" for array in results),
        f"return {macro}_{Status.OK.name};",
    ]
    return "\n    ".join([f"{signature(name)} {{", *lines]) + "\n}"


def _built(compiler: str, files: dict[Path, str], folder: Path) -> _Act:
    for path, text in files.items():
        (folder / path.name).write_text(text, "utf-8")
    code, library = next(iter(files)), folder / f"check{LIBRARY_SUFFIX}"
    flags = ["-std=c99", "-O2", *library_flags(), "-x", "c"]
    command = [os.path.abspath(compiler), *flags, code.name, "-o", library.name, "-lm"]
    try:
        subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=True)
        function = ctypes.CDLL(str(library))[f"{code.stem}_act"]
    except (OSError, subprocess.CalledProcessError) as error:
        cause = next((line for line in getattr(error, "stderr", "").splitlines() if "error" in line), error)
        raise RltrainError(
            f"The export could not be built and run with {compiler}, so no file was written. $CC must be a compiler "
            f"for this computer, and not for the target. {cause}"
        ) from None
    return lambda *arrays: function(*(array.ctypes for array in arrays))


def _report(
    saved: dict[str, Any], paths: list[Path], policy: FlatPolicy, footprint: Footprint, is_checked: bool
) -> list[str]:
    wrote, origin = f"Wrote {paths[0]} and {paths[1]}", f"the policy from {position_of(saved)}"
    sizes = policy.sizes | ({"mask": 0} if policy.mask_is_optional else {})
    arrays = ", ".join(array if size else "NULL" for array, size in sizes.items())
    lengths = ", ".join(f"{array} {size:,}" for array, size in sizes.items() if size)
    lines = [
        f"{wrote}, and checked them against {origin}."
        if is_checked
        else f"{wrote} for {origin}. No C compiler was found, so they are NOT checked: install one, or set $CC.",
        f"Call {paths[0].stem}_act({arrays}) for each step. Lengths: {lengths}. The header has the details.",
        f"It needs at most {footprint.flash:,} bytes of flash and {footprint.stack:,} of stack, and libm.",
    ]
    if sizes["memory"]:
        lines.append("Set the memory to zeros at an episode's start.")
    if wrappers := saved["env"]["wrappers"]:
        lines.append(f"Not in the file, so apply these to the env as in training: {', '.join(wrappers)}.")
    return lines
