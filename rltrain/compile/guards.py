"""Cheap checks that the Python values within some code's reach are as they were."""

import contextlib
import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from rltrain.base.fingerprint import attributes, digest, is_library_code
from rltrain.base.users_code import is_users_file

OUTSIDE = {"time", "datetime", "os", "posix", "sys", "random", "_random", "secrets", "uuid", "pathlib", "io", "_io"}
OUTSIDE |= {"socket", "subprocess", "threading", "multiprocessing", "queue"}
"""What these modules give depends on the world outside a function."""

_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, range, slice, torch.dtype, torch.device, frozenset)
_SEEN_BY_DIGEST = (np.ndarray, np.random.Generator, np.random.RandomState, torch.Generator, Iterator)
_KNOWN_PACKAGES = {"torch", "numpy", "gymnasium", "rltrain", *sys.stdlib_module_names}
_TORCHS_OWN = {*vars(nn.Module())}
_LARGEST_COMPARED, _DEEPEST = 10_000, 8
_ABSENT = object()


@dataclass(frozen=True)
class Place:
    label: str
    names: tuple[str, ...] = ()
    """The attributes that lead here. Code that does not mention them all cannot have come this way."""
    depth: int = 0

    def inside(self, name: str | None = None) -> "Place":
        if name is None:
            return replace(self, depth=self.depth + 1)
        return Place(f"{self.label}.{name}", (*self.names, name), self.depth + 1)


@dataclass(frozen=True)
class Guard:
    place: Place
    read: Callable[[], Any]
    expected: Any
    problem: str = "changes"

    def holds(self) -> bool:
        return _is_same(self.read(), self.expected)


class Guards(list[Guard]):
    def __init__(self) -> None:
        self._seen: dict[tuple[int, str], Any] = {}

    def add_attributes(self, owner: Any, place: Place) -> None:
        if not self._is_new(owner, "."):
            return
        hidden = _TORCHS_OWN if isinstance(owner, nn.Module) else ()
        if not is_library_code(type(owner)) and hasattr(owner, "__dict__"):
            self.append(Guard(place, functools.partial(len, vars(owner)), len(vars(owner)), "gains an attribute"))
        for name, value in attributes(owner).items():
            if name not in hidden:
                self.append(Guard(place.inside(name), functools.partial(getattr, owner, name, _ABSENT), value))
                self.add_contents(value, place.inside(name))

    def add_variable(self, namespace: Mapping[str, Any], name: str, place: Place, code: types.CodeType) -> None:
        """A global of `code`, or a name in a module or class that it refers to."""
        self.append(Guard(place, functools.partial(namespace.get, name, _ABSENT), namespace.get(name, _ABSENT)))
        self.add_contents(namespace.get(name), place, code)

    def add_contents(self, value: Any, place: Place, code: types.CodeType | None = None) -> None:
        """Whatever can change inside `value`. `code` is the function that refers to it by name, if one does."""
        if isinstance(value, types.MethodType | types.MethodWrapperType | types.BuiltinFunctionType):
            self.add_contents(value.__self__, place, code)
        elif isinstance(value, types.ModuleType | type):
            self._add_namespace(value, place, code)
        elif isinstance(value, _PLAIN) or not self._is_new(value, ""):
            return
        elif isinstance(value, Tensor):
            self.append(Guard(place, lambda: value._version, value._version))
        elif isinstance(value, np.ndarray) and value.size <= _LARGEST_COMPARED:
            self.append(Guard(place, value.tobytes, value.tobytes()))
        elif place.depth > _DEEPEST or isinstance(value, _SEEN_BY_DIGEST):
            read = functools.partial(digest, value, lambda item: isinstance(item, nn.Module))
            self.append(Guard(place, read, read()))
        elif isinstance(value, dict | list | tuple | set | deque):
            self._add_container(value, place)
        elif isinstance(value, types.FunctionType):
            self._add_function(value, place)
        elif isinstance(value, functools.partial):
            self.add_contents((value.func, value.args, value.keywords), place)
        elif _package_of(type(value)) in OUTSIDE or not (hasattr(value, "__dict__") or hasattr(value, "__slots__")):
            if not is_library_code(type(value)) and _package_of(type(value)) != "numpy":
                self._add_broken(place, "holds state that cannot be seen")
        elif not isinstance(value, gymnasium.Space) and _package_of(type(value)) not in ("logging", "enum", "typing"):
            self.add_attributes(
                value, replace(place, label=type(value).__name__) if isinstance(value, nn.Module) else place
            )

    def _add_container(self, container: Any, place: Place) -> None:
        def items() -> list[Any]:
            return [*container, *container.values()] if isinstance(container, dict) else list(container)

        def is_unchanged() -> bool:
            now = items()
            return len(now) == len(before) and (all(map(operator.is_, now, before)) or all(map(_is_same, now, before)))

        before = items()
        if not isinstance(container, tuple):
            self.append(Guard(place, is_unchanged, True))
        for item in before:
            self.add_contents(item, place.inside())

    def _add_function(self, function: types.FunctionType, place: Place) -> None:
        if not is_users_file(function.__code__.co_filename):
            if _package_of(function) in OUTSIDE:
                self._add_broken(place, "depends on the world outside")
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            # An empty cell raises.
            with contextlib.suppress(ValueError):
                own = replace(place.inside(), label=f"{name}, in the closure of {function.__qualname__},")
                self.append(Guard(own, functools.partial(getattr, cell, "cell_contents"), cell.cell_contents))
                self.add_contents(cell.cell_contents, own, function.__code__)
        self.add_contents((function.__defaults__, function.__kwdefaults__, vars(function)), place.inside())

    def _add_namespace(self, namespace: Any, place: Place, code: types.CodeType | None) -> None:
        if _package_of(namespace) in OUTSIDE:
            self._add_broken(place, "depends on the world outside")
        elif code and _package_of(namespace) not in _KNOWN_PACKAGES and self._is_new(namespace, str(id(code))):
            for name in code.co_names:
                if name in vars(namespace):
                    self.add_variable(vars(namespace), name, place.inside(name), code)

    def _add_broken(self, place: Place, problem: str) -> None:
        self.append(Guard(place, lambda: False, True, problem))

    def _is_new(self, thing: Any, aspect: str) -> bool:
        is_new = (id(thing), aspect) not in self._seen
        # Held, so that its id is not reused.
        self._seen[id(thing), aspect] = thing
        return is_new


def _is_same(value: Any, expected: Any) -> bool:
    return value is expected or (
        isinstance(value, _PLAIN) and type(value) is type(expected) and bool(value == expected)
    )


def _package_of(thing: Any) -> str:
    return str(thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__).partition(".")[0]
