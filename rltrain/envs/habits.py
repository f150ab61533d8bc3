"""Allows what envs written for other trainers are used to."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np


class DiscreteAction(int):
    """An `int` that also has what a NumPy integer has, such as `.item()`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(np.int64(self), name)


def allow_short_resets(layers: list[Any]) -> None:
    """Gymnasium's wrappers pass `seed` and `options` on, though a `reset` beneath them may lack either."""
    for layer in layers:
        taken = inspect.signature(layer.reset).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
        if not (takes_any or {"seed", "options"} <= taken.keys()):
            layer.reset = _passing_only(layer.reset, set(taken))


def wrapped(wrapper: Any, env: Any) -> Any:
    """A config has lists alone, and some wrappers insist on tuples. `wrapper` may be a `functools.partial`."""
    try:
        return wrapper(env)
    except (AssertionError, TypeError):
        tuples = {name: tuple(value) for name, value in getattr(wrapper, "keywords", {}).items() if type(value) is list}
        if not tuples:
            raise
    return wrapper(env, **tuples)


def _passing_only(reset: Callable[..., Any], names: set[str]) -> Callable[..., Any]:
    return lambda **keywords: reset(**{name: value for name, value in keywords.items() if name in names})
