"""Gives a cluster's workers the user's modules."""

import contextlib
import importlib.util
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rltrain.distributed.worker import last_line
from rltrain.system.files import link_or_copy
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import Tree, leaves


@contextlib.contextmanager
def shipping(configs: Tree) -> Iterator[dict[str, Any]]:
    """The `runtime_env` to join a cluster with."""
    from ray.exceptions import RuntimeEnvSetupError

    # `ray job submit --working-dir` has shipped the folder, and Ray refuses a second.
    if "working_dir" in json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {}):
        yield {}
        return
    # An env's levels or weights are often ignored by git.
    os.environ["RAY_RUNTIME_ENV_IGNORE_GITIGNORE"] = "1"
    modules = _local_modules(configs)
    # Ray identifies a shipped folder by its contents and would miss a renamed package, so all go in one folder.
    with tempfile.TemporaryDirectory() as folder:
        for path in (*modules, *Path.cwd().glob(".rayignore")):
            link_or_copy(path, Path(folder, path.name))
        try:
            # Hidden files, such as .env, often hold secrets.
            yield {"working_dir": folder, "excludes": [".?*"]}
        except RuntimeEnvSetupError as error:
            # Ray goes on to advise .gitignore, which is turned off above.
            cause = last_line(error).partition(" To exclude")[0]
            raise RltrainError(
                f"Ray could not ship {', '.join(sorted(module.name for module in modules))}. "
                f"List what the nodes do not need in ./.rayignore. {cause}"
            ) from None


def _local_modules(configs: Tree) -> list[Path]:
    """The current folder's files and packages; and its plain folders that were imported or that a config names."""
    here = Path.cwd()
    named = {match[1] for value in leaves(configs) if (match := re.match(r"(\w+)[.:]\w", str(value)))}
    folders = [
        path for path in here.iterdir() if path.name in {*named, *sys.modules} or (path / "__init__.py").exists()
    ]
    return [path for path in (*here.glob("*.py"), *folders) if _is_what_its_name_imports(path)]


def _is_what_its_name_imports(path: Path) -> bool:
    """Ray puts what it ships first on the path, where a stray `random.py` would break its workers."""
    is_candidate = path.stem.isidentifier() and path.stem not in ("rltrain", "__main__")
    spec = is_candidate and importlib.util.find_spec(path.stem)
    return bool(spec and str(path) in (spec.origin, *(spec.submodule_search_locations or ())))
