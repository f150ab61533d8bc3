"""Puts a command line, as people type it, into the form that Hydra takes."""

import itertools
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override, Quote, QuotedString, RangeSweep

from rltrain.config.catalogue import CONF, GROUPS
from rltrain.utils.errors import RltrainError, SettingError, suggest
from rltrain.utils.imports import require_extra

_FOLDER_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
_VALUE_FLAGS = ("--cfg", "-c", "--package", "-p", "--config-name", "-cn", "--experimental-rerun", *_FOLDER_FLAGS)
_COMPLETION_FLAGS = ("-sc", "--shell-completion")
_MOST_JOBS = 10_000


def tidy(arguments: list[str]) -> list[str]:
    if any(flag in arguments for flag in _COMPLETION_FLAGS):
        return arguments
    flags: list[str] = []
    overrides: list[str] = []
    for argument in arguments:
        previous = flags[-1] if flags else ""
        if argument.startswith("--"):
            flags += argument.split("=", 1)
        elif argument.startswith("-") or previous in _VALUE_FLAGS:
            flags.append(argument)
        elif "=" in argument or argument.startswith("~"):
            overrides.append(_with_option_as_text(argument))
        elif previous in ("--info", "-i"):
            flags.append(argument)
        else:
            hint = (
                suggest(argument, ("resume", "eval", "report", "export", "record"))
                or " Write key=value with no spaces, or see rltrain --help."
            )
            raise RltrainError(f"{argument!r} is neither a command nor an override.{hint}")
    for position, flag in enumerate(flags[:-1]):
        if flag in _FOLDER_FLAGS:
            # `--config-path` would hide the built-in configs, and be read as relative to the package.
            flags[position] = "--config-dir"
            _check_not_shadowed(Path(flags[position + 1]))
    for key, _, value in (override.partition("=") for override in overrides):
        if key in ("hydra.run.dir", "hydra.sweep.dir") and os.path.isfile(value):
            raise SettingError(key, f"{value} is a file. Name a folder.")
        if key == "hydra/launcher" and value.partition("_")[0] in ("joblib", "submitit"):
            require_extra(value.partition("_")[0], key, value)
    keys = {override.partition("=")[0].lstrip("+") for override in overrides}
    has_own_config = {"--config-name", "-cn"} & set(flags)
    if "env.id" in keys and "env" not in keys and not has_own_config:
        overrides.insert(0, "env=gym")
    # Hydra rejects a flag between two overrides.
    return [*overrides, *flags]


def config_flags(tidied: list[str]) -> list[str]:
    """The flags that say where the config comes from."""
    pairs = (pair for pair in itertools.pairwise(tidied) if pair[0] in ("--config-dir", "--config-name", "-cn"))
    return [word for pair in pairs for word in pair]


def quoted(text: str) -> str:
    """Quotes any text so that Hydra takes it literally, as the value of an override."""
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def checked_output(flag: str, path: Path, suffixes: list[str]) -> Path:
    path = path.expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise SettingError(flag, f"must be a file that ends in {' or '.join(suffixes)}, not {path}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def check_grid(overrides: Iterable[Override]) -> None:
    """Refuses a sweep that is too large, before Hydra lists its jobs."""
    counts = {override.get_key_element(): _count(override) for override in overrides if override.is_discrete_sweep()}
    if (jobs := math.prod(counts.values())) > _MOST_JOBS:
        raise RltrainError(f"{', '.join(counts)}: this sweep has {jobs:,} jobs, and the limit is {_MOST_JOBS:,}.")


def _count(override: Override) -> int:
    sweep: Any = override.value()
    if isinstance(override.value(), RangeSweep):
        return max(0, math.ceil(float((sweep.stop - sweep.start) / sweep.step)))
    return sum(1 for _ in override.sweep_string_iterator())


def _with_option_as_text(override: str) -> str:
    """Hydra crashes on a group's option that reads as null, a truth value or a number."""
    key, _, value = override.partition("=")
    if key in ("tuned", "logger", "env") and value.lower() in ("null", "none", "false"):
        return f"{key}=none"
    if key in GROUPS and not value:
        raise SettingError(key, "needs an option after the =. rltrain --help lists them.")
    if key in GROUPS and re.fullmatch(r"null|true|false|\d+", value, re.IGNORECASE):
        return f"{key}='{value}'"
    return override


def _check_not_shadowed(folder: Path) -> None:
    for built_in in CONF.rglob("*.yaml"):
        if (own := folder / built_in.relative_to(CONF)).exists() and not own.samefile(built_in):
            raise RltrainError(f"{own} has the name of a built-in config, so Hydra would ignore it. Rename it.")
