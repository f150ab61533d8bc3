"""How rltrain has Hydra compose a config, for the command and for Python alike."""

import contextlib
import functools
import re
import secrets
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from hydra._internal import config_loader_impl
from hydra._internal.defaults_list import DefaultsList
from hydra.conf import HydraConf
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, OmegaConf

from rltrain.config.components import Node
from rltrain.config.composed import checked_config, chosen_keys
from rltrain.run.default_agent import with_default_agent

# An agent or an env has presets of its own, which are meant to be laid over it.
_KEEP_THEIR_PLACE = ("agent", "env", "tuned")
_read_header = ConfigSource._get_header_dict


@contextlib.contextmanager
def rltrains_hydra() -> Iterator[None]:
    """Outside it, Hydra is as a user's own program expects."""
    # A launcher pickles the resolver, and Hydra hands its cached value on to each job.
    OmegaConf.register_new_resolver("unique", _unique, replace=True, use_cache=True)
    _unique.cache_clear()
    loader: Any = config_loader_impl
    source: Any = ConfigSource
    before = loader.create_defaults_list, source._get_header_dict
    loader.create_defaults_list, source._get_header_dict = _defaults_list, staticmethod(_read_header_leniently)
    try:
        yield
    finally:
        loader.create_defaults_list, source._get_header_dict = before[0], staticmethod(before[1])


def job_config(composed: DictConfig, context: HydraConf, typed: Collection[str], run_dir: Path | None) -> Node:
    """One job's plain config. `typed` are the keys on its command line, and `run_dir` is its folder, if that is known."""
    config = checked_config(composed, context, typed)
    sections = [config.get(name) for name in ("trainer", "agent", "network", "normalizer")]
    if all(isinstance(section, dict) for section in sections) and isinstance(config["trainer"].get("init_from"), str):
        # It imports torch, which a mistyped command should not have to wait for.
        from rltrain.run.initial_weights import inherit_settings

        inherit_settings(config, chosen_keys(context, typed), run_dir)
    return config


@functools.cache
def _unique() -> str:
    return secrets.token_hex(3)


def _defaults_list(repo: Any, overrides_list: list[Override], **others: Any) -> DefaultsList:
    listed = with_default_agent(repo, overrides_list, **others)
    _give_each_logger_its_own_key(listed, overrides_list)
    _put_typed_files_over_presets(repo, listed, overrides_list)
    return listed


def _give_each_logger_its_own_key(listed: DefaultsList, overrides: list[Override]) -> None:
    """Hydra would merge those of `logger=[a,b]` into one node."""
    chosen = listed.overrides.override_choices.get("logger")
    adds_one = any(re.fullmatch(r"logger\.\w+\._target_", override.key_or_group) for override in overrides)
    if isinstance(chosen, list) and (len(chosen) > 1 or adds_one):
        for default in listed.defaults:
            if (path := default.config_path or "").removeprefix("logger/") in chosen and default.package == "logger":
                default.package = path.replace("/", ".")


def _put_typed_files_over_presets(repo: Any, listed: DefaultsList, overrides: list[Override]) -> None:
    """A user's own file that the command line names comes after every built-in one."""
    typed = {
        f"{o.key_or_group}/{o.value()}" for o in overrides if o.key_or_group not in _KEEP_THEIR_PLACE and not o.is_add()
    }
    is_own = {
        id(default): repo.load_config(default.config_path).path.startswith("file://") for default in listed.defaults
    }
    moved = [default for default in listed.defaults if default.config_path in typed and is_own[id(default)]]
    others = [default for default in listed.defaults if default not in moved]
    place = 1 + max(position for position, default in enumerate(others) if not is_own[id(default)])
    listed.defaults = [*others[:place], *moved, *others[place:]]


def _read_header_leniently(text: str) -> dict[str, str | None]:
    """Hydra would miss a `# @package` line behind a byte-order mark, another comment, or `---`."""
    lines = (line.removeprefix("---") for line in text.removeprefix("\ufeff").splitlines())
    return _read_header("\n".join(line for line in lines if not re.match(r"\s*#(?!\s*@package)|%YAML", line)))
