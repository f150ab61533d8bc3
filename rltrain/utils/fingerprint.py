"""Digests of the Python state that an object holds, to tell whether any has changed or been lost."""

import contextlib
import functools
import hashlib
import inspect
import random
import types
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from rltrain.utils.users_code import is_users_file

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
"""Where a torch module keeps them."""

_DEEPEST = 12
# Of a larger array or list, only so many evenly spaced items are read.
_MOST_NUMBERS, _MOST_ITEMS = 100_000, 2_000
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)
_LIBRARIES = (
    "rltrain",
    "gymnasium",
    "torch",
    "ale_py",
    "minatar",
    "pettingzoo",
    "weiss_sim",
    "abc",
    "builtins",
    "typing",
)
_PLUMBING = (
    "logging",
    "threading",
    "queue",
    "multiprocessing",
    "concurrent",
    "subprocess",
    "socket",
    "pathlib",
    "tempfile",
)


def is_library_code(thing: Any) -> bool:
    """Whether a class or function is of a package whose ways rltrain knows."""
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _LIBRARIES


def is_code(value: Any) -> bool:
    return isinstance(value, _CODE)


def fingerprint(owner: Any, skips: Callable[[Any], bool] = lambda _: False) -> dict[str, str]:
    """A digest for each of `owner`'s attributes, as `Class.name`. What native code holds cannot be seen."""
    digests = {}
    for name, value in attributes(owner).items():
        if not skips(value):
            digests[f"{type(owner).__name__}.{name}"] = digest(value, skips, owner)
    return digests


def added_attributes(owner: Any, known: Collection[str]) -> dict[str, str]:
    """The fingerprint of what a user's subclass holds beyond its base's `known` attributes."""
    if is_library_code(type(owner)):
        return {}
    added = {name: value for name, value in attributes(owner).items() if name not in known}
    return {f"{type(owner).__name__}.{name}": digest(value, lambda _: False, owner) for name, value in added.items()}


def reachable_from(owner: Any) -> dict[str, str]:
    """The fingerprint of the globals, closures and defaults of a user's function, or of a user's class's methods."""
    classes = [base for base in type(owner).__mro__ if not is_library_code(base)]
    waiting = [owner, *(item for base in classes for item in vars(base).values())]
    digests: dict[str, str] = {}
    done: set[Any] = set()
    while waiting:
        function = waiting.pop()
        if not isinstance(function, types.FunctionType) or is_library_code(function) or function in done:
            continue
        done.add(function)
        with contextlib.suppress(ValueError):
            found = inspect.getclosurevars(function)
            values = {**found.globals, **found.nonlocals, f"{function.__name__}'s defaults": function.__defaults__}
            waiting += [value for value in values.values() if getattr(value, "__module__", "") == function.__module__]
            for name, value in values.items():
                if isinstance(value, type):
                    value = class_attributes(value)
                elif isinstance(value, types.ModuleType) and is_users_file(
                    getattr(value, "__file__", None) or "<frozen"
                ):
                    value = [vars(value).get(used) for used in function.__code__.co_names]
                digests[name] = digests.get(name, "") + digest(value, lambda _: False)
    return digests


def digest(value: Any, skips: Callable[[Any], bool], *seen: Any) -> str:
    hasher = hashlib.blake2b(digest_size=8)
    _feed(hasher, value, skips, {id(thing): thing for thing in seen}, _DEEPEST)
    return hasher.hexdigest()


def changed_names(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


def attributes(owner: Any) -> dict[str, Any]:
    """Its own, and those of its classes that a user wrote."""
    kinds = (vars(base).items() for base in type(owner).__mro__ if not is_library_code(base))
    slots = (name for items in kinds for name, value in items if isinstance(value, types.MemberDescriptorType))
    own = {name: getattr(owner, name, None) for name in slots} | getattr(owner, "__dict__", {})
    return class_attributes(type(owner)) | own


def class_attributes(kind: type) -> dict[str, Any]:
    """The data in it and its bases, as far as a user wrote them."""
    return {
        name: value
        for base in reversed(kind.__mro__)
        if not is_library_code(base)
        for name, value in vars(base).items()
        if not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))
    }


def _feed(hasher: Any, value: Any, skips: Callable[[Any], bool], seen: dict[int, Any], depth: int) -> None:
    if value is None or isinstance(value, int | float | complex | str | bytes | np.generic):
        hasher.update(repr(value).encode(errors="replace"))
        return
    if not depth or id(value) in seen or isinstance(value, type | types.ModuleType) or skips(value):
        return
    if type(value).__module__.partition(".")[0] in _PLUMBING:
        return
    if not isinstance(value, tuple):
        # Held, so that its id is not reused.
        seen[id(value)] = value
    if hasattr(value, "requires_grad") and hasattr(value, "detach"):
        value = value.detach().cpu().to_dense().double().numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        hasher.update(value.flat[:: 1 + value.size // _MOST_NUMBERS].tobytes())
        return
    items = _items_of(value)
    hasher.update(b"[%d" % len(items))
    for item in items[:: 1 + len(items) // _MOST_ITEMS]:
        _feed(hasher, item, skips, seen, depth - 1)


def _items_of(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        with contextlib.suppress(ValueError):  # An empty cell.
            return [] if is_library_code(value) else [cell.cell_contents for cell in value.__closure__ or ()]
        return []
    if isinstance(value, types.MethodType | types.BuiltinFunctionType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if isinstance(value, np.random.RandomState):
        return [value.get_state()]
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return [value.getstate()]
    if isinstance(value, np.ndarray):
        return list(value.flat)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(item for item in map(repr, value) if " at 0x" not in item)
    if isinstance(value, list | tuple | deque | bytearray):
        return list(value)
    if isinstance(value, types.GeneratorType):
        return [value.gi_frame and value.gi_frame.f_locals]
    if hasattr(type(value), "__next__"):
        # Such as `itertools.count` or a list's iterator, which keep their place in native code.
        return [repr(value).partition(" at 0x")[0], getattr(value, "__length_hint__", int)()]
    if type(value).__name__ == "Generator" and hasattr(value, "get_state"):
        return [value.get_state()]
    return list(attributes(value).items())
