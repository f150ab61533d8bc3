"""Whether a traced program still does what its Python function would.

A program replays tensor operations and runs no Python. So the function's first, eager run is observed: which of the
user's code it executes, and which Python values that code can reach. Those values are checked before each replay.
"""

import contextlib
import gc
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeAlias

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from rltrain.inspection.contents import LRU_CACHE, PLAIN_OBJECT, differ
from rltrain.inspection.digests import Digests
from rltrain.inspection.source import is_installed
from rltrain.inspection.walker import Node, Walker, attribute_names, global_names, package_of
from rltrain.utils.seeding import globals_digest
from rltrain.utils.users_code import HOOKS, is_library_code, is_library_file, is_users_file

# What these give depends on the world outside a function.
_OUTSIDE = {"time", "datetime", "os", "posix", "sys", "random", "_random", "secrets", "uuid", "pathlib", "io", "_io"}
_OUTSIDE |= {"socket", "subprocess", "threading", "multiprocessing", "queue"}
_OUTSIDE_BUILTINS = {"open", "input", "eval", "exec", "globals"}
_KNOWN_PACKAGES = {"torch", "numpy", "gymnasium", "rltrain", *sys.stdlib_module_names}
_TORCHS_OWN = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"_modules", *HOOKS}
_LARGEST_COMPARED_TENSOR, _MOST_COMPARED_NUMBERS = 10_000, 100_000

Guard: TypeAlias = tuple[str, Callable[[], object]]
"""A value's label, and a function that says whether it has changed, or lists which of its variables have."""


class Guards:
    def __init__(self) -> None:
        self.problem: str | None = None
        """Why functions must run eagerly. Once set, it stays."""
        self.has_users_code = False
        self.watches_arrays = False
        """A trace freezes other values, but it may read a tensor or an array in place."""
        self._guards: list[Guard] = []
        self._roots: list[tuple[str, Any]] = []
        self._ran: set[CodeType] = set()
        self._names: set[str] = set()

    def hold(self) -> bool:
        self.problem = self.problem or _first_change(self._guards)
        return self.problem is None

    @contextlib.contextmanager
    def observing(self, owners: Sequence[Any]) -> Iterator[None]:
        """`owners` are the long-lived objects whose methods may run."""
        # Which attributes the function uses is not known until it has run, so all are watched while it does.
        walker, watched, seen = _RunCode(self._ran), list[Guard](), dict[int, Any]()
        entered: set[CodeType] = set()
        passed_on: list[Any] = []

        def watch(functions: list[FunctionType]) -> None:
            roots = [(type(owner).__name__, owner) for owner in owners if id(owner) not in seen]
            roots += [(f"a default or an attribute of {function.__qualname__}", function) for function in functions]
            self.has_users_code, self._roots = True, self._roots + roots
            # A function may have been met before it ran, and may name more of a module's variables.
            roots += [(value.__name__, value) for value in seen.values() if isinstance(value, ModuleType)]
            for _, value in roots:
                seen.pop(id(value), None)
            watched.extend(guard for found in walker.walk(roots, seen) for guard in _guards_of(*found, names=None))

        def on_call(frame: FrameType) -> None:
            code, is_users = frame.f_code, _is_users(frame)
            if code not in entered:
                entered.add(code)
                self._names |= attribute_names(code)
                if is_users:
                    self._ran.add(code)
                    # A function that was made during this call has no state from an earlier one. For any other,
                    # the frame knows only the code, and not the function that holds the closure and the defaults.
                    is_new = any(code in outer.co_consts for outer in entered)
                    functions = [] if is_new else [f for f in gc.get_referrers(code) if isinstance(f, FunctionType)]
                    if not (is_new or functions or is_installed(Path(code.co_filename))) and gc.get_freeze_count():
                        self.problem = self.problem or f"gc.freeze() hides the state of {code.co_qualname}"
                    watch(functions)
            if not (is_users or is_library_file(code.co_filename)) and frame.f_back and _is_users(frame.f_back):
                # Such as `dataclasses.astuple`, which reads attributes that it does not name.
                passed_on.extend(frame.f_locals.values())

        if not all(is_library_code(type(owner)) for owner in owners):
            watch([])
        random_state = globals_digest()
        with _calls_shown_to(on_call):
            yield
        # Built-in code draws none, so without a user's code a change comes from another thread.
        if self.has_users_code and globals_digest() != random_state:
            self.problem = self.problem or "it draws random numbers from outside torch"
        self.problem = self.problem or _first_change(watched)
        if self.has_users_code and self.hold():
            for _, _, node in walker.walk([("", value) for value in passed_on], {}):
                self._names.update(name for scope in node.scopes if scope.kind == "attribute" for name in scope.values)
            self._guard_what_is_named()

    def _guard_what_is_named(self) -> None:
        reads_any = any({"vars", "__dict__", "getattr"} & set(code.co_names) for code in self._ran)
        walker, self._guards = _RunCode(self._ran, None if reads_any else self._names), []
        walker.names |= self._names
        for label, value, node in walker.walk(self._roots, {}):
            self._guards += _guards_of(label, value, node, walker.names)
            self.watches_arrays |= isinstance(value, Tensor | np.ndarray)
            is_function = isinstance(value, FunctionType) and node.scopes
            if package_of(value) in _OUTSIDE:
                self.problem = self.problem or f"{label} depends on the world outside"
            elif is_function and (calls := global_names(value.__code__)[0] & _OUTSIDE_BUILTINS - {*value.__globals__}):
                self.problem = self.problem or f"{value.__qualname__} calls {min(calls)}"
            elif node.kind is PLAIN_OBJECT and not (node.scopes or _is_known(value)):
                self.problem = self.problem or f"{label} holds state that cannot be seen"


