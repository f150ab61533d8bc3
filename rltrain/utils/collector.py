"""Keeps the libraries' permanent objects from the garbage collector, which would visit them again and again."""

import atexit
import contextlib
import gc
import inspect
import io
import sys
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from types import GeneratorType

_libraries = {"google"}
"""The packages that were frozen, and that of TensorBoard's protobuf. None relies on a finalizer to save anything."""


@contextlib.contextmanager
def frozen_afterwards() -> Iterator[None]:
    """For imports, before any of the users' code has run."""
    gc.disable()
    try:
        yield
        gc.freeze()
        atexit.unregister(_unfreeze_for_finalizers)
        atexit.register(_unfreeze_for_finalizers)
        _libraries.update(set(map(_package, list(sys.modules))) - sys.stdlib_module_names)
    finally:
        gc.enable()


def _unfreeze_for_finalizers() -> None:
    """Runs after the handlers that users' code has registered.

    A frozen object, such as a cache, may be the last to refer to a user's class, and so to a file that was never closed.
    Only a full collection would flush that file. It takes a second, so it is left out if nothing has a finalizer.
    """
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    pending = (thing for thing in objects if type(thing) in kinds)
    # The collector does not list most objects of native code, such as a simulator with a file of its own.
    known = _libraries | sys.stdlib_module_names
    others = (module for name, module in list(sys.modules.items()) if _package(name) not in known)
    if any(map(_needs_finalizing, pending)) or any(map(_is_native, others)):
        gc.unfreeze()


def _needs_finalizing(thing: object) -> bool:
    if isinstance(thing, GeneratorType):
        return thing.gi_frame is not None and _package(thing.gi_frame.f_globals.get("__name__")) not in _libraries
    if isinstance(thing, io.FileIO | io.BufferedIOBase | io.TextIOBase):
        # A wrapper that was detached from its file raises.
        with contextlib.suppress(ValueError):
            return not thing.closed
    return _package(type(thing).__module__) not in _libraries


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_native(module: object) -> bool:
    # Asking a lazy module for an attribute could import it.
    file = inspect.getattr_static(module, "__file__", None)
    return isinstance(file, str) and file.endswith(tuple(EXTENSION_SUFFIXES))
