"""Runs Hydra, for the command and for `rltrain.train` alike. No other file uses Hydra's internals."""

import argparse
import contextlib
import functools
import re
import secrets
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import hydra
from hydra._internal import config_loader_impl, utils
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.plugins.config_source import ConfigSource
from hydra.types import TaskFunction
from hydra.utils import instantiate
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf

from rltrain.config.arguments import HYDRA_ERRORS, check_grid, config_flags, explain
from rltrain.utils.overrides import typed_values
from rltrain.utils.trees import walk

_read_header, _read_mode = ConfigSource._get_header_dict, Hydra.get_mode
_build_plugin, build_launcher = Plugins._instantiate, Plugins.instantiate_launcher


def run_hydra(arguments: list[str], task: TaskFunction, **plugins: Callable[..., Any]) -> None:
    """Composes a config and calls `task` with it, or starts a sweeper. Afterwards Hydra is as it was found.

    `plugins` may have a function that builds a sweep's `launcher` or its `sweeper`. With none, there is no sweep.
    """

    class Parser(argparse.ArgumentParser):
        def parse_args(self, *_: Any, **__: Any) -> Any:
            self.prog = "rltrain"
            return super().parse_args(arguments)

        def _check_help(self, action: argparse.Action) -> None:
            """Python 3.14 checks each help text here, and that of Hydra's `--shell-completion` is not a string."""

    # Hydra composes the whole config an extra time to read `hydra.mode`, which no built-in file sets.
    may_set_mode = config_flags(arguments) or {"hydra.mode", "hydra.searchpath"} & typed_values(arguments).keys()
    replacements = [
        (utils, "argparse", SimpleNamespace(**vars(argparse) | {"ArgumentParser": Parser})),
        # Hydra would print its errors and exit, before we could explain them.
        (utils, "run_and_report", lambda function: function()),
        (config_loader_impl, "create_defaults_list", _defaults_list),
        (ConfigSource, "_get_header_dict", staticmethod(_read_header_leniently)),
        (Hydra, "get_mode", _read_mode if plugins and may_set_mode else lambda *_, **__: None),
        (Plugins, "_instantiate", _instantiate),
        *((Plugins, f"instantiate_{kind}", staticmethod(build)) for kind, build in plugins.items()),
    ]
    # A launcher pickles the resolver, and Hydra hands its cached value on to each job.
    OmegaConf.register_new_resolver("unique", _unique, replace=True, use_cache=True)
    _unique.cache_clear()
    allow_own_launcher_configs()
    with _own_singletons(), contextlib.ExitStack() as undo:
        for owner, name, replacement in replacements:
            undo.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, replacement)
        try:
            hydra.main("pkg://rltrain.conf", "config", version_base="1.3")(task)()
        except HYDRA_ERRORS as error:
            raise explain(error, arguments) from None


def allow_own_launcher_configs() -> None:
    """Ours have the same names as the plugins' own, so that we can name the extra when a plugin is not installed."""
    warnings.filterwarnings("ignore", r"\s*'hydra/launcher/\w+' is validated against ConfigStore schema")


@contextlib.contextmanager
def _own_singletons() -> Iterator[None]:
    """`rltrain.train` may be called from a program that uses Hydra itself."""

    def remove() -> dict[type, Any]:
        classes = {GlobalHydra, HydraConfig, JobRuntime, VersionBase} & Singleton._instances.keys()
        return {cls: Singleton._instances.pop(cls) for cls in classes}

    callers = remove()
    try:
        yield
    finally:
        remove()
        Singleton._instances.update(callers)


@functools.cache
def _unique() -> str:
    return secrets.token_hex(3)


