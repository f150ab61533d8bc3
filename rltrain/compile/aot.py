"""Compiles a trace to machine code with AOTInductor, and keeps the result on disk."""

import hashlib
import logging
import os
import shutil
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding
from torch import Tensor, fx, nn

from rltrain.compile.tracing import Trace
from rltrain.system.locks import wait_for_lock

log = logging.getLogger(__name__)

_OPTIONS = {
    # Dropout then draws from torch's own generator, which checkpoints save.
    "fallback_random": True,
    "compile_threads": 1,
    # It would undo some of our rewrites.
    "pattern_matcher": False,
    "aot_inductor.precompile_headers": True,
}


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")) is not None


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rltrain"
    return Path(os.environ.get("RLTRAIN_CACHE_DIR") or default)


def cache_key(trace: Trace) -> str:
    machine = (sys.platform, binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
    # Read and not imported, since that would load Inductor.
    rewrites = Path(__file__).with_name("rewrites.py").read_bytes()
    parts = (trace.fingerprint(), torch.__version__, torch.get_num_threads(), machine, _OPTIONS, rewrites)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def compile_trace(name: str, trace: Trace) -> Callable[[], object]:
    package = cache_folder() / f"{cache_key(trace)}.pt2"
    package.parent.mkdir(parents=True, exist_ok=True)
    # Jobs that need the same program wait here, and one of them builds it.
    with package.with_suffix(".lock").open("w") as lock:
        wait_for_lock(lock)
        if not _is_whole(package):
            log.info("Compiling %s. This happens once, and is kept in %s", name, package.parent)
            _build(trace, package)
    run = torch._C._aoti.AOTIModelPackageLoader(str(package), "model", True, 1, -1).run
    # A compiled program trusts its inputs. These are the very tensors whose layout is in its key.
    tensors = [tensor.detach() for tensor in trace.tensors]

    def call() -> None:
        with torch._C._InferenceMode(True):
            run(tensors)

    return call


def _is_whole(package: Path) -> bool:
    try:
        with zipfile.ZipFile(package) as archive:
            return archive.testzip() is None
    except (FileNotFoundError, zipfile.BadZipFile):
        return False


def _build(trace: Trace, package: Path) -> None:
    from torch import _inductor

    examples = tuple(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype) for t in trace.tensors)
    options = _OPTIONS | {"cpp.threads": torch.get_num_threads()}
    with tempfile.TemporaryDirectory(dir=package.parent) as scratch, warnings.catch_warnings(action="ignore"):
        program = torch.export.export(_Program(fx.GraphModule({}, trace.graph)), examples)
        built = _inductor.aoti_compile_and_package(
            program, package_path=f"{scratch}/built.pt2", inductor_configs=options
        )
        os.replace(built, package)


class _Program(nn.Module):
    def __init__(self, module: fx.GraphModule) -> None:
        from rltrain.compile.rewrites import Rewriter

        super().__init__()
        self._replay = Rewriter(module)

    def forward(self, *tensors: Tensor) -> Any:
        return self._replay.run(*tensors)
