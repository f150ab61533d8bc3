"""What each kind of Python object holds, including what it keeps outside its attributes."""

import contextlib
import contextvars
import functools
import gc
import io
import marshal
import random
import sys
import tempfile
import types
import warnings
import weakref
from collections import deque
from pathlib import PurePath
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.randomness import EpisodeGenerator

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
LRU_CACHE = type(functools.cache(abs))

# These differ from one process to the next, and hold nothing that an episode depends on.
_PLUMBING = (
    *("logging", "loguru", "structlog", "absl", "rich", "tqdm", "tensorboard", "tensorboardX", "wandb", "mlflow"),
    *("os", "threading", "multiprocessing", "concurrent", "asyncio", "subprocess", "socket", "tempfile"),
)
# Their objects keep their state in native code, or have caches among their attributes. They pickle faithfully.
_READ_AS_PICKLED = sys.stdlib_module_names | {"numpy", "pandas", "jax", "jaxlib"}
_CHUNK = 2**20


def contents_of(value: Any, hasher: Any, is_envs_own: bool) -> list[Any]:
    """The objects that `value` holds. Bulk data goes straight into `hasher`. Raises if its state cannot be read."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if isinstance(value, dict):
        return [*_bulk(list(value), hasher), *_bulk(list(value.values()), hasher), *own_attributes(value).items()]
    if isinstance(value, list | tuple | deque):
        return [*_bulk(list(value), hasher), getattr(value, "maxlen", None), *own_attributes(value).items()]
    if isinstance(value, np.ndarray):
        return _array_contents(value, hasher)
    if isinstance(value, np.generic | int | float | str | bytes | bytearray):
        return [repr(value)]
    if isinstance(value, gym.Space):
        # A generator that each episode's seed replaces carries nothing to the next episode.
        state = vars(value) | {"_np_random": None} if isinstance(value._np_random, EpisodeGenerator) else vars(value)
        return [state]
    if is_envs_own:
        return [own_attributes(value), *([value.getstate()] if isinstance(value, random.Random) else [])]
    if (held := _held_natively(value)) is not None:
        return held
    if package in _PLUMBING or "tensorboard" in kind.__module__:
        return []
    is_iterator = hasattr(kind, "__next__")
    if package in _READ_AS_PICKLED or kind.__name__ == "MjModel" or (is_iterator and not own_attributes(value)):
        try:
            return _pickled(value)
        except TypeError:
            if is_iterator:
                raise
    return [own_attributes(value)]


def own_attributes(value: Any) -> dict[str, Any]:
    """Those in its `__dict__` and its slots. No property or `__getattr__` is run."""
    found: dict[str, Any] = {}
    for name, slot in slots_of(type(value)):
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found | vars(value) if type(value).__dictoffset__ else found


@functools.cache
def slots_of(kind: type) -> list[tuple[str, Any]]:
    members = (pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return [(name, slot) for name, slot in members if isinstance(slot, types.MemberDescriptorType)]


def _bulk(items: list[Any], hasher: Any) -> list[Any]:
    if not SCALARS.issuperset(map(type, items)):
        return [len(items), *items]
    # Later versions of the format tell equal strings apart by their identity.
    hasher.update(marshal.dumps(items, 2))
    return []


def _array_contents(array: np.ndarray[Any, Any], hasher: Any) -> list[Any]:
    if array.dtype.hasobject:
        return [array.tolist()]
    # A read-only file may be larger than memory, and the env cannot have changed it.
    if not (isinstance(array, np.memmap) and array.mode == "r" and array.size > _CHUNK):
        plain = np.asarray(array)
        flat = plain.reshape(-1) if plain.flags.c_contiguous else plain.flat
        for start in range(0, array.size, _CHUNK):
            hasher.update(flat[start : start + _CHUNK].tobytes())
    return [array.shape, array.dtype.str, getattr(array, "mask", None)]


def _held_natively(value: Any) -> list[Any] | None:
    """`None` for a type that needs no special reading."""
    torch = sys.modules.get("torch")
    # A checkpoint saves the global generators by itself.
    if value is random._inst or value is np.random.mtrand._rand or (torch and value is torch.default_generator):
        return []
    if torch and isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense()
        return [(dense.double() if dense.is_floating_point() else dense.resolve_conj()).numpy()]
    if torch and isinstance(value, torch.Generator):
        return [value.get_state()]
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state, getattr(value.bit_generator.seed_seq, "n_children_spawned", None)]
    if isinstance(value, np.random.RandomState):
        return [value.get_state(legacy=False)]
    if isinstance(value, random.SystemRandom):
        return []
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
        return [value.__name__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, LRU_CACHE):
        # Only the garbage collector is shown a cache's keys and results. Its counts of hits are not among them.
        return gc.get_referents(value)
    if isinstance(value, types.GeneratorType):
        # The referents have the iterators of the loops that it is in. Reading `f_locals` adds one, so that comes first.
        frame = value.gi_frame
        return [frame.f_lasti, dict(frame.f_locals), *gc.get_referents(value)] if frame else []
    if isinstance(value, types.MappingProxyType):
        return [dict(value)]
    if isinstance(value, types.CellType):
        return gc.get_referents(value)
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, contextvars.ContextVar):
        return [value.get(None)]
    if isinstance(value, PurePath):
        return [] if value.name.startswith(tempfile.gettempprefix()) else [value.name]
    if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
        # A file that is only read is a cursor into data. One that is written is a log.
        is_cursor = not value.closed and not value.writable() and value.seekable()
        return [value.tell()] if is_cursor else []
    if type(value).__module__ == "multiprocessing.sharedctypes":
        return [bytes(value.get_obj())]
    if type(value).__module__ == "_thread":
        return [getattr(value, "__dict__", None)]
    # A decorator's result, such as `staticmethod`'s or Numba's.
    if isinstance(value, classmethod | staticmethod) or (callable(value) and "__wrapped__" in own_attributes(value)):
        return [value.__wrapped__]
    return None


def _pickled(value: Any) -> list[Any]:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        reduced = value.__reduce_ex__(4)
    # After the callable, its arguments and the state come iterators over any items.
    return [reduced] if isinstance(reduced, str) else [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