def _instantiate(plugins: Plugins, node: DictConfig) -> Any:
    # Hydra itself takes plugins only from a package called `hydra_plugins`.
    if node._target_.startswith("rltrain."):
        return instantiate(node, _recursive_=False)
    plugin = _build_plugin(plugins, node)
    # Hydra imports its plugins a second time, so `isinstance` would fail.
    if type(plugin).__name__ == BasicSweeper.__name__:
        # The supervisor validates every job, so the sweeper need not compose them too.
        vars(plugin).update(validate_batch_is_legal=len, split_arguments=_split_grid)
    return plugin


def _split_grid(overrides: list[Override], max_batch_size: int | None) -> Any:
    check_grid(overrides)
    return BasicSweeper.split_arguments(overrides, max_batch_size)


def _defaults_list(repo: Any, overrides_list: list[Override], **others: Any) -> DefaultsList:
    """The files to merge, in order."""
    parse = OverridesParser.create().parse_override
    # Hydra checks a sweep's fixed overrides against the default options. Those of its first job are the right ones.
    overrides = [
        parse(f"{o.key_or_group}={next(iter(o.sweep_string_iterator()), 'none')}")
        if o.key_or_group in ("env", "agent") and o.is_choice_sweep()
        else o
        for o in overrides_list
    ]
    listed = create_defaults_list(repo, overrides_list=overrides, **others)
    if _names_data_but_no_env(repo, listed, overrides):
        listed = create_defaults_list(repo, overrides_list=[*overrides, parse("env=none")], **others)
    _give_each_logger_its_own_key(listed, overrides)
    _put_typed_files_over_presets(repo, listed, overrides)
    return listed


def _is_users(repo: Any, default: Any) -> bool:
    return bool(repo.load_config(default.config_path).path.startswith("file://"))


def _names_data_but_no_env(repo: Any, listed: DefaultsList, overrides: list[Override]) -> bool:
    """Such a run learns from the data alone, and must not get the default env."""
    if "env" in listed.overrides.override_choices or listed.overrides.known_choices.get("env") != "cartpole":
        return False
    settings = {
        ".".join(map(str, path)): value
        for default in listed.defaults
        if _is_users(repo, default)
        for path, value in walk(
            OmegaConf.to_container(repo.load_config(default.config_path).config),
            (default.package,) if default.package else (),
        )
    } | {override.key_or_group: override.value() for override in overrides}
    return bool(settings.get("data.source")) and not settings.keys() & {"env.id", "env._target_"}


def _give_each_logger_its_own_key(listed: DefaultsList, overrides: list[Override]) -> None:
    """Hydra would merge the loggers of `logger=[a,b]` into one node."""
    chosen = listed.overrides.override_choices.get("logger")
    adds_one = any(re.fullmatch(r"logger\.\w+\._target_", override.key_or_group) for override in overrides)
    if isinstance(chosen, list) and (len(chosen) > 1 or adds_one):
        for default in listed.defaults:
            if (path := default.config_path or "").removeprefix("logger/") in chosen and default.package == "logger":
                default.package = path.replace("/", ".")


def _put_typed_files_over_presets(repo: Any, listed: DefaultsList, overrides: list[Override]) -> None:
    """A user's file that the command line names comes after every built-in one.

    An agent's or an env's file keeps its place, since its presets are meant to be merged over it.
    """
    movable = (o for o in overrides if o.key_or_group not in ("agent", "env", "tuned") and not o.is_add())
    typed = {f"{override.key_or_group}/{override.value()}" for override in movable}
    moved = [default for default in listed.defaults if default.config_path in typed and _is_users(repo, default)]
    others = [default for default in listed.defaults if default not in moved]
    place = 1 + max(position for position, default in enumerate(others) if not _is_users(repo, default))
    listed.defaults = [*others[:place], *moved, *others[place:]]


def _read_header_leniently(text: str) -> dict[str, str | None]:
    """Hydra would miss a `# @package` line behind a byte-order mark, another comment, or `---`."""
    lines = (line.removeprefix("---") for line in text.removeprefix("\ufeff").splitlines())
    return _read_header("\n".join(line for line in lines if not re.match(r"\s*#(?!\s*@package)|%YAML", line)))
