"""Starts a local Ray or joins a cluster, and gives its workers the user's modules."""

import atexit
import contextlib
import logging
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rltrain.errors import SettingError, describe
from rltrain.imports import search_current_folder

log = logging.getLogger(__name__)

_REAL_HOME = "RLTRAIN_REAL_HOME"


def connect(key: str, address: str | None) -> None:
    """The connection lasts as long as the process, so a sweep's jobs share it. `key` names the address."""
    if not address:
        # The second keeps a local Ray on loopback. Ray reads it when it is imported.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "warning")
    import ray

    if ray.is_initialized():
        return
    log.info("%s", f"Joining Ray at {address}." if address else "Starting Ray on this machine.")
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if address:
            ray.init(address, runtime_env={"py_modules": _local_modules()}, **options)
        else:
            with _home_with_a_cluster_file():
                ray.init("local", include_dashboard=False, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SettingError(key, f"Ray could not be reached: {describe(error)}") from None
    finally:
        # Ray's own handler would exit with nothing saved.
        signal.signal(signal.SIGTERM, on_sigterm)


def enter_worker() -> None:
    if _REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ.pop(_REAL_HOME)
    search_current_folder()


def _local_modules() -> list[str]:
    """The current folder's files and packages, and any folder of it that was imported as a namespace."""
    here = Path.cwd()
    imported = {Path(path) for name, module in list(sys.modules.items()) if "." not in name for path in _paths(module)}
    packages = {file.parent for file in here.glob("*/__init__.py")} | {path for path in imported if path.parent == here}
    return sorted(str(path) for path in (*here.glob("*.py"), *packages) if path.name != "rltrain")


def _paths(module: object) -> list[str]:
    return list(getattr(module, "__dict__", {}).get("__path__") or [])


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
