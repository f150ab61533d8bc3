"""Starts a local Ray or joins a cluster, and gives its workers the user's modules."""

import atexit
import contextlib
import importlib.util
import logging
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rltrain.errors import SettingError, describe
from rltrain.imports import search_current_folder
from rltrain.trees import Tree, leaves

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 5.0
_REAL_HOME = "RLTRAIN_REAL_HOME"


def keep_local() -> None:
    """For a Ray on loopback. Ray reads these when it is imported, which a user's module may do."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")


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
            # Ray itself would keep trying for a quarter of an hour, deaf to Ctrl-C.
            if (head := urlsplit(f"//{address.rpartition('//')[2]}")).port:
                socket.create_connection((head.hostname, head.port), _CONNECT_SECONDS).close()
            ray.init(address, runtime_env={"py_modules": _local_modules(configs)}, **options)
        else:
            keep_local()
            with _home_with_a_cluster_file():
                ray.init("local", include_dashboard=False, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise SettingError(key, f"Ray could not be reached: {describe(error)}") from None
    finally:
        # Ray's own handler would exit with nothing saved.
        signal.signal(signal.SIGTERM, on_sigterm)


def enter_worker() -> None:
    if _REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ.pop(_REAL_HOME)
    search_current_folder()


def last_line(error: Exception) -> str:
    """Where Ray's long messages give the cause."""
    return str(error).strip().splitlines()[-1][:300]


def _local_modules(configs: Tree) -> list[str]:
    """The current folder's files and packages; and its plain folders that were imported or that a config names."""
    here = Path.cwd()
    named = {match[1] for value in leaves(configs) if (match := re.match(r"(\w+)[.:]\w", str(value)))}
    folders = [
        path for path in here.iterdir() if path.name in {*named, *sys.modules} or (path / "__init__.py").exists()
    ]
    return sorted(str(path) for path in (*here.glob("*.py"), *folders) if _is_what_its_name_imports(path))


def _is_what_its_name_imports(path: Path) -> bool:
    """Ray puts what it ships first on the path, where a stray `random.py` would break its workers."""
    is_candidate = path.stem.isidentifier() and path.stem not in ("rltrain", "__main__")
    spec = is_candidate and importlib.util.find_spec(path.stem)
    return bool(spec and str(path) in (spec.origin, *(spec.submodule_search_locations or ())))


@contextlib.contextmanager
def _home_with_a_cluster_file() -> Iterator[None]:
    """With no such file, a starting Ray asks cloud metadata addresses where it is, even with usage statistics off."""
    home = Path(tempfile.mkdtemp(prefix="rltrain-ray-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update({_REAL_HOME: str(Path.home()), "HOME": str(home)})
    try:
        yield
    finally:
        os.environ["HOME"] = os.environ.pop(_REAL_HOME)
