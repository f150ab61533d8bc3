"""The names that a function's code uses, which tell what it can reach beyond its arguments."""

import dis
import functools
import importlib.util
import sys
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any


@dataclass(frozen=True)
class CodeNames:
    globals: frozenset[str]
    imports: frozenset[str]
    """The modules that it imports as it runs. A relative name keeps its dots."""
    attributes: frozenset[str]
    """Any name that it may look up on an object. Strings count, since `getattr` takes them."""


@functools.cache
def names_in(code: CodeType) -> CodeNames:
    """Nested functions and comprehensions are included."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    global_names = {each.argval for each in instructions if each.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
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
            attributes |= inner.attributes
        for text in constant if isinstance(constant, tuple | frozenset) else [constant]:
            if isinstance(text, str) and text.isidentifier():
                attributes.add(text)
    return CodeNames(frozenset(global_names), frozenset(imports), frozenset(attributes))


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


def closure_of(function: FunctionType) -> list[Any]:
    """The values in its closure. An empty cell gives `None`."""
    return [cell_value(cell) for cell in function.__closure__ or ()]


def cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
