"""Calls an env's functions between two of its steps, and then undoes whatever they changed.

Working on a copy would not do: an env may hold a lock or a socket, and a copy still shares closures, class attributes
and module globals. Only what the functions' code names is recorded, so the cost does not grow with the rest of the env.
"""

import contextlib
import copy
import functools
import io
import random
import warnings
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from rltrain.inspection.contents import SCALARS, Kind, differ, is_tensor
from rltrain.inspection.walker import ABSENT, Scope, Walker

_LARGEST_COPY_BYTES = 2**18
_WRITES_ANY_NAME = frozenset({"setattr", "vars", "__dict__", "globals"})
_CALLED_BY_SYNTAX = {"__call__", "__getitem__", "__setitem__", "__next__"}


class Rollback(Walker):
    # `np_random` is a property, and `Space.sample` and `Queue.put` change state.
    read_libraries = ("gymnasium", "queue", "collections")

    def __init__(self, layers: list[Any], names: set[str]) -> None:
        """`names` are the attributes of the env's layers that will be called."""
        super().__init__(layers, names | _CALLED_BY_SYNTAX)
        self.locks_large_arrays = True
        """Whether they are made read-only for the call, which costs less than a copy but fails a write."""
        self._undo: list[Callable[[], object]] = []
        self._protect: list[Callable[[], object]] = []
        self._library_code: dict[int, Any] = {}
        """Functions and classes that hold no state. Their names are known, so later walks skip them."""

    @contextlib.contextmanager
    def undoing_changes(self, layers: list[Any]) -> Iterator[None]:
        count = 0
        # Each function that is reached adds its names, which may lead further. After the first call, one pass does.
        while count < len(self.names):
            count = len(self.names)
            self._record(layers)
            if count < len(self.names):
                self._library_code.clear()
        try:
            for protect in self._protect:
                protect()
            yield
        finally:
            for undo in self._undo:
                undo()

    def _record(self, layers: list[Any]) -> None:
        self._undo, self._protect = [], []
        for _, value, node in self.walk([("", layer) for layer in layers], dict(self._library_code)):
            if isinstance(value, type | FunctionType) and not node.scopes and all(map(self._is_stateless, node.items)):
                self._library_code[id(value)] = value
            elif node.kind.write:
                self._undo.append(functools.partial(_restore_contents, node.kind, value, node.kind.read(value)))
            elif isinstance(value, np.ndarray):
                self._record_array(value)
            elif is_tensor(value):
                self._undo.append(functools.partial(value.data.copy_, value.detach().clone()))
            elif isinstance(value, ModuleType):
                node.items.append(self._global_generator(value))
            elif (cls := type(value)).__name__ in ("MjModel", "MjData"):
                node.items.extend(getattr(value, n) for n in self.names if isinstance(vars(cls).get(n), property))
            for scope in node.scopes:
                self._record_scope(scope)

    def _is_stateless(self, value: Any) -> bool:
        code = value.fget if isinstance(value, property) else value
        return type(value) in SCALARS or (isinstance(code, type | FunctionType) and not self.is_own(code))

    def _global_generator(self, module: ModuleType) -> Any:
        if module is np.random or (module is np and "random" in self.names):
            return np.random.mtrand._rand
        return random._inst if module is random else vars(module).get("default_generator")

    def _record_scope(self, scope: Scope) -> None:
        """Names that the code does not use are left alone, since a thread of the env's may be setting them."""
        whole = scope._replace(values=dict(scope.live)) if self.names & _WRITES_ANY_NAME else None
        changes = whole.watch(None) if whole else scope.watch(self.names)
        self._undo.append(functools.partial(_restore_variables, whole or scope, changes))
        for name, held in scope.values.items():
            if hasattr(type(held), "__next__") and not (type(held).__dictoffset__ or isinstance(held, io.IOBase)):
                self._protect.append(functools.partial(scope.assign, name, _stand_in(held, name)))

    def _record_array(self, values: np.ndarray[Any, Any]) -> None:
        if not values.flags.writeable:
            return
        # NumPy would not let an array on foreign memory be made writable again.
        owner = values if values.base is None else values.base
        can_unlock = isinstance(owner, np.ndarray) and owner.flags.owndata and owner.flags.writeable
        if self.locks_large_arrays and can_unlock and values.nbytes > _LARGEST_COPY_BYTES:
            self._protect.append(functools.partial(values.setflags, write=False))
            self._undo[:0] = [functools.partial(part.setflags, write=True) for part in (owner, values)]
        else:
            self._undo.append(functools.partial(np.copyto, values, values.copy()))


def _stand_in(iterator: Any, name: str) -> Iterator[Any]:
    """An iterator cannot be wound back, so the call gets a copy, which is made only if it is advanced."""

    @functools.cache
    def duplicate() -> Any:
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                return copy.deepcopy(iterator)
        except TypeError:
            raise RuntimeError(f"it advances {name}, which cannot be copied or wound back") from None

    return iter(lambda: next(duplicate()), ABSENT)


def _restore_contents(kind: Kind, value: Any, before: list[Any]) -> None:
    if kind.write and (kind.is_native or differ(kind.read(value), before)):
        kind.write(value, before)


def _restore_variables(scope: Scope, changes: Callable[[], list[str]]) -> None:
    for name in changes():
        scope.assign(name, scope.values.get(name, ABSENT))
