"""Starts a local Ray, or joins a cluster."""

import atexit
import contextlib
import logging
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rltrain.distributed.shipping import shipping
from rltrain.distributed.worker import REAL_HOME, USERS_FOLDER
from rltrain.system.files import HOME_VARIABLE
from rltrain.utils.errors import SettingError, describe
from rltrain.utils.imports import keep_ray_local
from rltrain.utils.trees import Tree

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 5.0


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
    with shipping(configs) as runtime_env:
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
