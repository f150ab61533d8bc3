"""Compatibility shims for envs and wrappers that were written for other trainers."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rltrain.utils.imports import signature


class _EqualToInt(type):
    """Serialisers such as xmlrpc and PyYAML look up a value's exact type in a table. This makes them find `int`."""

    # NumPy looks the type up at each conversion, so these are built-in functions, which cost far less than Python's.
    __eq__: Any = staticmethod((int,).__contains__)
    __hash__: Any = staticmethod(hash(int).__index__)


class DiscreteAction(int, metaclass=_EqualToInt):
    """An `int` that also has the attributes of a NumPy integer, such as `.item()`. Envs expect one or the other."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # NumPy would take a subclass for int64, and so turn `float32 * action` into float64.
        plain = (int(value) if isinstance(value, DiscreteAction) else value for value in inputs)
        return getattr(ufunc, method)(*plain, **options)


def _numpy_attribute(name: str) -> property:
    return property(lambda action: getattr(np.int64(action), name))


for _name in dir(np.int64):
    if not (_name.startswith("_") or hasattr(int, _name)):
        setattr(DiscreteAction, _name, _numpy_attribute(_name))

discrete_action = functools.cache(DiscreteAction)


def allow_short_reset(layer: Any) -> None:
    """Gymnasium's wrappers pass `seed` and `options` on, though the `reset` beneath them may lack either."""
    reset, taken = layer.reset, signature(layer.reset).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    if not (takes_any or {"seed", "options"} <= taken.keys()):
        names = set(taken)
        layer.reset = lambda **keywords: reset(**{name: value for name, value in keywords.items() if name in names})


def apply_wrapper(wrapper: Callable[..., Any], env: Any) -> Any:
    """A config has no tuples, so a `functools.partial` that rejects its lists is tried again with tuples."""
    try:
        return wrapper(env)
    except (AssertionError, TypeError):
        tuples = {name: tuple(value) for name, value in getattr(wrapper, "keywords", {}).items() if type(value) is list}
        if not tuples:
            raise
    return wrapper(env, **tuples)
