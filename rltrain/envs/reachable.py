"""Digests of all the state that envs' Python code can reach. A resume is exact only if it brings all of it back.

`utils/fingerprint.py` samples an object's attributes, and is quick enough to call often. This reads every item at any
depth, and follows the envs' code into classes, closures and modules. It runs once for each checkpoint.
"""

import hashlib
import itertools
import secrets
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from rltrain.envs.code_names import EnvCode, cell_value, globals_used, modules_imported, names_in
from rltrain.envs.contents import SCALARS, contents_of, own_attributes
from rltrain.envs.lasting_state import SHARED
from rltrain.utils.fingerprint import is_library_code

_END = object()


def reachable_state(layers_by_row: Mapping[int, list[Any]]) -> dict[int, dict[str, str]]:
    """For each env in this process, a digest of each attribute, class attribute and global that it can reach."""
    reader = _Reader([layer for layers in layers_by_row.values() for layer in layers])
    own = {row: reader.by_name(_attributes_of(layers)) for row, layers in layers_by_row.items()}
    shared = reader.by_name(reader.shared())
    return {row: digests | shared for row, digests in own.items()}


def _attributes_of(layers: list[Any]) -> Iterator[tuple[str, Any]]:
    for layer in layers:
        # A library's layer keeps nothing that matters, except in a user's function, as `TransformReward` has one.
        is_library = is_library_code(type(layer))
        for name, value in own_attributes(layer).items():
            if callable(value) or not is_library:
                yield f"{type(layer).__name__}.{name}", value


class _Reader:
    def __init__(self, layers: list[Any]) -> None:
        # Each value is kept beside its digest, so that its id is not reused. Layers are read attribute by attribute.
        self._digests: dict[int, tuple[bytes, Any]] = {id(layer): (b"layer", layer) for layer in layers}
        self._code = EnvCode(layers)
        self._found: dict[tuple[int, str], tuple[str, Any]] = {}
        """Class attributes and globals with their names, by the id of their owner and their name in it."""
        self._classes: set[type] = set()
        self._modules: dict[ModuleType, bool] = {}
        """Those that the code uses, and whether it may look up any name in them."""
        self._attribute_names: set[str] = set()
        for layer in layers:
            self._note_class(type(layer))

    def by_name(self, values: Iterable[tuple[str, Any]]) -> dict[str, str]:
        digests: dict[str, str] = {}
        for name, value in values:
            digests[name] = digests.get(name, "") + hashlib.sha256(self._digest(value)).hexdigest()
        return digests

    def shared(self) -> Iterator[tuple[str, Any]]:
        """Reading one may lead to more, so this goes on until it finds no new one."""
        count = 0
        while True:
            for module, has_any_name in self._modules.items():
                for name, value in list(vars(module).items()):
                    if (has_any_name or name in self._attribute_names) and not name.startswith("__"):
                        self._found[id(vars(module)), name] = f"{module.__name__}.{name}", value
            if not (new := list(itertools.islice(self._found.values(), count, None))):
                return
            count += len(new)
            yield from new

    def _digest(self, root: Any) -> bytes:
        """A hash tree, so that a table which envs share is read once. It keeps its own stack, for any depth."""
        stack: list[tuple[Any, Any, Iterator[Any]]] = []
        depths: dict[int, int] = {}
        value = root
        while True:
            if value is _END:
                done, hasher, _ = stack.pop()
                result = hasher.digest()
                self._digests[id(done)] = result, done
            elif type(value) in SCALARS:
                result = (hex(value) if type(value) is int else ascii(value)).encode() + b","
            elif id(value) in self._digests:
                result = self._digests[id(value)][0]
            elif id(value) in depths:
                result = b"cycle %d," % (len(stack) - depths[id(value)])
            else:
                depths[id(value)], result = len(stack), type(value).__name__.encode()
                hasher = hashlib.sha256()
                stack.append((value, hasher, iter(self._parts(value, hasher))))
            if not stack:
                return result
            stack[-1][1].update(result)
            value = next(stack[-1][2], _END)

    def _parts(self, value: Any, hasher: Any) -> list[Any]:
        try:
            if isinstance(value, FunctionType):
                return self._parts_of_function(value)
            if isinstance(value, ModuleType):
                self._note_module(value, has_any_name=False)
                return [value.__name__]
            if isinstance(value, type):
                self._note_class(value)
                return [value.__qualname__]
            self._note_class(type(value))
            # A set's order differs from one process to the next.
            if isinstance(value, set | frozenset):
                return sorted(map(self._digest, value))
            return contents_of(value, hasher, is_envs_own=self._code.includes(type(value).__module__))
        except Exception:
            # What cannot be read cannot be shown to have come back.
            return [secrets.token_hex()]

    def _parts_of_function(self, function: FunctionType) -> list[Any]:
        module, code = function.__globals__.get("__name__", ""), function.__code__
        if not self._code.includes(module):
            return [code.co_qualname, getattr(function, "__wrapped__", None)]
        names, used = names_in(code), globals_used(function)
        self._attribute_names |= names.attributes
        for name, value in used.items():
            self._found[id(function.__globals__), name] = f"{module}.{name}", value
            if isinstance(value, ModuleType):
                self._note_module(value, has_any_name=name in names.passed_whole)
        for imported in modules_imported(function):
            self._note_module(imported, has_any_name=False)
        identity = code.co_firstlineno if code.co_name == "<lambda>" else code.co_qualname
        closure = [cell_value(cell) for cell in function.__closure__ or ()]
        return [identity, closure, function.__defaults__, function.__kwdefaults__, vars(function)]

    def _note_module(self, module: ModuleType, has_any_name: bool) -> None:
        if self._code.includes(module.__name__):
            self._modules[module] = has_any_name or self._modules.get(module, False)

    def _note_class(self, kind: type) -> None:
        if kind in self._classes:
            return
        self._classes.add(kind)
        for base in (*kind.__bases__, type(kind)):
            self._note_class(base)
        if self._code.includes(kind.__module__):
            for name, value in list(vars(kind).items()):
                # Python and `enum` keep their own records under names that begin and end with an underscore.
                is_internal = name.startswith("_abc_") or (name.startswith("_") and name.endswith("_"))
                if not is_internal or (callable(value) and "annotate" not in name):
                    self._found[id(kind), name] = f"{kind.__name__}.{name}{SHARED}", value
