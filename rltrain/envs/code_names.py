"""Which code is an env's own, and the names that it uses, which tell what it can reach beyond its arguments."""

import dis
import functools
import importlib.util
import itertools
import sys
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from rltrain.utils.fingerprint import is_library_code
from rltrain.utils.users_code import is_users_file


class EnvCode:
    """The packages that define an env's layers, and any code that is not installed.

    Other installed packages are left out, since they have caches and counters that no episode depends on.
    """

    def __init__(self, layers: list[Any]) -> None:
        classes = (base for layer in layers for base in type(layer).__mro__ if not is_library_code(base))
        self._packages = {base.__module__.partition(".")[0] for base in classes} | {"__main__"}
        self.includes = functools.cache(self._includes)

    def _includes(self, module_name: str) -> bool:
        package = str(module_name).partition(".")[0]
        if package in self._packages:
            return True
        if (module := sys.modules.get(module_name)) is None:
            return package not in sys.modules
        place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
        return place is not None and is_users_file(place) and "-packages" not in place


@dataclass(frozen=True)
class CodeNames:
    globals: frozenset[str]
    passed_whole: frozenset[str]
    """The globals that it uses other than to look up a fixed attribute, as `getattr(module, name)` does."""
    imports: frozenset[str]
    """The modules that it imports as it runs. A relative name keeps its dots."""
    attributes: frozenset[str]
    """Any name that it may look up on an object. Strings count, since `getattr` takes them."""


@functools.cache
def names_in(code: CodeType) -> CodeNames:
    """Nested functions and comprehensions are included."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    global_names = {each.argval for each in instructions if each.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    passed_whole = {
        each.argval
        for each, use in itertools.pairwise(instructions)
        if each.opname == "LOAD_GLOBAL" and (not use.opname.endswith(("_ATTR", "_METHOD")) or use.argval == "__dict__")
    }
    # An import's level is loaded two instructions before it.
    imports = {
        "." * level.argval + each.argval
        for level, each in zip(instructions, instructions[2:], strict=False)
        if each.opname == "IMPORT_NAME"
    }
    attributes = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            global_names, imports = global_names | inner.globals, imports | inner.imports
            attributes, passed_whole = attributes | inner.attributes, passed_whole | inner.passed_whole
        for text in constant if isinstance(constant, tuple | frozenset) else [constant]:
            if isinstance(text, str) and text.isidentifier():
                attributes.add(text)
    return CodeNames(*map(frozenset, (global_names, passed_whole, imports, attributes)))


def globals_used(function: FunctionType) -> dict[str, Any]:
    """Code that calls `globals()` or reads `sys.modules` may use any global of its module."""
    names, namespace = names_in(function.__code__), function.__globals__
    uses_any = "globals" in names.globals or {"sys", "modules"} <= names.attributes
    used = [name for name in namespace if not name.startswith("__")] if uses_any else names.globals
    return {name: namespace[name] for name in sorted(used) if name in namespace}


def modules_imported(function: FunctionType) -> list[ModuleType]:
    """Those that its body imports, and their packages, as far as they have been imported."""
    package, found = function.__globals__.get("__package__"), []
    for name in sorted(names_in(function.__code__).imports):
        if package or not name.startswith("."):
            full_name = importlib.util.resolve_name(name, package)
            found += [sys.modules.get(full_name), sys.modules.get(full_name.partition(".")[0])]
    return [module for module in found if module]


def cell_value(cell: CellType, if_empty: Any = None) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return if_empty
