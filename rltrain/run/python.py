"""`rltrain.train`: one run, from a script or a notebook."""

import contextlib
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from rltrain.config.arguments import config_flags, quoted, tidy
from rltrain.config.hydra_app import run_hydra
from rltrain.inspection.script import bound_values
from rltrain.run.job import JobFailedError, run_single
from rltrain.storage.folder import RunFolder
from rltrain.system import stopwatch
from rltrain.system.signals import SIGNAL, Stopped
from rltrain.utils.errors import RltrainError, SettingError
from rltrain.utils.imports import LIVE_OBJECTS, LIVE_PREFIX, search_current_folder
from rltrain.utils.seeding import globals_state, restore_globals
from rltrain.utils.users_code import hash_of

if TYPE_CHECKING:
    from rltrain.policy.loading import Policy


@dataclass(frozen=True)
class Run:
    dir: Path
    summary: dict[str, Any]
    """What `summary.json` holds."""
    policy: "Policy"


def train(*overrides: str, env: str | Callable[..., Any] | None = None, run_dir: str | Path | None = None) -> Run:
    """Trains as the command does with the same `overrides`, or goes on with the run in `run_dir`.

    `env` is an id, a class or a factory. A refusal or a failure raises, and Ctrl-C saves the run before it does.
    """
    if not all(isinstance(word, str) for word in overrides):
        raise RltrainError('Each override is text of its own, as in rltrain.train("agent=ppo", "seed=1", env=MyEnv).')
    stopwatch.restart()
    folders = []

    def task(composed: DictConfig) -> float:
        folders.append(Path(HydraConfig.get().runtime.output_dir))
        return run_single(composed, words, "script")

    with _process_left_as_found():
        search_current_folder()
        words = [*overrides] + ([] if env is None else [f"env.id={quoted(_id_of(env))}"])
        words = tidy(words + ([] if run_dir is None else [f"hydra.run.dir={quoted(str(Path(run_dir).expanduser()))}"]))
        if {word for word in words if word.startswith("-")} - set(config_flags(words)):
            raise RltrainError("rltrain.train() makes one run, and its only flags are --config-dir and --config-name.")
        try:
            run_hydra(words, task)
        except JobFailedError as failure:
            raise failure.__cause__ or failure from None
        except Stopped as stop:
            raise (KeyboardInterrupt() if stop.status == 128 + signal.SIGINT else SystemExit(stop.status)) from None
        from rltrain.policy.loading import load_policy

        return Run(folders[0], RunFolder(folders[0]).summary(), load_policy(folders[0]))


def _id_of(env: Any) -> str:
    if isinstance(env, str):
        return env
    if not callable(env):
        raise SettingError("env", "must be an id, a class or a factory. For one instance, pass `lambda: env`.")
    module, name = getattr(env, "__module__", ""), getattr(env, "__qualname__", type(env).__name__)
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is env:
        return f"{module}:{name}"
    name = f"{LIVE_PREFIX}:{name.rpartition('.')[2].strip('<>')}"
    # Many envs go by the name `lambda` or `partial`, or are closures of one function.
    if bound := bound_values(env):
        name += f"_{hash_of(bound.encode())[:6]}"
    LIVE_OBJECTS[name] = env
    return name


@contextlib.contextmanager
def _process_left_as_found() -> Iterator[None]:
    import torch

    logger = logging.getLogger("rltrain")
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.callback(restore_globals, globals_state())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(logger.setLevel, logger.level)
        undo.callback(vars(logger).update, handlers=list(logger.handlers), propagate=logger.propagate)
        undo.callback(LIVE_OBJECTS.clear)
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, SIGNAL, signal.getsignal(SIGNAL))
        yield
