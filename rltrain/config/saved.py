"""A run's `config.yaml`, and which of its settings may change when the run goes on."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from rltrain.config.components import Node
from rltrain.errors import RltrainError
from rltrain.trees import walk

# None of these changes what is learned from a given step.
_FREE = {
    "trainer": ("total_steps", "stop_at_return", "eval_every", "eval_episodes", "eval_envs", "eval_max_steps"),
    "sampler": ("mode", "num_workers", "env_timeout_seconds", "max_restarts"),
}
_FREE["trainer"] += ("log_every", "checkpoint_every")
_ABSENT = "(not set)"


def config_text(config: Node) -> str:
    return OmegaConf.to_yaml(config)


def read_config(path: Path) -> Node:
    try:
        config: Any = OmegaConf.to_container(OmegaConf.load(path))
    except (yaml.YAMLError, UnicodeError, OSError) as error:
        raise RltrainError(f"{path} cannot be read: {' '.join(str(error).split())}") from None
    if not (isinstance(config, dict) and all(isinstance(config.get(name), dict) for name in ("trainer", "buffer"))):
        raise RltrainError(f"{path} is not the config of an rltrain run.")
    return config


def check_same_run(saved: Node, config: Node, folder: Path) -> None:
    before, after = dict(walk(saved)), dict(walk(config))
    changes = [
        f"{'.'.join(map(str, path))}: {before.get(path, _ABSENT)} -> {after.get(path, _ABSENT)}"
        for path in before | after
        if before.get(path) != after.get(path) and not _is_free(path)
    ]
    was, now = saved["trainer"]["total_steps"], config["trainer"]["total_steps"]
    if now < was:
        changes.append(f"trainer.total_steps: {was} -> {now} (it may only rise)")
    if changes:
        raise RltrainError(
            f"{folder} holds a run with other settings. Undo these changes, or train in a new folder, "
            "from this run's weights if you like (trainer.init_from).\n  " + "\n  ".join(changes)
        )


def _is_free(path: tuple[Any, ...]) -> bool:
    return path[0] in ("logger", "device") or (len(path) == 2 and path[1] in _FREE.get(path[0], ()))
