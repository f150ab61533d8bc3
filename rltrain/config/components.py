"""A `_target_` node as a frozen value, which can be checked against its constructor and built."""

import contextlib
import enum
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType, SimpleNamespace
from typing import Any, Self, get_args

from rltrain.config.secrets import is_reference, value_of
from rltrain.utils.errors import RltrainError, SettingError, describe, suggest
from rltrain.utils.imports import locate, signature
from rltrain.utils.settings import check
from rltrain.utils.trees import TreePath, map_text


def frozen(value: Any) -> Any:
    """A copy that is read-only at every depth, with tuples for lists."""
    if isinstance(value, Mapping):
        return MappingProxyType({name: frozen(item) for name, item in value.items()})
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def thawed(value: Any) -> Any:
    """A copy made of plain dicts and lists."""
    if isinstance(value, Component):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {name: thawed(item) for name, item in value.items()}
    return [thawed(item) for item in value] if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Component:
    """A class or function that users may replace, with its arguments. `key` is its place in the config."""

    key: str
    target: str
    arguments: Mapping[str, Any]

    @classmethod
    def from_dict(cls, key: str, node: Any) -> Self:
        """Imports nothing."""
        if not isinstance(node, Mapping) or not isinstance(node.get("_target_"), str):
            is_option = isinstance(node, str) and "." not in key
            hint = f" To pick an option in a file, add `- override /{key}: {node}` to its defaults." * is_option
            raise SettingError(key, f"must be a section with a _target_, not {node!r}.{hint}")
        arguments = frozen({name: value for name, value in node.items() if name != "_target_"})
        # Hydra knows only the dotted form.
        return cls(key, node["_target_"].replace(":", "."), arguments)

    def to_dict(self) -> dict[str, Any]:
        return {"_target_": self.target, **thawed(self.arguments)}

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_dict, (self.key, self.to_dict())

    @property
    def cls(self) -> Any:
        """The target itself, imported."""
        if not callable(target := locate(f"{self.key}._target_", self.target)):
            raise SettingError(f"{self.key}._target_", f"{self.target} is not a class.")
        return target

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2]

    @property
    def is_built_in(self) -> bool:
        return self.target.startswith("rltrain.")

    @property
    def first_parameter(self) -> list[str]:
        return list(parameters_of(self.cls)[0])[:1]

    def get(self, name: str, default: Any = None) -> Any:
        return self.arguments.get(name, default)

    def updated(self, /, **arguments: Any) -> Self:
        return replace(self, arguments=frozen({**self.arguments, **thawed(arguments)}))

    def without(self, *names: str) -> Self:
        return replace(self, arguments=frozen({k: v for k, v in self.arguments.items() if k not in names}))

    def without_leftovers(self, names: Collection[str], typed_keys: Collection[str] = ()) -> Self:
        """Drops the built-in class's settings, `names`, where a user's class has no use for them and none was typed."""
        if self.is_built_in:
            return self
        parameters, _ = parameters_of(self.cls)
        untyped = (name for name in names if f"{self.key}.{name}" not in typed_keys or self.get(name) is None)
        return self.without(*(name for name in untyped if _has_no_use_for(parameters.get(name), self.get(name))))

    def checked(
        self, supplied: Collection[str] = (), undecided: Mapping[str, Any] = {}, unchecked: Collection[str] = ()
    ) -> Self:
        """Refuses unknown, missing and bad arguments, and returns the others in their clean form.

        `supplied` are the arguments that rltrain passes itself. `undecided` has, for each full key that is resolved
        later, the value that stands in until then. `unchecked` are left to the caller.
        """
        target = self.cls
        parameters, _ = parameters_of(target)
        names = [name for name in self.arguments if not _is_directive(name)]
        check_names(self.key, self.target, target, names, supplied, unchecked)
        # A user's class may accept more than its annotations say, so a mismatch is refused only for ours and for agents.
        modules = (base.__module__ for base in getattr(target, "__mro__", ()))
        is_strict = self.is_built_in or any(name.startswith(("rltrain.agents", "rltrain.learning")) for name in modules)
        cleaned = {}
        for name in names:
            key, value = f"{self.key}.{name}", thawed(self.arguments[name])
            if name in parameters and name not in unchecked and undecided.get(key, ...) != value:
                cleaned[name] = _clean_value(key, value, parameters[name].annotation, is_strict, undecided)
        return self.updated(**cleaned)

    def factory(self) -> Callable[..., Any]:
        """The constructor with its arguments filled in. Of further keywords, it passes on those that the class takes."""
        parameters, takes_any = parameters_of(self.cls)
        with self.naming_errors():
            node = map_text(functools.partial(_for_hydra, self.key), self.to_dict())
            # Hydra is slow, and has nothing to do for arguments that are plain data.
            plain = {k: v for k, v in node.items() if not (_is_directive(k) or "_target_" in repr(v))}
            rest = {k: v for k, v in node.items() if k not in plain}
            constructor = functools.partial(self._instantiated(rest), **plain)

        def construct(*positional: Any, **offered: Any) -> Any:
            with self.naming_errors():
                return constructor(*positional, **{k: v for k, v in offered.items() if takes_any or k in parameters})

        return construct

    def _instantiated(self, node: dict[str, Any]) -> Any:
        """One of rltrain's own classes with nothing nested in it needs no Hydra, which is slow to import."""
        if node.keys() == {"_target_"} and str(getattr(self.cls, "__module__", "")).startswith("rltrain."):
            return self.cls
        from hydra.utils import instantiate

        return instantiate(node, _partial_=True, _convert_="all")

    def build(self, *positional: Any, **offered: Any) -> Any:
        return self.factory()(*positional, **offered)

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Makes a failure name the config key that led to it."""
        try:
            yield
        except SettingError as error:
            if "." in error.key:
                raise
            # A constructor knows only its argument's name.
            raise SettingError(f"{self.key}.{error.key}", error.problem) from None
        except (RltrainError, OSError):
            raise
        except Exception as error:
            from hydra.errors import InstantiationException

            cause = error.__cause__ if isinstance(error, InstantiationException) and error.__cause__ else error
            raise SettingError(f"{self.key}._target_", f"building {self.target} failed: {describe(cause)}") from error


def _for_hydra(key: str, path: TreePath, text: str) -> Any:
    """Hydra would take a `${` in a password for an interpolation, so such text passes through it in a box."""
    value = value_of(".".join(map(str, (key, *path))), text) if is_reference(text) else text
    return {"_target_": f"{__name__}._unbox", "box": SimpleNamespace(value=value)} if "${" in text else text


def _unbox(box: SimpleNamespace) -> Any:
    return box.value


def _is_directive(name: str) -> bool:
    return str(name).startswith("_") and name.endswith("_")


def check_names(
    key: str, owner: str, target: Any, names: Collection[str], supplied: Collection[str] = (), own: Collection[str] = ()
) -> None:
    """Refuses a name that `target` does not take, unless it is rltrain's `own`, and an argument that is missing."""
    parameters, takes_any = parameters_of(target)
    for name in names:
        if name in supplied:
            raise SettingError(f"{key}.{name}", "is not a setting: rltrain supplies it.")
        if not (name in parameters or name in own or takes_any):
            known = [known for known in parameters if known not in supplied]
            hint = suggest(str(name), known) or f" It takes: {', '.join(known) or 'nothing'}."
            raise SettingError(f"{key}.{name}", f"{owner} has no such setting.{hint}")
    for name, parameter in parameters.items():
        if parameter.default is inspect.Parameter.empty and name not in names and name not in supplied:
            cure = f"To turn it off, write {key}.{name}=null." if type(None) in get_args(parameter.annotation) else ""
            raise SettingError(f"{key}.{name}", f"{owner} needs it. {cure or f'Add +{key}.{name}=VALUE.'}")


