"""Digests of what an env from a script or a notebook is made of: its code, and the globals and closures that it reads."""

import argparse
import contextlib
import dis
import functools
import inspect
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from rltrain.utils.reachable_code import short_hash
from rltrain.utils.users_code import hash_of, is_users_file

_DEEPEST = 8
# Small dicts and objects get a digest for each part, so that a counter in one does not hide a price beside it.
_MOST_PARTS, _SPLIT_LEVELS = 64, 2


class LiveValues:
    def __init__(self, roots: Mapping[str, Any], seed: int) -> None:
        self.digests: dict[str, str] = {}
        self.importable: set[str] = set()
        """The classes and functions that it uses from modules, whose code is in files."""
        self.paths: set[Path] = set()
        """Text that may name a data file."""
        self._seed, self._waiting = seed, deque(roots.items())
        self._seen: dict[int, Any] = {}
        while self._waiting:
            self._add(*self._waiting.popleft())

    def _add(self, name: str, value: Any, level: int = 0) -> None:
        parts = _parts_of(name, value) if level < _SPLIT_LEVELS else {}
        if 0 < len(parts) <= _MOST_PARTS:
            content = [self._content(type(value), ()), sorted(parts)]
            for part, item in parts.items():
                self._add(part, item, level + 1)
        elif name.lower().endswith("seed") and type(value) is int and value == self._seed:
            # A script that loops over seeds trains on one task.
            content = ["the run's seed"]
        else:
            content = self._content(value, ())
        # Two closures may each have a variable of this name.
        self.digests[name] = short_hash([self.digests.get(name), content])

    def _content(self, value: Any, parents: tuple[int, ...]) -> Any:
        if isinstance(value, str | Path) and re.fullmatch(r"[^\n\0]{1,200}\.\w{1,8}", str(value)):
            self.paths.add(Path(value))
        if value is None or isinstance(value, int | float | str | bytes):
            return value
        if isinstance(value, type | FunctionType):
            return self._definition(value)
        if len(parents) > _DEEPEST or id(value) in parents:
            return None
        inner = functools.partial(self._content, parents=(*parents, id(value)))
        if hasattr(type(value), "__array__"):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                array = np.asarray(value.detach().cpu() if hasattr(value, "requires_grad") else value)
                return array.shape, hash_of(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
        if isinstance(value, functools.partial):
            return inner([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return inner([value.__func__, value.__self__])
        if isinstance(value, property):
            return inner([value.fget, value.fset])
        if isinstance(value, staticmethod | classmethod | functools.cached_property) or hasattr(value, "cache_info"):
            return inner(getattr(value, "func", None) or inspect.unwrap(value))  # type: ignore[arg-type]
        if isinstance(value, Mapping):
            return inner([*value.items()])
        if isinstance(value, list | tuple | deque):
            return [inner(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(inner(item)) for item in value)
        if attributes := _attributes(value):
            return inner([type(value), attributes])
        return value.__name__ if isinstance(value, ModuleType) else re.sub(r" at 0x\w+", "", repr(value))

    def _definition(self, thing: type | FunctionType) -> Any:
        name, module = thing.__qualname__, sys.modules.get(thing.__module__)
        file = getattr(module, "__file__", None)
        is_users = thing.__module__.partition(".")[0] not in sys.stdlib_module_names and is_users_file(file or "")
        if thing.__module__ != "__main__" and module and not (is_users and ("<" in name or not file)):
            self.importable.add(f"{thing.__module__}.{name}")
            return thing.__module__, name
        if id(thing) in self._seen:
            return name
        self._seen[id(thing)] = thing
        if isinstance(thing, type):
            members = {
                key: item for key, item in vars(thing).items() if callable(item) or not key.startswith(("__", "_abc"))
            }
            self._waiting += ((f"{thing.__name__}.{key}", item) for key, item in members.items())
            return sorted(members), self._content(thing.__bases__, ())
        steps = list(_instructions(thing.__code__))
        read = {argument for operation, argument in steps if operation in ("LOAD_GLOBAL", "LOAD_NAME")}
        values = {key: thing.__globals__[key] for key in sorted(read & thing.__globals__.keys())}
        for key, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            # A cell may be empty.
            with contextlib.suppress(ValueError):
                values[key] = cell.cell_contents
        values.pop("__class__", None)
        self._waiting += values.items()
        attributes = {argument for operation, argument in steps if operation in ("LOAD_ATTR", "LOAD_METHOD")}
        for used in (value for value in values.values() if isinstance(value, ModuleType)):
            self.importable |= {f"{used.__name__}.{key}" for key in attributes & vars(used).keys()}
        return self._content([steps, thing.__defaults__, thing.__kwdefaults__], ())


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Bytecode is what runs, whatever has become of the cell's text, and has no comments or docstring."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        else:
            yield step.opname, step.argval


def _parts_of(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        is_named = all(isinstance(key, str) and key.isidentifier() for key in value)
        return {f"{name}[{key!r}]": item for key, item in value.items()} if is_named else {}
    is_whole = hasattr(type(value), "__array__") or isinstance(value, list | tuple | type | FunctionType)
    return {} if is_whole else {f"{name}.{key}": item for key, item in _attributes(value).items()}


def _attributes(value: Any) -> dict[str, Any]:
    """None for the standard library's objects, such as a logger or a file, whose insides are no part of a task."""
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if is_standard and not isinstance(value, SimpleNamespace | argparse.Namespace):
        return {}
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return slots | getattr(value, "__dict__", {})
