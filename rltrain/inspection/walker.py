"""What a value leads to: its items, its attributes, and for a user's code, the variables that the code uses."""

import contextlib
import dis
import functools
import importlib.util
import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, Literal, NamedTuple

from rltrain.inspection.contents import PLAIN_OBJECT, SCALARS, Kind, is_same, kind_of
from rltrain.inspection.source import is_installed
from rltrain.utils.users_code import is_library_code, is_users_file

ABSENT = object()


class Scope(NamedTuple):
    """Named variables with one owner."""

    kind: Literal["attribute", "closure", "class", "global"]
    owner: str
    live: Any
    """A mapping that always shows all of the owner's variables. `assign` changes one."""
    values: dict[str, Any]
    """Those that the walk follows, as they were when it met them."""
    cls: type | None = None
    """A class's namespace is read-only, and is changed through the class."""

    def assign(self, name: str, value: Any) -> None:
        if self.kind == "class":
            delattr(self.cls, name) if value is ABSENT else setattr(self.cls, name, value)
        else:
            self.live.__delitem__(name) if value is ABSENT else self.live.__setitem__(name, value)

    def watch(self, names: Collection[str] | None) -> Callable[[], list[str]]:
        """A quick function that lists the `values` that have changed, and any new variable that is among `names`."""
        live, known, keys, values = self.live, set(self.live), list(self.values), list(self.values.values())

        def changes() -> list[str]:
            if len(live) == len(known) and all(map(operator.is_, map(live.get, keys), values)):
                return []
            new = [name for name in live.keys() - known if name[:2] != "__" and (names is None or name in names)]
            return new + [name for name in keys if not is_same(live.get(name, ABSENT), self.values[name])]

        return changes


class Node(NamedTuple):
    kind: Kind
    items: list[Any]
    scopes: list[Scope]


class Walker:
    """It looks into every object, but only into the user's own functions, classes and modules.

    Those are the packages that define the `objects`, and any code that is not installed. Other packages have caches
    and counters that no result depends on.
    """

    read_libraries: Collection[str] = ()
    """Packages whose methods are read too, only for the attribute names that they use."""

    def __init__(self, objects: Iterable[Any] = (), names: Iterable[str] | None = None) -> None:
        """With `names`, it follows only the attributes that are among them or are named by code that it has met."""
        self.follows_all_attributes, self.names = names is None, {*(names or ()), "__wrapped__"}
        self._whole_modules: set[ModuleType] = set()
        code = (part for thing in objects for part in (thing, *type(thing).__mro__) if not is_library_code(part))
        self._packages = {package_of(part) for part in code} - {"", *sys.stdlib_module_names} | {"__main__"}
        self._is_own_module = functools.cache(self._is_own_module_named)
        self._is_class_read: Callable[[Any], bool] = functools.cache(self._is_read)

    def is_own(self, code: type | FunctionType | ModuleType) -> bool:
        return self._is_own_module(module_of(code))

    def ignored_attributes(self, value: Any) -> Collection[str]:
        return ()

    def walk(self, roots: Iterable[tuple[str, Any]], seen: dict[int, Any]) -> Iterator[tuple[str, Any, Node]]:
        """Each object that is not in `seen`, with its label. The caller may change its node to steer the walk."""
        waiting = deque(roots)
        while waiting:
            label, value = waiting.popleft()
            if type(value) in SCALARS or id(value) in seen:
                continue
            # Holding the value keeps its id from being reused.
            seen[id(value)] = value
            yield label, value, (node := self.open(value))
            if not SCALARS.issuperset(map(type, node.items)):
                waiting += zip(itertools.repeat(label), node.items)
            for scope in node.scopes:
                waiting += [(f"{scope.owner or label}.{name}", held) for name, held in scope.values.items()]

    def open(self, value: Any) -> Node:
        """No property or `__getattr__` of the user's is run."""
        cls: Any = type(value)
        if cls is FunctionType:
            return self._open_function(value)
        if issubclass(cls, type):
            return self._open_class(value)
        if issubclass(cls, ModuleType):
            return self._open_module(value)
        kind, is_read = kind_of(cls), self._is_class_read(cls)
        node = Node(kind, ([] if kind.is_native else kind.read(value)) + [cls] * is_read, [])
        if kind is PLAIN_OBJECT and not is_read and cls.__dictoffset__ and "__wrapped__" in vars(value):
            # A library's decorator, such as Numba's, keeps caches beside the function.
            node.items.append(value.__wrapped__)
        elif kind.has_attributes or is_read:
            namespaces = [vars(value)] if cls.__dictoffset__ else []
            if slots := _slots_of(cls):
                namespaces.append(_Fields({name: (slot, value) for name, slot in slots}))
            node.scopes.extend(_scope("attribute", "", live, self._followed(live, value)) for live in namespaces)
        return node

    def _followed(self, live: Mapping[str, Any], owner: Any) -> Collection[str]:
        names = set(live) if self.follows_all_attributes else self.names.intersection(live)
        return names.difference(self.ignored_attributes(owner))

    def _open_function(self, function: FunctionType) -> Node:
        code, namespace = function.__code__, function.__globals__
        if self._is_read(function):
            self.names |= attribute_names(code)
        if not self.is_own(function):
            return Node(Kind(), [code.co_qualname, getattr(function, "__wrapped__", None)], [])
        used, whole, imported = global_names(code)
        if "globals" in used or {"sys", "modules"} <= attribute_names(code):
            used = {name for name in namespace if not name.startswith("__")}
        self._whole_modules |= {namespace[name] for name in whole if isinstance(namespace.get(name), ModuleType)}
        items: list[Any] = [code.co_qualname, function.__defaults__, function.__kwdefaults__, vars(function)]
        for name in imported:
            with contextlib.suppress(ImportError):
                full_name = importlib.util.resolve_name(name, namespace.get("__package__"))
                items += [sys.modules.get(full_name), sys.modules.get(full_name.partition(".")[0])]
        scopes = [_scope("global", module_of(function), namespace, used & namespace.keys())]
        if function.__closure__:
            cells = zip(code.co_freevars, function.__closure__, strict=True)
            closure = _Fields({name: (CellType.cell_contents, cell) for name, cell in cells})
            scopes.append(_scope("closure", code.co_qualname, closure, closure))
        return Node(Kind(), items, scopes)

    def _open_class(self, cls: type) -> Node:
        if not self._is_read(cls):
            return Node(Kind(), [cls.__qualname__], [])
        live = vars(cls)
        values = {name: live[name] for name in sorted(self._followed(live, cls)) if not _is_internal(name, live[name])}
        items = [cls.__qualname__, *cls.__bases__, type(cls)]
        if not self.is_own(cls):
            return Node(Kind(), [*items, *values.values()], [])
        return Node(Kind(), items, [Scope("class", cls.__name__, live, values, cls)])

    def _open_module(self, module: ModuleType) -> Node:
        if not self.is_own(module):
            return Node(Kind(), [module.__name__], [])
        live = vars(module)
        names = list(live) if module in self._whole_modules else self.names.intersection(live)
        public = [name for name in names if not name.startswith("__")]
        return Node(Kind(), [module.__name__], [_scope("global", module.__name__, live, public)])

    def _is_read(self, code: type | FunctionType) -> bool:
        return self.is_own(code) or package_of(code) in self.read_libraries

    def _is_own_module_named(self, name: str) -> bool:
        package, module = name.partition(".")[0], sys.modules.get(name)
        if package in self._packages or module is None:
            return package in self._packages or package not in sys.modules
        place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
        return place is not None and is_users_file(place) and not is_installed(Path(place))


