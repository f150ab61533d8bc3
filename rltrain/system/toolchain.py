"""Finds developer tools, and says how a compiler builds a shared library for this processor."""

import functools
import os
import platform
import shutil
import subprocess
import sys

LIBRARY_SUFFIX = ".dll" if sys.platform == "win32" else ".so"

_MACOS_STUBS = "/usr/bin"


def find_program(name: str) -> str | None:
    """The path of a developer tool, such as `git` or `g++`, if it is installed.

    Without Xcode's command-line tools, macOS has stubs under those names, which open a dialog and fail.
    """
    path = shutil.which(name)
    if path and platform.system() == "Darwin" and os.path.dirname(path) == _MACOS_STUBS and not _has_xcode_tools():
        others = (folder for folder in os.get_exec_path() if os.path.normpath(folder) != _MACOS_STUBS)
        return shutil.which(os.path.basename(name), path=os.pathsep.join(others))
    return path


@functools.cache
def _has_xcode_tools() -> bool:
    """`xcode-select -p` opens no dialog. It may name a folder that has since been deleted."""
    try:
        folder = subprocess.run(["xcode-select", "-p"], capture_output=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return False
    return os.path.isdir(folder)


def compiler() -> str | None:
    return _first_found("CXX", "g++", "clang++")


def c_compiler() -> str | None:
    return _first_found("CC", "cc", "gcc", "clang")


def _first_found(variable: str, *usual: str) -> str | None:
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    return next(filter(None, map(find_program, names)), None)


def library_flags() -> list[str]:
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    flags = ["-shared", *(("-march=native", "-mprefer-vector-width=512") if is_x86 else ("-mcpu=native",))]
    if sys.platform != "win32":
        flags.append("-fPIC")
    elif is_x86 and "clang" not in (compiler() or ""):
        # MinGW does not align the stack for AVX's vectors.
        flags.append("-Wa,-muse-unaligned-vector-move")
    return flags
