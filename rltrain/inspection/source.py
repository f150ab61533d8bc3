"""Finds the code that some classes or functions depend on, by reading their files. Nothing is imported."""

import ast
import contextlib
import csv
import functools
import importlib.util
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rltrain.utils.users_code import hash_of, is_users_file, short_hash

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
# With these, code can use a definition without naming it.
_DYNAMIC_LOOKUPS = {"globals", "eval", "__subclasses__", "__init_subclass__"}
_LONGEST_NAME = 10

_loaded: dict[str, tuple[Any, bytes]] = {}
"""For each imported module, its spec and its source. `importlib.reload` gives it a new spec."""


@dataclass
class Code:
    digests: dict[str, str] = field(default_factory=dict)
    """Of each definition, such as `Shop in shop.py`, and under a file's own name, of its other statements."""
    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file that contributes."""
    texts: set[str] = field(default_factory=set)
    """Its string literals, from which it may build a data file's path."""
    folders: set[Path] = field(default_factory=set)
    """Those that its files are in."""
    constants: set[tuple[str, ...]] = field(default_factory=set)
    """The module and the attributes that lead to each name which is assigned a literal."""


def reachable_code(names: Iterable[str]) -> Code:
    """`names` are `module.Name` or `module:Name`. Comments, docstrings and layout change no digest."""
    code, waiting, seen = Code(), [name.replace(":", ".") for name in names], set()
    for package in {name.partition(".")[0] for name in waiting}:
        if (file := module_file(package)) and is_installed(file):
            files = sorted(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]
            code.digests[f"the package {package}"] = short_hash([hash_of(file.read_bytes()) for file in files])
    while waiting:
        parts = waiting.pop().split(".")[:_LONGEST_NAME]
        for length in range(1, len(parts) + 1):
            module, rest = ".".join(parts[:length]), tuple(parts[length:])
            if not (file := module_file(module)) or is_installed(file):
                break
            if (module, rest) not in seen:
                seen.add((module, rest))
                waiting += _add(code, module, file, rest)
    return code


def module_file(module: str) -> Path | None:
    """A user's or an installed module's. A namespace package has an `__init__.py` that does not exist."""
    if not re.fullmatch(r"\w+(\.\w+)*", module) or module == "__main__":
        return None
    package, _, name = module.rpartition(".")
    if package:
        parent = module_file(package)
        if not parent or parent.stem != "__init__":
            return None
        file, folder = parent.with_name(f"{name}.py"), parent.with_name(name)
        return file if file.is_file() else folder / "__init__.py" if folder.is_dir() else None
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(module):
            folders = [str(Path(folder, "__init__.py")) for folder in spec.submodule_search_locations or ()]
            origin = spec.origin or next(iter(folders), "")
            return Path(origin) if origin.endswith(".py") and is_users_file(origin) else None
    return None


def is_installed(file: Path) -> bool:
    """Whether pip put it there, in a usual folder or in one that `--target` named."""
    if "site-packages" in file.parts or "dist-packages" in file.parts:
        return True
    return any(path.name in _installed_in(path.parent) for path in (file, *file.parents))


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """The files and folders here that an installed package's record lists."""
    names = set()
    with contextlib.suppress(OSError):
        for record in folder.glob("*.dist-info/RECORD"):
            names |= {row[0].partition("/")[0] for row in csv.reader(record.read_text("utf-8").splitlines()) if row}
    return names


def source_of(module: str, file: Path) -> bytes:
    """A module that is imported goes on running as it was, whatever becomes of its file."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    if spec is None or _loaded.get(module, (None,))[0] is not spec:
        _loaded[module] = spec, file.read_bytes() if file.is_file() else b""
    return _loaded[module][1]


def file_name(module: str, file: Path) -> str:
    """As it is named within its package, so that it stays the same on another machine."""
    return "/".join(file.parts[-1 - module.count(".") - (file.stem == "__init__") :])


def imports_in(tree: ast.AST, module: str, file: Path) -> Iterator[tuple[str, str, str]]:
    """For each import: the name that it binds, what that name stands for, and the module that it runs."""
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield alias.asname or top, alias.name if alias.asname else top, alias.name
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError, ValueError):
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((alias.asname or alias.name, f"{origin}.{alias.name}", origin) for alias in node.names)


@functools.lru_cache(256)
def parsed(source: bytes) -> ast.Module:
    """Empty for a file with a syntax error, which its import reports."""
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(source)
    return ast.Module([], [])


def syntax(node: Any) -> Any:
    """The tree without docstrings. Unlike `ast.dump`, it is the same in every version of Python."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        return type(node).__name__, [(name, syntax(value)) for name, value in ast.iter_fields(node) if value]
    return [syntax(item) for item in node if not _is_docstring(item)] if isinstance(node, list) else node


