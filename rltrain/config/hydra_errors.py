"""Rewrites Hydra's complaints as a line that names the key and says what to type."""

import re
from itertools import pairwise
from pathlib import Path

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from rltrain.config.catalogue import GROUPS, known_keys
from rltrain.system import shell
from rltrain.utils.errors import RltrainError, SettingError, suggest

HYDRA_ERRORS = (
    HydraException,
    MissingConfigException,
    OmegaConfBaseException,
    yaml.YAMLError,
    UnicodeError,
    RecursionError,
)


def explain(error: Exception, arguments: list[str]) -> RltrainError:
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
        group, _, name = error.missing_cfg_file.partition(
            "/" if not error.missing_cfg_file.startswith("hydra/") else "\0"
        )
        if not name:
            group, _, name = group.rpartition("/")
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
    keys = known_keys()
    if keys.get(key):
        return SettingError(key, f"is unused by the options chosen. It belongs to {', '.join(keys[key])}.")
    same_name = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = (
        suggest(key, same_name)
        or suggest(key, [*keys, *GROUPS])
        or suggest(same_name[0] if same_name else "", same_name)
    )
    return SettingError(key, f"there is no such key.{hint} rltrain --cfg job lists them all.")
