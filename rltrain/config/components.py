"""Checks a `_target_` node against its constructor, and builds it."""

import contextlib
import enum
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias, get_args

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from rltrain.config.secrets import for_instantiate, is_reference, value_of
from rltrain.storage.migrations import LATER_KEYS
from rltrain.utils.errors import RltrainError, SettingError, describe, suggest
from rltrain.utils.imports import locate, signature
from rltrain.utils.settings import check

Node: TypeAlias = dict[str, Any]


def target_of(key: str, node: Any) -> Any:
    if not isinstance(node, dict) or not isinstance(node.get("_target_"), str):
        is_option = isinstance(node, str) and "." not in key
        hint = f" To pick an option in a file, add `- override /{key}: {node}` to its defaults." if is_option else ""
        raise SettingError(key, f"must be a section with a _target_, not {node!r}.{hint}")
    # Hydra knows only the dotted form.
    target = locate(f"{key}._target_", node["_target_"])
    node["_target_"] = node["_target_"].replace(":", ".")
    if not callable(target):
        raise SettingError(f"{key}._target_", f"{node['_target_']} is not a class.")
    return target


def clean(
    key: str,
    node: Node,
    supplied: Collection[str] = (),
    leftovers: Collection[str] = (),
    auto_keys: Collection[str] = (),
) -> None:
    """Refuses unknown, missing and bad settings, and puts the others in their clean form.

    `supplied` names the arguments that rltrain passes itself. `leftovers` are settings of the built-in
    class that a user's class replaced, which are dropped if that class does without them. `auto_keys` are
    full keys that may still be `auto`.
    """
    target = target_of(key, node)
    parameters, takes_any = _parameters(target)
    is_ours = node["_target_"].startswith("rltrain.")
    for name in [name for name in node if not (str(name).startswith("_") and name.endswith("_"))]:
        full_key = f"{key}.{name}"
        is_leftover = name in leftovers or LATER_KEYS.get(full_key, ...) == node[name]
        if not is_ours and is_leftover and _does_without(parameters.get(name), node[name]):
            del node[name]
        elif name in supplied:
            raise SettingError(full_key, "is not a setting: rltrain supplies it.")
        elif full_key in auto_keys and node[name] == "auto":
            continue
        elif name in parameters:
            is_strict = is_ours or _extends_ours(target)
            node[name] = _clean_value(full_key, node[name], parameters[name].annotation, is_strict, auto_keys)
        elif not takes_any:
            known = [known for known in parameters if known not in supplied]
            hint = suggest(str(name), known) or f" It takes: {', '.join(known) or 'nothing'}."
            raise SettingError(full_key, f"{node['_target_']} has no such setting.{hint}")
    for name, parameter in parameters.items():
        if parameter.default is inspect.Parameter.empty and name not in node and name not in supplied:
            cure = f"To turn it off, write {key}.{name}=null." if type(None) in get_args(parameter.annotation) else ""
            raise SettingError(f"{key}.{name}", f"{node['_target_']} needs it. {cure or f'Add +{key}.{name}=VALUE.'}")


def factory(key: str, node: Node) -> Callable[..., Any]:
    """The node's constructor with its settings filled in. It passes on the keywords that the class takes."""
    parameters, takes_any = _parameters(target_of(key, node))
    with naming(key, node):
        constructor = instantiate(for_instantiate(key, node), _partial_=True, _convert_="all")

    def construct(*positional: Any, **offered: Any) -> Any:
        with naming(key, node):
            taken = {name: value for name, value in offered.items() if takes_any or name in parameters}
            return constructor(*positional, **taken)

    return construct


@contextlib.contextmanager
def naming(key: str, node: Node) -> Iterator[None]:
    """Makes a failure name the config key that led to it."""
    try:
        yield
    except SettingError as error:
        if "." in error.key:
            raise
        raise SettingError(f"{key}.{error.key}", error.problem) from None
    except (RltrainError, OSError):
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) and error.__cause__ else error
        raise SettingError(f"{key}._target_", f"building {node['_target_']} failed: {describe(cause)}") from error


def first_parameter(target: Any) -> list[str]:
    return list(_parameters(target)[0])[:1]


def _clean_value(key: str, value: Any, annotation: Any, is_strict: bool, auto_keys: Collection[str]) -> Any:
    if isinstance(value, dict) and "_target_" in value:
        if not value.get("_partial_"):
            clean(key, value, auto_keys=auto_keys)
        return value
    if is_reference(value):
        text = value_of(key, value)
        is_number = isinstance(text, str) and isinstance(
            _clean_value(key, text, annotation, is_strict, ()), int | float
        )
        return f"${{oc.decode:{value}}}" if is_number else value
    try:
        cleaned = check(key, value, annotation)
    except SettingError:
        # A user's annotations may be looser than they look.
        if is_strict:
            raise
        return value
    return cleaned.value if isinstance(cleaned, enum.Enum) else cleaned


def _does_without(parameter: inspect.Parameter | None, value: Any) -> bool:
    if parameter is None or parameter.default is inspect.Parameter.empty:
        return parameter is None
    return value is None or (value == "auto" and parameter.default is not None)


def is_subclass(target: Any, base: type) -> bool:
    """A `_target_` may also be a function."""
    return isinstance(target, type) and issubclass(target, base)


def forwards_to(target: Any, base: type) -> bool:
    """Whether it is a subclass that takes any keyword, and so looks as if it got all of its base's settings."""
    return is_subclass(target, base) and _parameters(target)[1]


def _extends_ours(target: Any) -> bool:
    return any(
        base.__module__.startswith(("rltrain.agents", "rltrain.learning")) for base in getattr(target, "__mro__", ())
    )


def _parameters(target: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    everything = signature(target).parameters
    named = {name: p for name, p in everything.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return named, any(p.kind is p.VAR_KEYWORD for p in everything.values())
