"""Turns Hydra's output into plain values, and catches the mistakes that its composition lets pass."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config.catalogue import CONF
from rltrain.config.hydra_errors import explain
from rltrain.config.schema import SECTIONS
from rltrain.config.secrets import resolved
from rltrain.storage.migrations.configs import migrate_config
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.trees import walk
from rltrain.utils.users_code import hash_of, shown_name


def plain_config(composed: DictConfig) -> dict[str, Any]:
    try:
        config = resolved(composed)
    except OmegaConfBaseException as error:
        raise explain(error, []) from None
    if OmegaConf.select(composed, "trainer._target_") and OmegaConf.select(composed, "data.clip_actions") is None:
        # This is the config.yaml of an older run, which may serve as a new run's config.
        config = migrate_config(config, 2)
    unresolved = str(OmegaConf.to_container(composed))
    for key in re.findall(r"\$\{(\w[\w.]*)\}", unresolved):
        if OmegaConf.select(composed, key) == "auto" == OmegaConf.select(OmegaConf.load(CONF / "agent/auto.yaml"), key):
            raise SettingError(key, "another key refers to it, but auto has no value until the env is built. Set it.")
    # A top-level key of the user's own has served its purpose if another key refers to it.
    return {key: value for key, value in config.items() if key in SECTIONS or f"${{{key}" not in unresolved}


def checked_config(composed: DictConfig, context: HydraConf, typed: Collection[str]) -> dict[str, Any]:
    config = plain_config(composed)
    _check_choices(config, context, typed)
    if _has_only_tuned_priorities(config, context, typed):
        return config | {"buffer": {name: value for name, value in config["buffer"].items() if name != "per"}}
    return config


def tuned_name(context: HydraConf) -> str | None:
    """The tuned settings that apply. Hydra records the name even where there is no such file."""
    name = context.runtime.choices.get("tuned")
    return name if name != "none" and name in _tuned_options(context) else None


def _has_only_tuned_priorities(config: dict[str, Any], context: HydraConf, typed: Collection[str]) -> bool:
    """Whether a tuned file's `buffer.per` keys have been merged into a buffer that has no priorities."""
    name = tuned_name(context)
    if not name or any(key.startswith("buffer.per") for key in typed):
        return False
    tuned = OmegaConf.select(OmegaConf.load(_tuned_options(context)[name]), "buffer.per")
    return bool(tuned and tuned == config["buffer"].get("per"))


def _check_choices(config: dict[str, Any], context: HydraConf, typed: Collection[str]) -> None:
    choices, options = context.runtime.choices, _tuned_options(context)
    if "tuned" in typed and choices.get("tuned") not in options:
        name = choices.get("tuned", "")
        raise SettingError("tuned", f"there is no option {name}.{suggest(name, options) or ' Use agent/env, or none.'}")
    env = config.get("env")
    if choices.get("env") == "cartpole" and "env" not in typed and isinstance(env, dict) and env["id"] != "CartPole-v1":
        raise SettingError(
            "env.id",
            f"{env['id']} would train with CartPole's settings and early stop. Add env=gym, or "
            "`- override /env: gym` to your file's defaults.",
        )


def _tuned_options(context: HydraConf) -> dict[str, Path]:
    sources = [CONF, *(Path(source.path) for source in context.runtime.config_sources if source.schema == "file")]
    folders = [source / "tuned" for source in sources]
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
    folders = [Path(source.path) for source in context.runtime.config_sources if source.schema == "file"]
    files = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders for name in chosen)
    return [file for file in files if file.is_file()]
