"""Whether a traced program still does what its Python function would.

A program replays tensor operations and runs no Python. So the function's first, eager run is observed: which of a
user's code it executes, and which Python values that code can reach. Those are then checked before each replay.
"""

import contextlib
import dis
import gc
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from rltrain.backends.guards import OUTSIDE, Guard, Guards
from rltrain.utils.fingerprint import is_library_code
from rltrain.utils.seeding import globals_digest
from rltrain.utils.users_code import is_library_file, is_users_file

_OUTSIDE_BUILTINS = {"open", "input", "eval", "exec", "globals"}


class Purity:
    def __init__(self) -> None:
        self.problem: str | None = None
        """Why functions must run eagerly. Once set, it stays."""
        self.has_users_code = False
        self._guards = Guards()
        self._relevant: list[Guard] = []
        self._ran: set[types.CodeType] = set()
        self._names: set[str] = set()
        self._reads_any_attribute = False

    def holds(self) -> bool:
        if self.problem is None:
            for guard in self._relevant:
                if not guard.holds():
                    self.problem = f"{guard.place.label} {guard.problem}"
                    break
        return self.problem is None

    @contextlib.contextmanager
    def observing(self, owners: Sequence[Any]) -> Iterator[None]:
        """`owners` are the long-lived objects whose methods may run."""

        def on_call(frame: types.FrameType, *_: Any) -> None:
            if (code := frame.f_code) not in self._ran:
                self._ran.add(code)
                self._names |= _names_in(code)
                if _is_users(frame):
                    self._guard_owners(owners)
                    self._guard_frame(frame)
            if (
                frame.f_back
                and not is_library_file(code.co_filename)
                and _is_users(frame.f_back)
                and not _is_users(frame)
            ):
                # Such as `dataclasses.astuple`, which reads attributes that it does not name.
                for argument in frame.f_locals.values():
                    self._guards.expose(argument)

        if not all(is_library_code(type(owner)) for owner in owners):
            self._guard_owners(owners)
        random_state, debugger = globals_digest(), sys.gettrace()
        # What the collector runs, such as an old env's `__del__` or JAX's callbacks, is no part of the function.
        was_collecting = gc.isenabled()
        gc.disable()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(debugger)
            if was_collecting:
                gc.enable()
        if globals_digest() != random_state:
            self.problem = self.problem or "it draws random numbers from outside torch"
        self._relevant = self._guards.within_reach(None if self._reads_any_attribute else self._names)
        self.holds()

    def _guard_owners(self, owners: Sequence[Any]) -> None:
        self.has_users_code = True
        for owner in owners:
            self._guards.add_attributes(owner, self._guards.root(type(owner).__name__))

    def _guard_frame(self, frame: types.FrameType) -> None:
        code = frame.f_code
        self._reads_any_attribute |= bool({"vars", "__dict__", "getattr"} & set(code.co_names))
        for step in dis.get_instructions(code):
            is_global = step.opname.endswith("_GLOBAL")
            if is_global:
                self._guards.add_variable(
                    frame.f_globals, step.argval, self._guards.root(f"the global {step.argval}"), code
                )
            if is_global and step.argval in _OUTSIDE_BUILTINS - frame.f_globals.keys():
                self.problem = self.problem or f"{code.co_qualname} calls {step.argval}"
            if step.opname == "IMPORT_NAME":
                if step.argval.partition(".")[0] in OUTSIDE:
                    self.problem = self.problem or f"{code.co_qualname} uses {step.argval}"
                self._guards.add_contents(sys.modules.get(step.argval), self._guards.root(step.argval), code)
        # A function that was made during this very call has no state from an earlier one.
        if not any(code in outer.co_consts for outer in self._ran):
            # A frame knows its code, and not the function that holds the closure and the defaults.
            for function in gc.get_referrers(code):
                if isinstance(function, types.FunctionType):
                    self._guards.add_contents(
                        function, self._guards.root(f"a default argument or attribute of {code.co_qualname}")
                    )


def _is_users(frame: types.FrameType) -> bool:
    """Code that Python writes itself, such as a dataclass's `__init__`, has no file."""
    code = frame.f_code
    if code.co_filename == "<string>" and (code.co_name.startswith("__") or "__spec__" not in frame.f_globals):
        return False
    return is_users_file(code.co_filename)


def _names_in(code: types.CodeType) -> set[str]:
    """With its strings, which may go to `getattr`."""
    constants = [item for constant in code.co_consts for item in (constant if type(constant) is tuple else [constant])]
    return {*code.co_names, *(name for text in constants if isinstance(text, str) for name in text.split("."))}
