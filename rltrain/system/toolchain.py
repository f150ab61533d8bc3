"""The C++ compiler, and how it builds a shared library for this very processor."""

import os
import platform
import shutil
import sys

LIBRARY_SUFFIX = ".dll" if sys.platform == "win32" else ".so"


def compiler() -> str | None:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]
    return next(filter(None, map(shutil.which, names)), None)


def library_flags() -> list[str]:
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    flags = ["-shared", *(("-march=native", "-mprefer-vector-width=512") if is_x86 else ("-mcpu=native",))]
    if sys.platform != "win32":
        flags.append("-fPIC")
    elif is_x86 and "clang" not in (compiler() or ""):
        # MinGW does not align the stack for AVX's vectors.
        flags.append("-Wa,-muse-unaligned-vector-move")
    return flags
