"""Finds users' classes by name, and tells a missing module from one whose own import fails."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from rltrain.utils.collector import frozen_afterwards
from rltrain.utils.errors import SettingError, describe, suggest

LIVE_PREFIX = "python"
LIVE_OBJECTS: dict[str, Any] = {}
"""What `rltrain.train` was given that cannot be imported, under the name that it has in the config."""

_EXTRA_MODULES = {
    "atari": ["ale_py"],
    "box2d": ["Box2D"],
    "joblib": ["joblib", "hydra_plugins", "hydra_plugins.hydra_joblib_launcher"],
    "minari": ["minari", "h5py"],
    "minatar": ["minatar"],
    "mlflow": ["mlflow"],
    "mujoco": ["mujoco"],
    "onnx": ["onnx", "onnxscript", "onnxruntime"],
    "optuna": ["optuna"],
    "pettingzoo": ["pettingzoo"],
    "ray": ["ray"],
    "submitit": ["submitit", "hydra_plugins", "hydra_plugins.hydra_submitit_launcher"],
    "tables": ["duckdb"],
    "video": ["pygame"],
    "wandb": ["wandb"],
    "weiss": ["weiss_sim"],
}
# These have no wheels for later versions.
_NEWEST_PYTHON = {"box2d": (3, 13), "weiss": (3, 12)}


def require_extra(extra: str, key: str, subject: str) -> None:
    if not all(map(importlib.util.find_spec, _EXTRA_MODULES[extra])):
        command = install_command(f"rltrain[{extra}]")
        newest = _NEWEST_PYTHON.get(extra)
        limit = f", and Python 3.{newest[1]} or older" if newest and sys.version_info[:2] > newest else ""
        raise SettingError(key, f"{subject} needs the {extra} extra{limit}. Run: {command}")


def install_command(requirement: str) -> str:
    """It names this Python's own pip, which takes an extra's list from the package that is installed."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f'{python} -m pip install "{requirement}"'


def load_libraries(*names: str) -> None:
    """Imports these modules, and hides their many permanent objects from the garbage collector, which saves a second."""
    if "torch" in sys.modules:
        # Another program has called rltrain, or users' code has run, and its objects must stay collectable.
        return
    with frozen_afterwards(), _quick_getmodule():
        for name in names:
            importlib.import_module(name)


@contextlib.contextmanager
def _quick_getmodule() -> Iterator[None]:
    """torch notes where it defines each operator. To find a frame's module, `inspect` resolves the path of every module."""
    search = inspect.getmodule

    def getmodule(thing: Any, *others: Any, **options: Any) -> ModuleType | None:
        named = sys.modules.get(thing.f_globals.get("__name__", "")) if inspect.isframe(thing) else None
        return named or search(thing, *others, **options)

    inspect.getmodule = getmodule  # type: ignore[assignment]
    try:
        yield
    finally:
        inspect.getmodule = search


def keep_ray_local() -> None:
    """Keeps a Ray on loopback. Ray reads these variables when it is imported, which a user's module may do."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")


def search_current_folder() -> None:
    """Searched last, so that a stray `random.py` cannot shadow what rltrain itself imports."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


@contextlib.contextmanager
def bare_argv() -> Iterator[None]:
    """A user's module or env may run argparse, which would reject rltrain's own arguments."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        # Another thread's context may end later, and must not put back the list that this one made.
        if len(arguments) > 1:
            sys.argv = arguments


def import_module(key: str, name: str) -> ModuleType:
    try:
        with bare_argv():
            return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            nearby = suggest(name, (file.stem for file in Path().glob("*.py")))
            problem = f"there is no module {name} in the current folder or installed.{nearby}"
        else:
            problem = f"importing {name} failed: {describe(error)}"
        raise SettingError(key, problem) from error


def signature(function: Any) -> inspect.Signature:
    """`inspect.signature` for users' code, whose annotations may name what is imported only for type checkers."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    else:
        return inspect.signature(function)


def is_in_script(target: str) -> bool:
    """Whether a script or a notebook defines it, so that it cannot be imported."""
    return target.startswith(("__main__", f"{LIVE_PREFIX}:"))


def locate(key: str, name: str) -> Any:
    """The object called `module.Name` or `module:Name`."""
    if name in LIVE_OBJECTS:
        return LIVE_OBJECTS[name]
    if name.startswith(f"{LIVE_PREFIX}:"):
        raise SettingError(key, f"{name} was given to rltrain.train(). Call that again, or name an importable env.id.")
    parts = name.replace(":", ".").split(".")
    if len(parts) < 2 or not all(parts):
        raise SettingError(key, f"must have the form module.Name, not {name!r}.")
    found: Any = import_module(key, parts[0])
    for depth, part in enumerate(parts[1:], 1):
        owner = ".".join(parts[:depth])
        if hasattr(found, part):
            found = getattr(found, part)
        elif hasattr(found, "__path__") and depth + 1 < len(parts):
            found = import_module(key, f"{owner}.{part}")
        elif owner == "__main__":
            raise SettingError(
                key, f"{part} was defined in a script or a notebook. Define it here too, or move it to a module."
            )
        else:
            raise SettingError(key, f"{owner} has no {part}.{suggest(part, dir(found))}")
    return found
