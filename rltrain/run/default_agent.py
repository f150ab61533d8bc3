"""The one rule by which a command that names no agent gets DQN, as it did in the first release, and not `auto`.

It does if its env has a DQN preset, if it sets a key or a class that `auto` lacks, or if its folder or the run
that it starts from holds DQN. In a sweep with a DQN job, every job does, where DQN can run them all.
"""

import contextlib
import glob
import re
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf

from rltrain.config.catalogue import CONF
from rltrain.storage.folder import RunFolder
from rltrain.storage.manifest import Manifest
from rltrain.utils.errors import RltrainError
from rltrain.utils.imports import locate
from rltrain.utils.trees import walk

_DQN, _AUTO = "rltrain.agents.DQN", "rltrain.agents.Auto"
_is_beside_dqn = ContextVar("is_beside_dqn", default=False)


def mixes_dqn_and_auto(configs: Iterable[dict[str, Any]]) -> bool:
    return {_DQN, _AUTO} <= {config["agent"]["_target_"] for config in configs}


@contextlib.contextmanager
def dqn_by_default() -> Iterator[None]:
    token = _is_beside_dqn.set(True)
    try:
        yield
    finally:
        _is_beside_dqn.reset(token)


def with_default_agent(repo: Any, overrides_list: list[Override], **others: Any) -> DefaultsList:
    listed = create_defaults_list(repo, overrides_list=overrides_list, **others)
    if _is_for_data_alone(repo, listed, overrides_list):
        overrides_list = [*overrides_list, OverridesParser.create().parse_override("env=none")]
        listed = create_defaults_list(repo, overrides_list=overrides_list, **others)
    choices = listed.overrides.known_choices
    is_named = "agent" in listed.overrides.override_choices or choices.get("agent") != "auto"
    if is_named or not _is_for_dqn(repo, choices, _own_settings(repo, listed, overrides_list)):
        return listed
    dqn = OverridesParser.create().parse_override("agent=dqn")
    return create_defaults_list(repo, overrides_list=[*overrides_list, dqn], **others)


def _is_for_data_alone(repo: Any, listed: DefaultsList, overrides: list[Override]) -> bool:
    """Data with no env named must not meet the default env."""
    if "env" in listed.overrides.override_choices or listed.overrides.known_choices.get("env") != "cartpole":
        return False
    settings = _own_settings(repo, listed, overrides)
    return bool(settings.get("data.source")) and not settings.keys() & {"env.id", "env._target_"}


def _is_for_dqn(repo: Any, choices: dict[str, Any], settings: dict[str, Any]) -> bool:
    if (
        _is_beside_dqn.get()
        or repo.config_exists(f"tuned/dqn/{choices.get('env')}.yaml")
        or str(choices.get("tuned")).startswith("dqn/")
    ):
        return True
    if (target := settings.get("agent._target_")) is not None:
        # Ray must not be imported before it is told to stay on this machine, and a user's module may import it.
        return "ray" in choices.values() or not _extends_auto(str(target))
    dqn, auto = (yaml.safe_load((CONF / f"agent/{name}.yaml").read_text("utf-8"))["agent"] for name in ("dqn", "auto"))
    if any(f"agent.{name}" in settings for name in dqn.keys() - auto.keys()):
        return True
    agents = {agent for key in ("hydra.run.dir", "hydra.sweep.dir") for agent in _agents_in(settings.get(key))}
    if not agents and (start := settings.get("trainer.init_from")):
        from rltrain.policy.loading import read_policy

        with contextlib.suppress(RltrainError, OSError):
            agents = {read_policy(str(start), best=False)["config"]["agent"]["_target_"]}
    return _DQN in agents and _AUTO not in agents


def _own_settings(repo: Any, listed: DefaultsList, overrides: list[Override]) -> dict[str, Any]:
    """What the user's own files and overrides set, by key."""
    settings: dict[str, Any] = {}
    for default in listed.defaults:
        loaded = repo.load_config(default.config_path)
        if loaded.path.startswith("file://"):
            prefix = [default.package] if default.package else []
            found = walk(OmegaConf.to_container(loaded.config))
            settings |= {".".join([*prefix, *map(str, path)]): value for path, value in found}
    typed = {override.key_or_group: override.value() for override in overrides}
    # Text in quotes comes wrapped.
    return settings | {key: getattr(value, "text", value) for key, value in typed.items()}


def _extends_auto(target: str) -> bool:
    with contextlib.suppress(RltrainError, TypeError):
        return issubclass(locate("agent._target_", target), locate("agent", _AUTO))
    return False


def _agents_in(folder: object) -> list[str]:
    """Nothing is composed yet, so an interpolation stands for any text."""
    if folder is None or re.search(r"\$\{(now|unique):", str(folder)):
        return []
    agents = []
    for name in glob.glob(re.sub(r"\$\{.*?\}+", "*", glob.escape(str(Path(str(folder)).expanduser())))):
        with contextlib.suppress(RltrainError, OSError):
            configs = [job.config for job in Manifest(Path(name)).jobs.values()] or [RunFolder(Path(name)).config()]
            agents += [config["agent"]["_target_"] for config in configs]
    return agents
