"""Turns Hydra's output, or a saved config with overrides, into plain values, and catches what Hydra lets pass."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config import CONF
from rltrain.config.arguments import HYDRA_ERRORS, explain
from rltrain.config.schema import SECTIONS
from rltrain.config.secrets import escaped, is_reference, resolved
from rltrain.storage.migrations.configs import migrate_composed
from rltrain.utils.budget import Budget
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.overrides import typed_values
from rltrain.utils.trees import map_text, walk
from rltrain.utils.users_code import hash_of, shown_name


def plain_config(composed: DictConfig) -> dict[str, Any]:
    try:
        config = migrate_composed(resolved(composed))
    except OmegaConfBaseException as error:
        raise explain(error, []) from None
    unresolved = str(OmegaConf.to_container(composed))
    for key in re.findall(r"\$\{(\w[\w.]*)\}", unresolved):
        if OmegaConf.select(composed, key) == "auto" == OmegaConf.select(OmegaConf.load(CONF / "agent/auto.yaml"), key):
            raise SettingError(key, "another key refers to it, but auto has no value until the env is built. Set it.")
    # A user may define a top-level key only so that other keys can refer to it. It is dropped, and not refused as unused.
    return {key: value for key, value in config.items() if key in SECTIONS or f"${{{key}" not in unresolved}


def checked_config(composed: DictConfig, context: HydraConf, typed: Collection[str]) -> dict[str, Any]:
    config = plain_config(composed)
    _check_choices(config, context, typed)
    trainer = config.get("trainer")
    # A time that is given alone is the whole budget, in place of the default's or a preset's steps.
    is_timed = isinstance(trainer, dict) and trainer.get("max_time") is not None and trainer.get("total_steps")
    if is_timed and not chosen_keys(context, typed)("trainer.total_steps"):
        config["trainer"]["total_steps"] = None
    if (name := tuned_name(context)) and not any(key.startswith("buffer.per") for key in typed):
        tuned = OmegaConf.select(OmegaConf.load(_tuned_options(context)[name]), "buffer.per")
        # If the section has nothing but the tuned file's keys, they were merged into a buffer that has no priorities.
        if tuned and tuned == config["buffer"].get("per"):
            del config["buffer"]["per"]
    return config


def tuned_name(context: HydraConf) -> str | None:
    """The tuned settings that apply. Hydra records the name even where there is no such file."""
    name = context.runtime.choices.get("tuned")
    return name if name != "none" and name in _tuned_options(context) else None


def _check_choices(config: dict[str, Any], context: HydraConf, typed: Collection[str]) -> None:
    choices, options = context.runtime.choices, _tuned_options(context)
    if "tuned" in typed and choices.get("tuned") not in options:
        name = choices.get("tuned", "")
        raise SettingError("tuned", f"there is no option {name}.{suggest(name, options) or ' Use agent/env, or none.'}")
    env = config.get("env")
    # A user's own builder may take no id.
    name = env.get("id", env.get("_target_")) if isinstance(env, dict) else "CartPole-v1"
    if choices.get("env") == "cartpole" and "env" not in typed and name != "CartPole-v1":
        raise SettingError(
            "env.id",
            f"{name} would train with CartPole's settings and early stop. Add env=gym, or "
            "`- override /env: gym` to your file's defaults.",
        )


def _tuned_options(context: HydraConf) -> dict[str, Path]:
    folders = [source / "tuned" for source in (CONF, *_own_folders(context))]
    return {
        file.relative_to(folder).with_suffix("").as_posix(): file
        for folder in folders
        for file in folder.rglob("*.yaml")
    }


def own_config_files(context: HydraConf) -> dict[str, str]:
    """The hash of each of the user's files that was chosen."""
    return {shown_name(file): hash_of(file.read_bytes()) for file in _own_files(context)}


def chosen_keys(context: HydraConf, typed: Collection[str]) -> Callable[[str], bool]:
    """Tells whether the user set a key: on the command line, by picking an option of its group, or in a file.

    A file's keys are matched by their last name alone, since its package may put them in any section.
    """
    names = {path[-1] for file in _own_files(context) for path, _ in walk(OmegaConf.to_container(OmegaConf.load(file)))}
    return lambda key: key in typed or key.rpartition(".")[2] in names or (key == "network.kind" and "network" in typed)


def _own_files(context: HydraConf) -> list[Path]:
    chosen = [
        context.job.config_name or "",
        *(f"{group.partition('@')[0]}/{name}" for group, name in context.runtime.choices.items()),
    ]
    files = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in _own_folders(context) for name in chosen)
    return [file for file in files if file.is_file()]


def _own_folders(context: HydraConf) -> list[Path]:
    return [Path(source.path) for source in context.runtime.config_sources if source.schema == "file"]


def overridden(saved: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    """For `resume` and `eval`, since Hydra does not compose a saved config again."""
    # Stored text is literal, apart from references to environment variables.
    config = OmegaConf.create(map_text(lambda _, text: text if is_reference(text) else escaped(text), saved))
    try:
        for override in OverridesParser.create().parse_overrides(overrides):
            key, value = override.key_or_group, override.value()
            if override.is_sweep_override() or override.is_delete():
                raise SettingError(key, "resume takes one value for each key.")
            if (CONF / key).is_dir():
                _switch_group(config, key, value)
            else:
                OmegaConf.update(config, key, value)
        return resolved(config)
    except HYDRA_ERRORS as error:
        raise explain(error, overrides) from None


def for_resume(saved: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    """A length or a time that is given alone replaces the whole budget, as it would in a new run."""
    typed, length = typed_values(overrides), Budget.stored(saved).key
    config = overridden(saved, overrides)
    if length in typed and "trainer.max_time" not in typed:
        config["trainer"]["max_time"] = None
    elif "trainer.max_time" in typed and length not in typed and config["trainer"].get("max_time") is not None:
        section, name = length.split(".")
        config[section][name] = None
    return config | {"derived": [key for key in config.get("derived", ()) if key not in typed]}


def _switch_group(config: Any, group: str, option: Any) -> None:
    if group == "logger":
        is_list = isinstance(option, list)
        config.logger = {name: _option(group, name) for name in option} if is_list else _option(group, option)
    elif group != "sampler":
        raise SettingError(group, "cannot change in the middle of a run. Start a new one with trainer.init_from.")
    elif (_option(group, option).mode == "ray") != (config.sampler.mode == "ray"):
        raise SettingError(group, "cannot change to or from ray. Start a new run with trainer.init_from.")
    else:
        config.sampler.mode, config.sampler.num_workers = option, None


def _option(group: str, name: Any) -> Any:
    options = [file.stem for file in (CONF / group).glob("[!_]*.yaml")]
    if name not in options:
        raise SettingError(group, f"there is no option {name}.{suggest(str(name), options)}")
    return OmegaConf.load(CONF / group / f"{name}.yaml")
