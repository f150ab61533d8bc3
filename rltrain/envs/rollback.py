"""Calls an env's functions between two of its steps, and then undoes whatever they changed.

Working on a copy would not do: an env may hold a lock or a socket, and a copy still shares closures, class attributes
and module globals. Only what the functions' code names is recorded, so the cost does not grow with the rest of the env.
"""

import array
import contextlib
import copy
import functools
import io
import operator
import random
import sys
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rltrain.envs.code_names import EnvCode, cell_value, globals_used, modules_imported, names_in
from rltrain.envs.contents import SCALARS, slots_of

_LARGEST_COPY_BYTES = 2**18
_WRITES_ANY_NAME = frozenset({"setattr", "vars", "__dict__"})
# Their methods are read as the env's are: `np_random` is a property, and `Space.sample` and `Queue.put` change state.
_READ_PACKAGES = ("gymnasium", "queue", "collections")
_MISSING = object()


class Rollback:
    def __init__(self, layers: list[Any], names: set[str]) -> None:
        """`names` are the attributes of the env's layers that will be called."""
        self.locks_large_arrays = True
        """Whether they are made read-only for the call, which costs less than a copy but fails a write."""
        self._code, self._names = EnvCode(layers), set(names)
        self._undo: list[Callable[[], object]] = []
        self._protect: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def undoing_changes(self, layers: list[Any]) -> Iterator[None]:
        count = 0
        # Each function that is reached adds its names, which may lead further. After the first call, one pass does.
        while count < len(self._names):
            count = len(self._names)
            self._record(layers)
        try:
            for protect in self._protect:
                protect()
            yield
        finally:
            for undo in self._undo:
                undo()

    def _record(self, roots: list[Any]) -> None:
        self._undo, self._protect = [], []
        waiting, seen = list(roots), {}
        while waiting:
            if type(value := waiting.pop()) not in SCALARS and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._record_one(value)

    def _record_one(self, value: Any) -> list[Any]:
        """Notes how to restore `value` itself, and returns what it leads to."""
        torch = sys.modules.get("torch")
        if isinstance(value, types.FunctionType):
            return self._record_function(value)
        if isinstance(value, type):
            return self._record_class(value)
        if isinstance(value, types.ModuleType):
            if self._code.includes(value.__name__):
                return self._record_namespace(vars(value))
            # A library leads only to its global generator.
            named = [vars(value)[name] for name in self._names.intersection(vars(value))]
            return [torch.default_generator] if torch and value is torch else list(filter(_leads_to_randomness, named))
        if isinstance(value, types.MethodType | types.BuiltinFunctionType):
            return [value.__self__, getattr(value, "__func__", None)]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, classmethod | staticmethod):
            return [value.__func__]
        if isinstance(value, np.ndarray):
            return self._record_array(value)
        if isinstance(value, np.random.Generator):
            self._undo.append(functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, np.random.RandomState):
            self._undo.append(functools.partial(value.set_state, value.get_state(legacy=False)))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._undo.append(functools.partial(value.setstate, value.getstate()))
        elif torch and isinstance(value, torch.Generator):
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif torch and isinstance(value, torch.Tensor):
            self._undo.append(functools.partial(value.data.copy_, value.detach().clone()))
        else:
            return self._record_items(value) + self._record_object(value)
        return []

    def _record_function(self, function: types.FunctionType) -> list[Any]:
        module = function.__globals__.get("__name__", "")
        if self._is_read(module):
            self._names |= names_in(function.__code__).attributes
        if not self._code.includes(module):
            return [getattr(function, "__wrapped__", None)]
        found = [function.__defaults__, function.__kwdefaults__, *modules_imported(function), vars(function)]
        for cell in function.__closure__ or ():
            if (held := cell_value(cell, _MISSING)) is not _MISSING:
                self._undo.append(functools.partial(setattr, cell, "cell_contents", held))
                found.append(held)
        return found + self._record_namespace(function.__globals__, set(globals_used(function)))

    def _record_class(self, kind: type) -> list[Any]:
        if not self._is_read(kind.__module__):
            return []
        named = {name: vars(kind)[name] for name in {*self._names, "__call__"}.intersection(vars(kind))}
        if self._code.includes(kind.__module__):
            self._undo.append(functools.partial(_restore_class, kind, dict(vars(kind))))
        return [*kind.__bases__, *named.values()]

    def _record_object(self, value: Any) -> list[Any]:
        kind = type(value)
        found: list[Any] = [kind]
        if kind.__dictoffset__:
            found += [*self._record_namespace(vars(value)), vars(value).get("__wrapped__")]
        for name, slot in slots_of(kind):
            with contextlib.suppress(AttributeError):
                if name in self._names:
                    found.append(held := slot.__get__(value))
                    self._undo.append(functools.partial(slot.__set__, value, held))
        if kind.__name__ in ("MjModel", "MjData"):
            found += [getattr(value, name) for name in self._names if isinstance(vars(kind).get(name), property)]
        return found

    def _record_namespace(self, namespace: dict[str, Any], names: set[str] | None = None) -> list[Any]:
        """Other names are left alone, since a thread of the env's may be setting them meanwhile."""
        before, names = dict(namespace), self._names if names is None else names
        writable = None if self._names & _WRITES_ANY_NAME else self._names
        self._undo.append(functools.partial(_restore_names, namespace, before, writable))
        named = {name: before[name] for name in names.intersection(before)}
        for name, held in named.items():
            if hasattr(type(held), "__next__") and not (type(held).__dictoffset__ or isinstance(held, io.IOBase)):
                self._protect.append(functools.partial(namespace.__setitem__, name, _stand_in(held, name)))
        return list(named.values())

    def _record_items(self, value: Any) -> list[Any]:
        if isinstance(value, dict):
            items = list(value.values())
            self._undo.append(functools.partial(_restore_dict, value, list(value), items))
        elif isinstance(value, list | deque | set | bytearray | array.array):
            self._undo.append(functools.partial(_restore_items, value, items := list(value)))
        elif isinstance(value, tuple | frozenset):
            items = list(value)
        else:
            return []
        return [] if SCALARS.issuperset(map(type, items)) else items

    def _record_array(self, values: np.ndarray[Any, Any]) -> list[Any]:
        if not values.flags.writeable:
            return []
        # NumPy would not let an array on foreign memory be made writable again.
        owner = values if values.base is None else values.base
        can_unlock = isinstance(owner, np.ndarray) and owner.flags.owndata and owner.flags.writeable
        if self.locks_large_arrays and can_unlock and values.nbytes > _LARGEST_COPY_BYTES:
            self._protect.append(functools.partial(values.setflags, write=False))
            self._undo[:0] = [functools.partial(part.setflags, write=True) for part in (owner, values)]
        else:
            self._undo.append(functools.partial(np.copyto, values, values.copy()))
        return list(values.flat) if values.dtype.hasobject else []

    def _is_read(self, module: str) -> bool:
        return str(module).partition(".")[0] in _READ_PACKAGES or self._code.includes(module)