def parameters_of(target: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters, and whether it takes any other keyword too."""
    try:
        everything = signature(target).parameters
    except ValueError:
        # Some built-in types have no signature.
        return {}, True
    named = {name: p for name, p in everything.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return named, any(p.kind is p.VAR_KEYWORD for p in everything.values())


def is_subclass(target: Any, base: type) -> bool:
    """A `_target_` may also be a function."""
    return isinstance(target, type) and issubclass(target, base)


def _clean_value(key: str, value: Any, annotation: Any, is_strict: bool, undecided: Mapping[str, Any]) -> Any:
    if isinstance(value, dict) and "_target_" in value:
        nested = Component.from_dict(key, value)
        return (nested if nested.get("_partial_") else nested.checked(undecided=undecided)).to_dict()
    if is_reference(value):
        # A variable holds text, which has to be decoded where a number is wanted.
        text = value_of(key, value)
        wanted = _clean_value(key, text, annotation, is_strict, {}) if isinstance(text, str) else None
        return f"${{oc.decode:{value}}}" if isinstance(wanted, int | float) else value
    try:
        cleaned = check(key, value, annotation)
    except SettingError:
        if is_strict:
            raise
        return value
    return cleaned.value if isinstance(cleaned, enum.Enum) else cleaned


def _has_no_use_for(parameter: inspect.Parameter | None, value: Any) -> bool:
    """Whether the class lacks the parameter, or has a default of its own for a value that was left open."""
    if parameter is None or parameter.default is inspect.Parameter.empty:
        return parameter is None
    return value is None or (value == "auto" and parameter.default is not None)