def module_of(thing: Any) -> str:
    """Where a module, a class or a function was written. For any other object, where its class was."""
    if type(thing) is FunctionType:
        return str(thing.__globals__.get("__name__", ""))
    if isinstance(thing, ModuleType):
        return thing.__name__
    return str((thing if isinstance(thing, type) else type(thing)).__module__)


def package_of(thing: Any) -> str:
    return module_of(thing).partition(".")[0]


@functools.cache
def attribute_names(code: CodeType) -> set[str]:
    """Any name that the code may look up on an object. Strings count, since `getattr` takes them."""
    names = set(code.co_names)
    for constant in code.co_consts:
        for item in constant if isinstance(constant, tuple | frozenset) else [constant]:
            if isinstance(item, CodeType):
                names |= attribute_names(item)
            elif isinstance(item, str) and " " not in item:
                names.update(item.split("."))
    return names


@functools.cache
def instructions(code: CodeType) -> list[tuple[str, Any]]:
    """With those of nested functions and comprehensions. Comments and docstrings do not change them."""
    found = []
    for step in dis.get_instructions(code):
        found += instructions(step.argval) if isinstance(step.argval, CodeType) else [(step.opname, step.argval)]
    return [step for step in found if step[0] != "EXTENDED_ARG"]


@functools.cache
def global_names(code: CodeType) -> tuple[set[str], set[str], list[str]]:
    """The globals that it uses; those that it passes on whole, as in `getattr(module, name)`; and what it imports."""
    steps = instructions(code)
    used = {name for operation, name in steps if operation.endswith(("_GLOBAL", "LOAD_NAME"))}
    whole = {
        name
        for (operation, name), (use, attribute) in itertools.pairwise(steps)
        if operation == "LOAD_GLOBAL" and (not use.endswith(("_ATTR", "_METHOD")) or attribute == "__dict__")
    }
    # An import's level is loaded two instructions before it.
    pairs = zip(steps, steps[2:], strict=False)
    return used, whole, ["." * level + name for (_, level), (operation, name) in pairs if operation == "IMPORT_NAME"]


def _scope(kind: Any, owner: str, live: Any, names: Iterable[str]) -> Scope:
    return Scope(kind, owner, live, {name: live[name] for name in sorted(names, key=str)})


def _is_internal(name: str, value: Any) -> bool:
    """Python, `abc` and `enum` keep their own records in a class."""
    is_reserved = name.startswith("_abc_") or (name.startswith("_") and name.endswith("_"))
    return is_reserved and (not callable(value) or "annotate" in name)


@functools.cache
def _slots_of(cls: Any) -> list[tuple[str, Any]]:
    members = (pair for base in cls.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return [(name, slot) for name, slot in members if isinstance(slot, MemberDescriptorType)]


class _Fields(Mapping[str, Any]):
    """Slots or a closure's cells as a namespace. Each is given as a descriptor and the object that it applies to."""

    def __init__(self, fields: dict[str, tuple[Any, Any]]) -> None:
        self._fields = fields

    def __getitem__(self, name: str) -> Any:
        descriptor, holder = self._fields[name]
        try:
            return descriptor.__get__(holder)
        except (AttributeError, ValueError):
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._fields[name][0].__set__(self._fields[name][1], value)

    def __delitem__(self, name: str) -> None:
        self._fields[name][0].__delete__(self._fields[name][1])

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._fields if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