def _leads_to_randomness(value: Any) -> bool:
    owner = value.__self__ if isinstance(value, types.MethodType | types.BuiltinFunctionType) else None
    return value is np.random or isinstance(owner, random.Random | np.random.RandomState)


def _stand_in(iterator: Any, name: str) -> Iterator[Any]:
    """An iterator cannot be wound back, so the call gets a copy, which is made only if it is advanced."""

    @functools.cache
    def duplicate() -> Any:
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                return copy.deepcopy(iterator)
        except TypeError:
            raise RuntimeError(f"it advances {name}, which cannot be copied or wound back") from None

    return iter(lambda: next(duplicate()), _MISSING)


def _restore_names(namespace: dict[str, Any], before: dict[str, Any], names: set[str] | None) -> None:
    candidates = namespace.keys() | before.keys()
    for name in candidates if names is None else candidates & names:
        if name not in before:
            del namespace[name]
        elif namespace.get(name, _MISSING) is not before[name]:
            namespace[name] = before[name]


def _restore_class(kind: type, before: dict[str, Any]) -> None:
    for name in vars(kind).keys() | before.keys():
        if name not in before:
            delattr(kind, name)
        elif vars(kind).get(name, _MISSING) is not before[name]:
            setattr(kind, name, before[name])


def _restore_dict(mapping: dict[Any, Any], keys: list[Any], values: list[Any]) -> None:
    if _differ(mapping, keys) or _differ(mapping.values(), values):
        mapping.clear()
        # A `Counter`'s `update` would count the pairs.
        for key, value in zip(keys, values, strict=True):
            mapping[key] = value


def _restore_items(container: Any, items: list[Any]) -> None:
    if not _differ(container, items):
        return
    if isinstance(container, set | deque):
        container.clear()
    else:
        del container[:]
    (container.update if isinstance(container, set) else container.extend)(items)


def _differ(now: Any, before: list[Any]) -> bool:
    return len(now) != len(before) or any(map(operator.is_not, now, before))
