"""Starts a local Ray, or joins a cluster and ships the user's modules to it; and sets up each of Ray's workers."""

import atexit
import contextlib
import importlib.util
import json
import logging
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rltrain.system.files import HOME_VARIABLE, link_or_copy
from rltrain.utils.errors import RltrainError, SettingError, describe
from rltrain.utils.imports import keep_ray_local, search_current_folder
from rltrain.utils.trees import Tree, leaves

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 5.0
REAL_HOME, USERS_FOLDER = "RLTRAIN_REAL_HOME", "RLTRAIN_USERS_FOLDER"


def connect(key: str, address: str | None, configs: Tree) -> None:
    """The connection lasts as long as the process, so a sweep's jobs share it. `key` names the address."""
    import ray

    if ray.is_initialized():
        return
    log.info("%s", f"Joining Ray at {address}." if address else "Starting Ray on this machine.")
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if address:
            _join(address, configs, options)
        else:
            keep_ray_local()
            with _home_with_a_cluster_file():
                ray.init("local", include_dashboard=False, **options)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise SettingError(key, f"Ray could not be reached: {describe(error)}") from None
    finally:
        # Ray's own handler would exit with nothing saved.
        signal.signal(signal.SIGTERM, on_sigterm)


def _join(address: str, configs: Tree, options: dict[str, Any]) -> None:
    import ray
    from ray._private.services import get_ray_address_from_environment

    try:
        head = get_ray_address_from_environment(address, None) if address == "auto" else address
    except ConnectionError:
        raise ConnectionError("no Ray node runs on this machine. Start one with `ray start`.") from None
    # Ray itself would keep trying for a quarter of an hour, deaf to Ctrl-C. A dead head leaves its address behind.
    if (parts := urlsplit(f"//{head.rpartition('//')[2]}")).port:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    with _shipping(configs) as runtime_env:
        ray.init(address, runtime_env=runtime_env | {"env_vars": {USERS_FOLDER: os.getcwd()}}, **options)


@contextlib.contextmanager
def _home_with_a_cluster_file() -> Iterator[None]:
    """With no such file, a starting Ray asks cloud metadata addresses where it is, even with usage statistics off."""
    home = Path(tempfile.mkdtemp(prefix="rltrain-ray-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_bytes(b"{}\n")
    os.environ.update({REAL_HOME: str(Path.home()), HOME_VARIABLE: str(home)})
    try:
        yield
    finally:
        os.environ[HOME_VARIABLE] = os.environ.pop(REAL_HOME)


@contextlib.contextmanager
def _shipping(configs: Tree) -> Iterator[dict[str, Any]]:
    """A `runtime_env` that gives the cluster's workers the user's modules."""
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


def enter_worker() -> None:
    if REAL_HOME in os.environ:
        os.environ[HOME_VARIABLE] = os.environ.pop(REAL_HOME)
    # On a node that has the user's folder, relative paths start from it. Shipped modules still come first.
    with contextlib.suppress(OSError):
        os.chdir(os.environ.get(USERS_FOLDER, "."))
    search_current_folder()


def last_line(error: Exception) -> str:
    """Ray's long messages end with the cause."""
    return textwrap.shorten(str(error).strip().splitlines()[-1], 200)
