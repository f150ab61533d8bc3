"""Allows what envs written for other trainers are used to."""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np

from rltrain.utils.fingerprint import is_library_code
from rltrain.utils.imports import signature

_ONLY_NUMPYS = set(dir(np.int64)) - set(dir(int))


class DiscreteAction(int):
    """An `int` that also has what a NumPy integer has, such as `.item()`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(np.int64(self), name)


def action_type(layers: list[Any]) -> type[int]:
    """A plain `int`, which any serialiser takes, unless the env's code asks an action for more, as in `action.item()`."""
    classes = [base for layer in layers for base in type(layer).__mro__ if not is_library_code(base)]
    holders = {*classes, *(sys.modules[base.__module__] for base in classes if base.__module__ in sys.modules)}
    functions = (value for holder in holders for value in vars(holder).values() if inspect.isfunction(value))
    return DiscreteAction if any(_uses_a_numpy_action(function.__code__) for function in functions) else int


@functools.cache
def _uses_a_numpy_action(code: CodeType) -> bool:
    if _ONLY_NUMPYS.isdisjoint(code.co_names):
        return False
    names = {"a", "u", *(name for name in code.co_varnames if "act" in name)}
    names.update(code.co_varnames[1:2] if code.co_name == "step" else ())
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(
        (name.argval[-1] if isinstance(name.argval, tuple) else name.argval) in names and use.argval in _ONLY_NUMPYS
        for name, use in pairs
        if "FAST" in name.opname and use.opcode in dis.hasname
    )


def allow_short_resets(layers: list[Any]) -> None:
    """Gymnasium's wrappers pass `seed` and `options` on, though a `reset` beneath them may lack either."""
    for layer in layers:
        taken = signature(layer.reset).parameters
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
