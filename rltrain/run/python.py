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

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import open_dict, read_write

from rltrain.config.arguments import quoted, tidy
from rltrain.config.hydra_errors import HYDRA_ERRORS, explain
from rltrain.run.composing import rltrains_hydra
from rltrain.run.job import JobFailedError
from rltrain.run.single import run_composed
from rltrain.storage.folder import RunFolder
from rltrain.system.signals import Stopped
from rltrain.system.watchdog import SIGNAL
from rltrain.utils.errors import RltrainError, SettingError
from rltrain.utils.imports import LIVE_OBJECTS, LIVE_PREFIX, search_current_folder
from rltrain.utils.live_code import bound_values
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
    words = [*overrides]
    if not all(isinstance(word, str) for word in words):
        raise RltrainError('Each override is text of its own, as in rltrain.train("agent=ppo", "seed=1", env=MyEnv).')
    with _process_left_as_found(), rltrains_hydra():
        search_current_folder()
        words += [] if env is None else [f"env.id={quoted(_id_of(env))}"]
        words += [] if run_dir is None else [f"hydra.run.dir={quoted(str(Path(run_dir).expanduser()))}"]
        try:
            folder = _run(tidy(words))
        except HYDRA_ERRORS as error:
            raise explain(error, words) from None
        except JobFailedError as failure:
            raise failure.__cause__ or failure from None
        except Stopped as stop:
            raise (KeyboardInterrupt() if stop.status == 128 + signal.SIGINT else SystemExit(stop.status)) from None
        from rltrain.policy.loading import load_policy

        return Run(folder, RunFolder(folder).summary(), load_policy(folder))


def _run(arguments: list[str]) -> Path:
    first_flag = next((position for position, word in enumerate(arguments) if word.startswith("-")), len(arguments))
    flags = dict(zip(arguments[first_flag::2], arguments[first_flag + 1 :: 2], strict=False))
    if 2 * len(flags) != len(arguments) - first_flag or flags.keys() - {"--config-dir", "--config-name", "-cn"}:
        raise RltrainError("rltrain.train() makes one run, and its only flags are --config-dir and --config-name.")
    Plugins.instance()
    setup_globals()
    search_path = create_config_search_path("pkg://rltrain.conf")
    if "--config-dir" in flags:
        folder = Path(flags["--config-dir"]).absolute()
        search_path.prepend("command-line", f"file://{folder}", anchor=SearchPathQuery(provider="schema"))
    name = flags.get("--config-name") or flags.get("-cn") or "config"
    composed = ConfigLoaderImpl(search_path).load_configuration(name, arguments[:first_flag], RunMode.RUN)
    HydraConfig.instance().set_config(composed)
    context = HydraConfig.get()
    folder = Path(context.run.dir).absolute()
    with read_write(composed.hydra.runtime), open_dict(composed.hydra.runtime):
        composed.hydra.runtime.output_dir = str(folder)
    HydraConfig.instance().set_config(composed)
    with read_write(composed), open_dict(composed):
        del composed["hydra"]
    run_composed(composed, HydraConfig.get(), ["rltrain", *arguments], in_script=True)
    return folder


def _id_of(env: Any) -> str:
    if isinstance(env, str):
        return env
    if not callable(env):
        raise SettingError("env", "must be an id, a class or a factory. For one instance, pass `lambda: env`.")
    module, name = getattr(env, "__module__", ""), getattr(env, "__qualname__", type(env).__name__)
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is env:
        return f"{module}:{name}"
    name = f"{LIVE_PREFIX}:{name.rpartition('.')[2].strip('<>')}"
    # Many envs go by the name `lambda` or `partial`, or come from one maker of closures.
    if bound := bound_values(env):
        name += f"_{hash_of(bound.encode())[:6]}"
    LIVE_OBJECTS[name] = env
    return name


@contextlib.contextmanager
def _process_left_as_found() -> Iterator[None]:
    import torch

    logger, hydra = logging.getLogger("rltrain"), HydraConfig.instance()
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.callback(restore_globals, globals_state())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(logger.setLevel, logger.level)
        undo.callback(vars(logger).update, handlers=list(logger.handlers), propagate=logger.propagate)
        undo.callback(setattr, hydra, "cfg", hydra.cfg)
        undo.callback(LIVE_OBJECTS.clear)
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, SIGNAL, signal.getsignal(SIGNAL))
        yield
