"""Tells a user's code from that of rltrain and the libraries that it builds on."""

import functools
import hashlib
import importlib.util
import os
import sysconfig
from pathlib import Path
from typing import Any

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
"""Where a torch module keeps the functions that a user has registered on it."""

_LIBRARIES = {"rltrain", "gymnasium", "torch", "ale_py", "minatar", "pettingzoo", "weiss_sim"}
_BASE_MODULES = {"abc", "builtins", "typing"}


def is_library_code(thing: Any) -> bool:
    """Whether a class or a function belongs to a package whose behaviour rltrain knows."""
    package = str(getattr(thing, "__module__", "")).partition(".")[0]
    return package in _LIBRARIES or package in _BASE_MODULES


@functools.cache
def _known_folders() -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, ("rltrain", "torch", "numpy", "gymnasium")))
    return tuple(os.path.dirname(spec.origin or "") + os.sep for spec in specs)


def is_library_file(file: str) -> bool:
    return file.startswith(_known_folders())


@functools.cache
def is_users_file(file: str) -> bool:
    """A package that the user installed counts as theirs."""
    is_standard = file.startswith(("<frozen", sysconfig.get_path("stdlib"))) and "-packages" not in file
    # typing_extensions puts functions of its own into `typing`, which some releases of torch call during an update.
    is_backport = os.path.basename(file) == "typing_extensions.py"
    return not (is_standard or is_backport or is_library_file(file))


def hash_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def short_hash(value: Any) -> str:
    return hash_of(repr(value).encode(errors="replace"))[:12]


def shown_name(file: Path) -> str:
    return (file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file).as_posix()
