"""Puts a command line, as people type it, into the form that Hydra takes, and explains what Hydra refuses."""

import math
import os
import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from rltrain.config import CONF
from rltrain.system import shell
from rltrain.utils.errors import RltrainError, SettingError, suggest
from rltrain.utils.imports import require_extra
from rltrain.utils.trees import walk

_FOLDER_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
_VALUE_FLAGS = ("--cfg", "-c", "--package", "-p", "--config-name", "-cn", "--experimental-rerun", *_FOLDER_FLAGS)
_COMPLETION_FLAGS = ("-sc", "--shell-completion")
_MOST_JOBS = 10_000
HYDRA_ERRORS = (
    HydraException,
    MissingConfigException,
    OmegaConfBaseException,
    yaml.YAMLError,
    UnicodeError,
    RecursionError,
)
_GROUPS = ("env", "agent", "buffer", "sampler", "network", "optimizer", "logger", "tuned")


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
    pairs = (pair for pair in pairwise(tidied) if pair[0] in ("--config-dir", "--config-name", "-cn"))
    return [word for pair in pairs for word in pair]


def quoted(text: str) -> str:
    """Quotes any text so that Hydra takes it literally, as the value of an override."""
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def check_grid(overrides: Iterable[Override]) -> None:
    """Refuses a sweep that is too large, before Hydra lists its jobs."""
    counts = {override.get_key_element(): _count(override) for override in overrides if override.is_discrete_sweep()}
    if (jobs := math.prod(counts.values())) > _MOST_JOBS:
        raise RltrainError(f"{', '.join(counts)}: this sweep has {jobs:,} jobs, and the limit is {_MOST_JOBS:,}.")


def _count(override: Override) -> int:
    sweep: Any = override.value()
    if isinstance(override.value(), RangeSweep):
        if not sweep.step:
            raise SettingError(override.key_or_group, "a range's step cannot be 0.")
        return max(0, math.ceil(float((sweep.stop - sweep.start) / sweep.step)))
    return sum(1 for _ in override.sweep_string_iterator())


def _with_option_as_text(override: str) -> str:
    """Hydra crashes on a group's option that reads as null, a truth value or a number."""
    key, _, value = override.partition("=")
    if key in ("tuned", "logger", "env") and value.lower() in ("null", "none", "false"):
        return f"{key}=none"
    if key in _GROUPS and not value:
        raise SettingError(key, "needs an option after the =. rltrain --help lists them.")
    if key in _GROUPS and re.fullmatch(r"null|true|false|\d+", value, re.IGNORECASE):
        return f"{key}='{value}'"
    return override


def _check_not_shadowed(folder: Path) -> None:
    for built_in in CONF.rglob("*.yaml"):
        if (own := folder / built_in.relative_to(CONF)).exists() and not own.samefile(built_in):
            raise RltrainError(f"{own} has the name of a built-in config, so Hydra would ignore it. Rename it.")


