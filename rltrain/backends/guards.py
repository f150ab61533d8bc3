"""Cheap checks that the Python values within some code's reach are as they were."""

import contextlib
import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from rltrain.utils.fingerprint import HOOKS, attributes, class_attributes, digest, is_code, is_library_code
from rltrain.utils.users_code import is_users_file

OUTSIDE = {"time", "datetime", "os", "posix", "sys", "random", "_random", "secrets", "uuid", "pathlib", "io", "_io"}
OUTSIDE |= {"socket", "subprocess", "threading", "multiprocessing", "queue"}
"""What these modules give depends on the world outside a function."""

_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, range, slice, torch.dtype, torch.device, frozenset)
_SEEN_BY_DIGEST = (np.ndarray, np.random.Generator, np.random.RandomState, torch.Generator, Iterator)
_KNOWN_PACKAGES = {"torch", "numpy", "gymnasium", "rltrain", *sys.stdlib_module_names}
_TORCHS_OWN = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}
_PARTS_OF_A_MODULE = ("_modules", *HOOKS)
_LARGEST_COMPARED, _DEEPEST = 10_000, 8
_ABSENT = object()


@dataclass(eq=False)
class Place:
    """A node in the graph of what can be reached."""

    label: str
    depth: int = 0
    ways_on: list[tuple[str | None, "Place"]] = field(default_factory=list)
    """Each with the attribute that leads there, if one does. Code that does not mention it cannot go that way."""

    def inside(self, name: str | None = None, label: str | None = None) -> "Place":
        inner = Place(label or (f"{self.label}.{name}" if name else self.label), self.depth + 1)
        self.ways_on.append((name, inner))
        return inner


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
        self._seen: dict[tuple[int, str], tuple[Any, Place]] = {}
        self._roots: list[Place] = []
        self._exposed: list[Place] = []

    def root(self, label: str) -> Place:
        self._roots.append(Place(label))
        return self._roots[-1]

    def expose(self, value: Any) -> None:
        """Any attribute in it may be read, with no mention of its name."""
        self._exposed += [self._seen[key][1] for key in ((id(value), ""), (id(value), ".")) if key in self._seen]

    def within_reach(self, names: Container[str] | None) -> list[Guard]:
        """Of code that mentions these names, or any."""
        reached = _reached(self._roots, names) | _reached(self._exposed, None)
        return [guard for guard in self if guard.place in reached]

    def add_attributes(self, owner: Any, place: Place) -> None:
        if not self._is_new(owner, ".", place):
            return
        hidden = _TORCHS_OWN if isinstance(owner, nn.Module) else ()
        if not is_library_code(type(owner)) and hasattr(owner, "__dict__"):
            self.append(Guard(place, functools.partial(len, vars(owner)), len(vars(owner)), "gains an attribute"))
        for name, value in attributes(owner).items():
            if name not in hidden:
                inner = place.inside(name)
                self.append(Guard(inner, functools.partial(getattr, owner, name, _ABSENT), value))
                self.add_contents(value, inner)
            elif name in _PARTS_OF_A_MODULE:
                self.add_contents(value, place.inside(label=f"{place.label}.{name}"))

    def add_variable(self, namespace: Mapping[str, Any], name: str, place: Place, code: types.CodeType | None) -> None:
        """A global of `code`, or a name in a module or class that it refers to."""
        self.append(Guard(place, functools.partial(namespace.get, name, _ABSENT), namespace.get(name, _ABSENT)))
        self.add_contents(namespace.get(name), place, code)

    def add_contents(self, value: Any, place: Place, code: types.CodeType | None = None) -> None:
        """Whatever can change inside `value`. `code` is the function that refers to it by name, if one does."""
        if isinstance(value, types.MethodType | types.MethodWrapperType | types.BuiltinFunctionType):
            self.add_contents(value.__self__, place, code)
        elif isinstance(value, types.ModuleType | type):
            self._add_namespace(value, place, code)
        elif isinstance(value, _PLAIN) or not self._is_new(value, "", place):
            return
        elif isinstance(value, Tensor):
            self.append(Guard(place, functools.partial(_version_of, value), _version_of(value)))
            if value.is_cpu and not value.is_sparse and value.numel() <= _LARGEST_COMPARED:
                # A write through `.data` leaves the version as it is.
                self.append(Guard(place, functools.partial(torch.equal, value, value.detach().clone()), True))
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
                value, place.inside(label=type(value).__name__ if isinstance(value, nn.Module) else None)
            )

    def _add_container(self, container: Any, place: Place) -> None:
        def items() -> list[Any]:
            return [*container, *container.values()] if isinstance(container, dict) else list(container)

        def is_unchanged() -> bool:
            now = items()
            return len(now) == len(before) and (all(map(operator.is_, now, before)) or all(map(_is_same, now, before)))

        before = items()
        if not before:
            self.append(Guard(place, container.__len__, 0))
        elif not isinstance(container, tuple):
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
                own = place.inside(label=f"{name}, in the closure of {function.__qualname__},")
                self.append(Guard(own, functools.partial(getattr, cell, "cell_contents"), cell.cell_contents))
                self.add_contents(cell.cell_contents, own, function.__code__)
        self.add_contents((function.__defaults__, function.__kwdefaults__, vars(function)), place.inside())

    def _add_namespace(self, namespace: Any, place: Place, code: types.CodeType | None) -> None:
        if _package_of(namespace) in OUTSIDE:
            self._add_broken(place, "depends on the world outside")
        elif _package_of(namespace) in _KNOWN_PACKAGES:
            return
        elif isinstance(namespace, type):
            if self._is_new(namespace, "", place):
                for name, value in class_attributes(namespace).items():
                    inner = place.inside(name)
                    self.append(Guard(inner, functools.partial(getattr, namespace, name, _ABSENT), value))
                    self.add_contents(value, inner)
        elif self._is_new(namespace, str(id(code)), place):
            found = vars(namespace)
            # Where no code names the module, any code may come by it.
            data = (name for name, value in found.items() if not (name.startswith("__") or is_code(value)))
            for name in found.keys() & code.co_names if code else list(data):
                self.add_variable(found, name, place.inside(name), code)

    def _add_broken(self, place: Place, problem: str) -> None:
        self.append(Guard(place, lambda: False, True, problem))

    def _is_new(self, thing: Any, aspect: str, place: Place) -> bool:
        # The thing is held, so that its id is not reused.
        is_new = (id(thing), aspect) not in self._seen
        place.ways_on.append((None, self._seen.setdefault((id(thing), aspect), (thing, place))[1]))
        return is_new


def _reached(starts: list[Place], names: Container[str] | None) -> set[Place]:
    reached, waiting = set(starts), list(starts)
    while waiting:
        for name, place in waiting.pop().ways_on:
            if place not in reached and (name is None or names is None or name in names):
                reached.add(place)
                waiting.append(place)
    return reached


def _version_of(tensor: Tensor) -> Any:
    """How often it has been changed in place. Where torch does not say, no two answers are the same."""
    return getattr(tensor, "_version", object())


def _is_same(value: Any, expected: Any) -> bool:
    return value is expected or (
        isinstance(value, _PLAIN) and type(value) is type(expected) and bool(value == expected)
    )


def _package_of(thing: Any) -> str:
    return str(thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__).partition(".")[0]