class _RunCode(Walker):
    """Of the user's functions, it looks only into those that ran."""

    def __init__(self, ran: set[CodeType], names: Iterable[str] | None = None) -> None:
        super().__init__((), names)
        self._ran = ran

    def is_own(self, code: Any) -> bool:
        return code.__code__ in self._ran if isinstance(code, FunctionType) else package_of(code) not in _KNOWN_PACKAGES

    def ignored_attributes(self, value: Any) -> Collection[str]:
        if isinstance(value, nn.Module):
            return _TORCHS_OWN
        return vars(value) if isinstance(value, gymnasium.Space) else ()


def _is_known(value: Any) -> bool:
    """An object with no attributes may keep its state in native code."""
    return package_of(value) in _KNOWN_PACKAGES or hasattr(value, "__dict__") or hasattr(value, "__slots__")


def _guards_of(label: str, value: Any, node: Node, names: Collection[str] | None) -> Iterator[Guard]:
    for scope in node.scopes:
        # A library's object may fill a cache of its own.
        may_gain = scope.kind == "attribute" and is_library_code(type(value))
        if scope.values or not may_gain:
            yield scope.owner or label, scope.watch(() if may_gain else names)
    if node.kind.write and not node.kind.is_native:
        read, items = node.kind.read, node.kind.read(value)
        yield label, (lambda: differ(read(value), items)) if items else value.__len__
    elif fingerprint := _fingerprint_of(value, node):
        expected = fingerprint()
        yield label, lambda: fingerprint() != expected


def _fingerprint_of(value: Any, node: Node) -> Callable[[], Any] | None:
    if isinstance(value, Tensor):
        # A write through `.data` leaves the version as it is. Where torch has no version, no two answers are equal.
        is_compared = value.is_cpu and not value.is_sparse and value.numel() <= _LARGEST_COMPARED_TENSOR
        copy = value.detach().clone() if is_compared else None
        return lambda: (getattr(value, "_version", object()), copy is None or torch.equal(value, copy))
    if isinstance(value, np.ndarray):
        stride = 1 + value.size // _MOST_COMPARED_NUMBERS
        return value.tobytes if stride == 1 else lambda: value.flat[::stride].tobytes()
    if node.kind.is_native and not isinstance(value, LRU_CACHE):
        return lambda: Digests(Walker()).of(node.kind.read(value))
    return None


def _first_change(guards: list[Guard]) -> str | None:
    for label, changes in guards:
        if changed := changes():
            return f"{label}.{changed[0]} changes" if isinstance(changed, list) else f"{label} changes"
    return None


@contextlib.contextmanager
def _calls_shown_to(on_call: Callable[[FrameType], None]) -> Iterator[None]:
    """Leaves out imports, and what the garbage collector runs, such as an old env's `__del__`."""
    imports: list[FrameType] = []

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            imports.clear()
        elif event == "call" and not imports:
            imports.append(frame) if frame.f_code.co_name == "_find_and_load" else on_call(frame)
        return trace if frame in imports else None

    debugger, was_collecting = sys.gettrace(), gc.isenabled()
    gc.disable()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(debugger)
        if was_collecting:
            gc.enable()


def _is_users(frame: FrameType) -> bool:
    """Code that Python writes itself, such as a dataclass's `__init__`, has no file."""
    code = frame.f_code
    if code.co_filename == "<string>" and (code.co_name.startswith("__") or "__spec__" not in frame.f_globals):
        return False
    return is_users_file(code.co_filename)
