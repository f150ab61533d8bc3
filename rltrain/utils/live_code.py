"""What tells apart the classes and functions of a script or a notebook, which have no module of their own."""

import contextlib
import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_CONSTANT = (int, float, str, bytes, tuple, frozenset, type(None))


def bound_values(factory: Any) -> str:
    """A partial's arguments, the constants in a closure, or a lambda's own. Empty if it has none."""
    if isinstance(factory, functools.partial):
        return _text([getattr(factory.func, "__qualname__", ""), factory.args, factory.keywords])
    if not isinstance(factory, FunctionType):
        return ""
    values = [value for value in inspect.getclosurevars(factory).nonlocals.values() if isinstance(value, _CONSTANT)]
    if factory.__name__ == "<lambda>":
        values += [factory.__code__.co_names, factory.__code__.co_consts, factory.__defaults__]
        # From Python 3.14 on, small integers are not among the constants.
        values += [step.arg for step in dis.get_instructions(factory) if step.opname == "LOAD_SMALL_INT"]
    return _text(values) if values else ""


def own_code(thing: Any) -> str:
    """Its code, with that of the classes and functions, and the constants, which it uses from its own module."""
    texts, waiting = [], [getattr(thing, "func", thing)]
    seen: list[Any] = []
    module = getattr(waiting[0], "__module__", None)
    while waiting:
        item = waiting.pop()
        item = getattr(item, "__func__", getattr(item, "fget", item))
        if getattr(item, "__module__", None) != module or any(item is other for other in seen):
            continue
        seen.append(item)
        if isinstance(item, type):
            data = {name: value for name, value in vars(item).items() if not name.startswith("__")}
            texts.append(_text({name: value for name, value in data.items() if isinstance(value, _CONSTANT)}))
            waiting += [*item.__bases__, *vars(item).values()]
        elif isinstance(item := inspect.unwrap(item), FunctionType):
            with contextlib.suppress(OSError):
                texts.append(inspect.getsource(item))
            used = {name: item.__globals__[name] for name in _names(item.__code__) if name in item.__globals__}
            texts.append(_text({name: value for name, value in used.items() if _is_setting(name, value)}))
            waiting += used.values()
    return "\n".join(texts)


def _is_setting(name: str, value: Any) -> bool:
    """A global in lower case may be a counter, or the seed that a script loops over."""
    return isinstance(value, _CONSTANT) and name.isupper()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _text(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))
