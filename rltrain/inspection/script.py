"""Digests of code from a script or a notebook, which has no file to read, and of the values that it uses."""

import functools
import inspect
import random
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from rltrain.inspection.contents import PLAIN_OBJECT
from rltrain.inspection.digests import Digests
from rltrain.inspection.walker import Node, Scope, Walker, instructions, module_of, package_of
from rltrain.utils.users_code import is_users_file, short_hash

# Small dicts and objects get a digest for each part, so a counter that changes does not mask a setting beside it.
_MOST_PARTS, _SPLIT_LEVELS = 64, 2
# Each string is tried as a part of a path, which would take too long for a table of text.
_MOST_TEXTS = 5000
_CONSTANT = (int, float, str, bytes, tuple, frozenset, type(None))
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class _ScriptWalker(Walker):
    """It reads the bytecode of what cannot be imported, and notes the names of what can."""

    def __init__(self) -> None:
        super().__init__()
        self.importable: set[str] = set()
        self.modules: set[ModuleType] = set()
        self.texts: set[str] = set()

    def is_own(self, code: Any) -> bool:
        name = code.__code__.co_qualname if isinstance(code, FunctionType) else getattr(code, "__qualname__", "")
        module = sys.modules.get(module_of(code))
        file = getattr(module, "__file__", None)
        is_users = package_of(code) not in sys.stdlib_module_names and is_users_file(file or "")
        if module_of(code) == "__main__" or not module or (is_users and ("<" in name or not file)):
            return True
        self.modules.add(code) if isinstance(code, ModuleType) else self.importable.add(f"{module_of(code)}.{name}")
        return False

    def open(self, value: Any) -> Node:
        node = super().open(value)
        if isinstance(value, FunctionType | type):
            # A method that is added or removed changes the class.
            members = [list(scope.values) for scope in node.scopes if scope.kind == "class"]
            node.items.append([module_of(value), members])
            if isinstance(value, FunctionType) and node.scopes:
                node.items.append(instructions(value.__code__))
        elif isinstance(value, Path):
            node.items.append(str(value))
        if len(self.texts) + len(node.items) < _MOST_TEXTS:
            self.texts |= {text for text in node.items if isinstance(text, str)}
        return node


class ScriptValues(Digests):
    shared_scopes = ("class", "global", "closure")
    walker: _ScriptWalker

    def __init__(self, roots: Mapping[str, Any], seed: int | None) -> None:
        """A script that loops over seeds trains on one task, so generators and the run's `seed` are left out."""
        super().__init__(_ScriptWalker(), skips=lambda value: isinstance(value, _GENERATORS))
        self._seed = seed
        self.digests = self.by_name(
            part for values in (roots.items(), self.shared()) for pair in values for part in self._split(*pair)
        )
        self.texts = self.walker.texts
        """The strings that it holds, from which it may build a data file's path."""
        self.importable = self.walker.importable
        """The classes and functions that it uses from modules, whose code is in files."""
        for module in self.walker.modules:
            self.importable |= {f"{module.__name__}.{name}" for name in self.walker.names & vars(module).keys()}

    def name_of(self, scope: Scope, name: str) -> str:
        return f"{scope.owner}.{name}" if scope.kind == "class" else name

    def _split(self, name: str, value: Any, level: int = 0) -> Iterator[tuple[str, Any]]:
        parts: dict[str, Any] = {}
        if isinstance(value, Mapping):
            is_named = all(isinstance(key, str) and key.isidentifier() for key in value)
            parts = {f"{name}[{key!r}]": item for key, item in value.items()} if is_named else {}
        elif (node := self.walker.open(value)).kind is PLAIN_OBJECT:
            parts = {f"{name}.{key}": item for scope in node.scopes for key, item in scope.values.items()}
        if level < _SPLIT_LEVELS and 0 < len(parts) <= _MOST_PARTS:
            yield name, [type(value), sorted(parts)]
            yield from (pair for part in parts.items() for pair in self._split(*part, level + 1))
        else:
            self.walker.texts |= {value} if isinstance(value, str) else set()
            is_seed = name.lower().endswith("seed") and type(value) is int and value == self._seed
            yield name, "the run's seed" if is_seed else value


def code_digest(code: Any) -> str:
    """Of a class or a function, and of the script's other code and constants that it uses."""
    script = ScriptValues({"": code}, seed=None)
    # A variable in lower case may be a counter, or the seed that the script loops over.
    variables = [(name, value) for name, value in script.shared() if callable(value) or _is_setting(name, value)]
    return short_hash([script.digests.get(name) for name in ["", *sorted(dict(variables))]])


def _is_setting(name: str, value: Any) -> bool:
    return hasattr(value, "__get__") or (isinstance(value, _CONSTANT) and (name.isupper() or "." in name))


def bound_values(factory: Any) -> str:
    """A partial's arguments, the constants in a closure, or a lambda's own. Stored env ids hold a hash of this text."""
    values: list[Any] = []
    if isinstance(factory, functools.partial):
        values = [getattr(factory.func, "__qualname__", ""), factory.args, factory.keywords]
    elif isinstance(factory, FunctionType):
        values = [value for value in inspect.getclosurevars(factory).nonlocals.values() if isinstance(value, _CONSTANT)]
        if factory.__name__ == "<lambda>":
            values += [factory.__code__.co_names, factory.__code__.co_consts, factory.__defaults__]
            # From Python 3.14 on, small integers are not among the constants.
            values += [number for step, number in instructions(factory.__code__) if step == "LOAD_SMALL_INT"]
    return re.sub(r" at 0x\w+", "", repr(values)) if values else ""