def explain(error: Exception, arguments: list[str]) -> RltrainError:
    """One line that names the key and says what to type."""
    if isinstance(error, RecursionError) or isinstance(error.__context__, RecursionError):
        return RltrainError("A config file or an override is nested too deeply, or holds itself.")
    text = " ".join(str(error).split())
    if isinstance(error.__cause__, RltrainError):
        return error.__cause__
    if "BasicSweeper does not support sweep type" in text:
        return RltrainError("A grid cannot sweep over an interval. List the values, or add hydra/sweeper=optuna.")
    if isinstance(error, OverrideParseException):
        return _needs_quotes(error.override)
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        # Hydra's own groups have a slash in their name, and a tuned file has one in its option.
        file = error.missing_cfg_file
        group, _, name = file.rpartition("/") if file.startswith("hydra/") else file.partition("/")
        options = list(error.options)
        by_id = f" For a Gymnasium id, write env.id={name}." if group == "env" and re.search(r"-v\d|:", name) else ""
        return SettingError(
            group, f"there is no option {name}.{by_id or suggest(name, options)} Options: {', '.join(options)}."
        )
    if match := re.search(r"Could not override '[\w/]+@(\w+)\.", text):
        return RltrainError(f"Your file in {match[1]}/ must begin with the line `# @package _global_`.")
    if match := re.match(r"Could not override '([^']+)'\. (To append|No match)", text):
        return _unknown_key(match[1], arguments)
    if match := re.match(r"Ambiguous value for argument '(.*)' 1\.", text):
        key, _, value = match[1].partition("=")
        if re.fullmatch(r"\d{1,3}(,\d{3})*,000", value):
            return SettingError(key, f"commas separate the values of a sweep. Write: {key}={value.replace(',', '_')}")
        return SettingError(key, f"to sweep over {value}, add -m. For a list, write {shell.quote(f'{key}=[{value}]')}")
    if isinstance(error, UnicodeError):
        return RltrainError(f"A config file is not UTF-8 text. Save it as UTF-8. ({text})")
    if isinstance(error, OmegaConfBaseException) and error.full_key:
        return SettingError(str(error.full_key), str(error).splitlines()[0])
    cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
    return RltrainError(re.split(" Config search path:| See https", text)[0] + cause)


def _needs_quotes(override: str) -> RltrainError:
    key, _, value = override.partition("=")
    if not value or not re.fullmatch(r"[+~]{0,2}[\w./@]+", key, re.ASCII):
        return RltrainError(f"{override!r} is not an override. Write key=value, with no spaces around the =.")
    if value.startswith(("[", "{")):
        example = shell.quote(f"{key}=[1,2]")
        return SettingError(key, f"{value} cannot be read. Close each bracket, and put text in quotes: {example}")
    quoted = '"' + value.replace('"', '\\"') + '"'
    return SettingError(key, f"Hydra needs this value in quotes. Write: {shell.quote(f'{key}={quoted}')}")


def _unknown_key(key: str, arguments: list[str]) -> RltrainError:
    typed = next((argument for argument in arguments if argument.startswith(f"{key}=")), f"{key}=VALUE")
    section = key.rpartition(".")[0]
    has_own_class = any(argument.lstrip("+").startswith(f"{section}._target_=") for argument in arguments)
    is_own_group = any(Path(folder, key).is_dir() for flag, folder in pairwise(arguments) if flag == "--config-dir")
    if key.startswith(("env.kwargs.", "env.eval_kwargs.")) or has_own_class or is_own_group:
        return SettingError(key, f"a new key needs a plus. Write: {shell.quote('+' + typed)}")
    keys = _known_keys()
    if keys.get(key):
        return SettingError(key, f"is unused by the options chosen. It belongs to {', '.join(keys[key])}.")
    same_name = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = suggest(key, same_name) or suggest(key, [*keys, *_GROUPS])
    if same_name and not hint:
        hint = f" Did you mean {same_name[0]}?"
    return SettingError(key, f"there is no such key.{hint} rltrain --cfg job lists them all.")


def _known_keys() -> dict[str, list[str]]:
    """Each key, with the options that have it, such as `buffer=per`. Keys that are always there have none."""
    keys: dict[str, list[str]] = {}
    for file in [CONF / "config.yaml", *sorted(CONF.glob("*/*.yaml"))]:
        text, group = file.read_text("utf-8"), file.parent.name if file.parent != CONF else ""
        if group in ("hydra", "priorities", "budget"):
            continue
        content = _keys_only(yaml.safe_load(text) or {})
        content.pop("defaults", None)
        for path, _ in walk(content if text.startswith("# @package _global_") or not group else {group: content}):
            options = keys.setdefault(".".join(path), [])
            if path[0] == group:
                options.append(f"{group}={file.stem}")
    return keys


def _keys_only(node: dict[str, object]) -> dict[str, object]:
    return {key: _keys_only(value) if isinstance(value, dict) and value else 0 for key, value in node.items()}
