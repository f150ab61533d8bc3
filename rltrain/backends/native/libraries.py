"""Builds C++ into a shared library, and keeps that on disk."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rltrain.system.toolchain import LIBRARY_SUFFIX, compiler, library_flags

log = logging.getLogger(__name__)

_FLAGS = [
    *("-std=c++17", "-O3", "-w", "-fno-exceptions", "-fopenmp-simd"),
    # Integers wrap around, as in torch. C++ would otherwise assume that they never overflow.
    "-fwrapv",
    # Results stay within IEEE's rules, except that a product and a sum may be rounded once.
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"),
    # On some processors GCC would otherwise round twice in some of the matrix kernel's loops, and once in others.
    "--param=avoid-fma-max-bits=0",
]


def has_compiler() -> bool:
    return compiler() is not None


def compiler_version() -> str:
    return _output_of(compiler() or "", "--version")[0]


def compiler_target() -> str:
    """A digest of the instructions and the tuning that the compiler builds for, which set the last bits of results."""
    # From the predefined macros, since `$CXX` may be a script that changes the flags.
    return _digest(sorted(_output_of(compiler() or "", *library_flags(), "-x", "c++", "-E", "-dM", "-")))[:8]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "rltrain"
    return Path(os.environ.get("RLTRAIN_CACHE_DIR") or default)


def cache_key(source: str) -> str:
    return _digest((source, _FLAGS, library_flags(), compiler_version(), compiler_target()))


def own_source(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def runtime_source() -> str:
    return "".join(map(own_source, ("runtime.cpp", "queue.cpp", "products.cpp")))


def load_libraries(name: str, sources: Sequence[str]) -> list[ctypes.CDLL]:
    """One for each source, which may use the two headers. `name` says what they are for."""
    headers = own_source("elements.h") + own_source("vectors.h")
    folder, sources = _writable_folder(cache_folder()), [headers + source for source in sources]
    found = {source: _cached(folder, cache_key(source)) for source in sources}
    if missing := [source for source, file in found.items() if file is None]:
        if folder == cache_folder().absolute():
            log.info("Compiling %s. This happens once, and is kept in %s", name, folder)
        else:
            log.info("Compiling %s. To keep it, set RLTRAIN_CACHE_DIR: %s cannot be written.", name, cache_folder())
        with ThreadPoolExecutor() as pool:
            found |= zip(missing, pool.map(functools.partial(_build, folder), missing), strict=True)
    return [ctypes.CDLL(str(found[source])) for source in sources]


def _writable_folder(folder: Path) -> Path:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder.absolute()
    return _folder_for_this_process()


@functools.cache
def _folder_for_this_process() -> Path:
    folder = tempfile.mkdtemp(prefix="rltrain-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _cached(folder: Path, key: str) -> Path | None:
    """A file's name ends in the hash of its content, since loading a damaged one could crash the process."""
    files = sorted(folder.glob(f"{key}-*{LIBRARY_SUFFIX}"))
    return next((file for file in files if file.stem.endswith(_digest(file.read_bytes()))), None)


def _build(folder: Path, source: str) -> Path:
    """Jobs that share the folder may each build the same library, and so need no lock."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        Path(scratch, "program.cpp").write_text(source, "utf-8")
        command = [compiler() or "", *_FLAGS, *library_flags(), "program.cpp", "-o", f"program{LIBRARY_SUFFIX}"]
        result = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
        if result.returncode:
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            raise RuntimeError(errors[0] if errors else f"{command[0]} ended with status {result.returncode}")
        built, key = Path(scratch, f"program{LIBRARY_SUFFIX}"), cache_key(source)
        return _cached(folder, key) or built.replace(folder / f"{key}-{_digest(built.read_bytes())}{LIBRARY_SUFFIX}")


@functools.cache
def _output_of(*command: str) -> list[str]:
    return subprocess.run(command, input="", capture_output=True, text=True, errors="replace").stdout.split("\n")


def _digest(content: object) -> str:
    return hashlib.sha256(content if isinstance(content, bytes) else repr(content).encode()).hexdigest()[:24]
