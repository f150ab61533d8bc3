"""What each type of object holds besides its attributes, and how to put that back."""

import array
import contextvars
import functools
import gc
import inspect
import io
import operator
import random
import sys
import tempfile
import types
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
LRU_CACHE = type(functools.cache(abs))

# Their objects differ from one process to the next, and hold nothing that a result depends on.
_INFRASTRUCTURE = {
    *("logging", "loguru", "structlog", "absl", "rich", "tqdm", "tensorboard", "tensorboardX", "wandb", "mlflow"),
    *("os", "threading", "multiprocessing", "concurrent", "asyncio", "subprocess", "socket", "tempfile"),
}
# Their objects have caches among their attributes, and pickle faithfully.
_READ_AS_PICKLED = {"numpy", "pandas", "jax", "jaxlib"}


class Kind(NamedTuple):
    read: Callable[[Any], list[Any]] = lambda _: []
    write: Callable[[Any, list[Any]], object] | None = None
    is_native: bool = False
    """Whether `read` gives a copy of state that native code keeps. Otherwise it gives the objects that are held."""
    has_attributes: bool = False


PLAIN_OBJECT = Kind(has_attributes=True)


def is_same(value: Any, other: Any) -> bool:
    """A number or a string that is replaced by an equal one has not changed."""
    is_constant = type(value) in SCALARS or isinstance(value, np.generic)
    return value is other or (is_constant and type(value) is type(other) and bool(value == other))


def differ(now: list[Any], before: list[Any]) -> bool:
    return len(now) != len(before) or not (all(map(operator.is_, now, before)) or all(map(is_same, now, before)))


def _write_dict(mapping: dict[Any, Any], items: list[Any]) -> None:
    mapping.clear()
    # A `Counter`'s `update` would count the pairs.
    for key, value in zip(items, items[len(items) // 2 :], strict=False):
        mapping[key] = value


def _write_items(container: Any, items: list[Any]) -> None:
    if isinstance(container, set | deque):
        container.clear()
    else:
        del container[:]
    (container.update if isinstance(container, set) else container.extend)(items)


def _fields(*names: str) -> Kind:
    return Kind(lambda value: [getattr(value, name, None) for name in names])


def _native(read: Callable[[Any], Any], write: Callable[[Any, Any], object] | None = None) -> Kind:
    return Kind(lambda value: [read(value)], write and (lambda value, state: write(value, *state)), is_native=True)


def _generator_state(generator: Any) -> list[Any]:
    # The referents include the iterators of the loops that it is in. Reading `f_locals` adds one, so that comes first.
    frame = generator.gi_frame
    return [frame.f_lasti, dict(frame.f_locals), *gc.get_referents(generator)] if frame else []


def _file_position(file: io.IOBase) -> int | None:
    """A file that is only read is a cursor into data. One that is written is a log."""
    return file.tell() if not file.closed and not file.writable() and file.seekable() else None


def _pickled(value: Any) -> Any:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            reduced = value.__reduce_ex__(4)
    except TypeError:
        if hasattr(value, "__next__"):
            raise
        return getattr(value, "__dict__", None)
    # After the callable, its arguments and the state come iterators over any items.
    return reduced if isinstance(reduced, str) else [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


_KINDS: list[tuple[Any, Kind]] = [
    (dict, Kind(lambda mapping: [*mapping, *mapping.values()], _write_dict, has_attributes=True)),
    (list | set | deque | array.array, Kind(list, _write_items, has_attributes=True)),
    (tuple | frozenset, Kind(list, has_attributes=True)),
    (bytearray, _native(bytes, _write_items)),
    (np.ndarray, Kind(lambda values: values.ravel().tolist() if values.dtype.hasobject else [])),
    (np.generic | np.dtype | int | float | str | bytes | range | slice, Kind(lambda constant: [repr(constant)])),
    (np.random.Generator, _fields("bit_generator")),
    (np.random.BitGenerator, _native(lambda bits: bits.state, lambda bits, state: setattr(bits, "state", state))),
    (np.random.RandomState, _native(lambda rng: rng.get_state(legacy=False), np.random.RandomState.set_state)),
    (random.SystemRandom, Kind()),
    (random.Random, _native(random.Random.getstate, random.Random.setstate)),
    (types.MethodType | classmethod | staticmethod, _fields("__func__", "__self__")),
    (types.BuiltinFunctionType | types.MethodWrapperType, _fields("__name__", "__self__")),
    (property, _fields("fget", "fset")),
    (functools.partial, _fields("func", "args", "keywords")),
    # Only the garbage collector is shown a cache's keys and results.
    (LRU_CACHE, _native(gc.get_referents)._replace(has_attributes=True)),
    (types.GeneratorType, _native(_generator_state)),
    (types.MappingProxyType | types.CellType, Kind(gc.get_referents)),
    (types.SimpleNamespace, PLAIN_OBJECT),
    (weakref.ref, Kind(lambda reference: [reference()])),
    (contextvars.ContextVar, _native(lambda variable: variable.get(None))),
    (PurePath, Kind(lambda path: [] if path.name.startswith(tempfile.gettempprefix()) else [path.name])),
    (io.StringIO | io.BytesIO, _native(_pickled)),
    (io.IOBase, _native(_file_position)),
]


@functools.cache
def kind_of(cls: type[Any]) -> Kind:
    """The numbers in an array or a tensor are left to the caller, since they may be too many to copy."""
    module, package, kinds = str(cls.__module__), str(cls.__module__).partition(".")[0], list(_KINDS)
    if torch := sys.modules.get("torch"):
        kinds.append((torch.Generator, _native(torch.Generator.get_state, torch.Generator.set_state)))
        kinds.append((torch.Tensor, Kind()))
    if kind := next((kind for classes, kind in kinds if issubclass(cls, classes)), None):
        return kind
    if module == "multiprocessing.sharedctypes":
        return _native(lambda shared: bytes(shared.get_obj()))
    if module == "_thread":
        return _fields("__dict__")
    if package in _INFRASTRUCTURE or "tensorboard" in module:
        return Kind()
    has_attributes = bool(cls.__dictoffset__ or getattr(cls, "__slots__", None))
    is_written_in_python = has_attributes and inspect.getattr_static(cls, "__new__") is vars(object)["__new__"]
    is_standard_or_iterator = package in sys.stdlib_module_names or hasattr(cls, "__next__")
    is_read_as_pickled = package in _READ_AS_PICKLED or cls.__name__ == "MjModel"
    if is_read_as_pickled or (is_standard_or_iterator and not is_written_in_python):
        return _native(_pickled)
    return PLAIN_OBJECT


def is_tensor(value: Any) -> bool:
    """This does not import torch, which an env's worker does without."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