def _add(code: Code, module: str, file: Path, rest: tuple[str, ...]) -> Iterator[str]:
    """Adds what `module.rest` needs of this module, and yields the names that this leads to.

    With no `rest`, the module is used as a whole. If `rest` ends with an empty name, it is only imported.
    """
    source, shown = source_of(module, file), file_name(module, file)
    statements, imports = _top_level(source, module, file)
    if not rest:
        yield from (f"{module}.{name}" for name in ("", *statements, *(name for name, _, _ in imports)))
        return
    name = rest[0] if rest[-1] else ""
    key = f"{name} in {shown}" if name else shown
    targets = [target.replace("*", name) for bound, target, _ in imports if name and bound in (name, "*")]
    yield from (".".join([target, *rest[1:]]) for target in targets)
    if key in code.digests:
        return
    yield from [f"{module}."] if name else (f"{run}." for _, target, origin in imports for run in (origin, target))
    own = statements.get(name, [])
    if own or not name or any(bound == name for bound, _, _ in imports):
        code.digests[key] = short_hash([syntax(own), sorted(set(targets))])
    if own or targets:
        code.files[shown] = hash_of(source)
        code.folders.add(file.parent)
    for statement in own:
        code.constants |= {(module, *path) for path in _constants(statement)}
        yield from (target.removesuffix(".*") for _, target, _ in imports_in(statement, module, file))
        for used in _names_and_texts(statement):
            if isinstance(used, list):
                is_dynamic = _DYNAMIC_LOOKUPS & {*used} or used[:2] == ["sys", "modules"]
                yield module if is_dynamic else ".".join([module, *used])
            elif re.fullmatch(r"[\w.]+:[\w.]+", used):
                # Such as the entry point of a registered env.
                yield used.replace(":", ".")
            else:
                code.texts.add(used)


@functools.lru_cache(256)
def _top_level(source: bytes, module: str, file: Path) -> tuple[dict[str, list[ast.stmt]], list[tuple[str, str, str]]]:
    """The statements that bind each name, with those that may have any effect under ""; and the imports."""
    statements, imports = defaultdict[str, list[ast.stmt]](list), list[tuple[str, str, str]]()
    for node in parsed(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            imports += imports_in(node, module, file)
        elif isinstance(node, _DEFINITIONS):
            statements[node.name].append(node)
            if any("register" in ast.unparse(decorator).lower() for decorator in node.decorator_list):
                statements[""].append(node)
        elif isinstance(node, ast.If) and "__name__ == '__main__'" in ast.unparse(node.test):
            continue
        elif not _is_docstring(node):
            for name in _assigned(node) or [""]:
                statements[name].append(node)
    return dict(statements), imports


def _assigned(node: ast.stmt) -> list[str]:
    """The names that an assignment binds, unless it also sets an item or an attribute."""
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    parts = [part for target in targets for part in getattr(target, "elts", [target])]
    names = [part.id for part in parts if isinstance(part, ast.Name)]
    return names if len(names) == len(parts) else []


def _constants(node: ast.stmt) -> Iterator[tuple[str, ...]]:
    if isinstance(node, ast.ClassDef):
        yield from ((node.name, *path) for statement in node.body for path in _constants(statement))
    elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        with contextlib.suppress(ValueError, TypeError):
            # An empty value is usually a cache, which the code fills itself.
            if ast.literal_eval(node.value) not in (None, [], {}):
                yield from ((name,) for name in _assigned(node))


def _names_and_texts(node: ast.AST) -> Iterator[list[str] | str]:
    """Each dotted name as a list, and each string literal."""
    if isinstance(node, ast.Name | ast.Attribute) and re.fullmatch(r"\w+(\.\w+)*", dotted := ast.unparse(node)):
        yield dotted.split(".")
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not _is_docstring(node):
        if isinstance(node, ast.FunctionDef) and node.name == "__init_subclass__":
            yield [node.name]
        for child in ast.iter_child_nodes(node):
            yield from _names_and_texts(child)


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
