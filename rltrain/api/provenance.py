"""Which code a run was made with."""

import ast
import contextlib
import importlib.util
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from rltrain.base.errors import RltrainError
from rltrain.base.imports import LIVE_PREFIX, locate
from rltrain.base.live_code import own_code
from rltrain.base.users_code import hash_of, is_users_file

_first_read: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()
"""A module that is loaded goes on running as it was, whatever becomes of its file."""


def users_code(config: dict[str, Any]) -> dict[str, str]:
    """The hash of each of the user's modules that the config names, and of theirs that those import."""
    hashes, waiting = {}, []
    # A logger changes nothing that is learned.
    for name in _named({key: section for key, section in config.items() if key != "logger"}):
        if name.startswith(("__main__", f"{LIVE_PREFIX}:")):
            # The rest of a script or a notebook is no part of the run.
            with contextlib.suppress(RltrainError, OSError, TypeError):
                hashes[name] = hash_of(own_code(locate("", name)).encode())
        else:
            waiting.append(name.partition(":")[0] if ":" in name else name.rpartition(".")[0])
    seen = set()
    while waiting:
        if (name := waiting.pop()) not in seen and (file := _file_of(name)):
            source = (
                _first_read.setdefault(sys.modules[name], file.read_bytes())
                if name in sys.modules
                else file.read_bytes()
            )
            # As it is named within its package, so that it stays the same on another machine.
            hashes["/".join(file.parts[-1 - name.count(".") - (file.stem == "__init__") :])] = hash_of(source)
            waiting += _imports(source, name if file.stem == "__init__" else name.rpartition(".")[0])
        seen.add(name)
    return dict(sorted(hashes.items()))


def git_commit() -> str | None:
    """Of the current folder, with `-dirty` if tracked files differ from it."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.decode().strip()
    return None


def _named(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        yield from (value for key, value in node.items() if key in ("_target_", "id") and isinstance(value, str))
        node = list(node.values())
    if isinstance(node, list):
        for branch in node:
            yield from _named(branch)


def _file_of(name: str) -> Path | None:
    """Installed packages have versions, and are left out."""
    if not re.fullmatch(r"\w+(\.\w+)*", name):
        return None
    # Finding a submodule imports its package, which must not happen to one that is not the user's.
    for part in (name.partition(".")[0], name):
        try:
            spec = importlib.util.find_spec(part)
        except Exception:
            return None
        if spec is None or (spec.origin and ("-packages" in spec.origin or not is_users_file(spec.origin))):
            return None
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _imports(source: bytes, package: str) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ImportError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
