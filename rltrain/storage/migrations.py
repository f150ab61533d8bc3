"""Configs and checkpoints. Whatever reads one passes it through here."""

import copy
import logging
import math
from typing import Any

log = logging.getLogger(__name__)

LATER_KEYS: dict[str, Any] = {
    "env.eval_kwargs": {},
    "env.index_kwarg": None,
    "env.drop_keys": [],
    "env.score": "inner",
    "normalizer.unit_free": False,
    "trainer.eval_stochastic": False,
    "data": {"_target_": "rltrain.DataSettings", "source": None, "updates": None, "share": None},
    "data.clip_actions": False,
    "optimizer": {
        "_target_": "torch.optim.Adam",
        "weight_decay": None,
        "spare_biases_and_norms": False,
        "schedule": "linear",
        "warmup_updates": 0,
    },
}
"""Each key that the first release lacked, with the value under which a run behaves as it did then."""

MOVED_TARGETS = {
    "rltrain.cluster.settings.RaySettings": "rltrain.RaySettings",
    "rltrain.envs.atari.AtariEnvs": "rltrain.AtariEnvs",
    "rltrain.envs.builders.GymEnvs": "rltrain.GymEnvs",
    "rltrain.envs.minatar.MinAtarEnvs": "rltrain.MinAtarEnvs",
    "rltrain.envs.pettingzoo.PettingZooEnvs": "rltrain.PettingZooEnvs",
    "rltrain.networks.encoders.Encoder": "rltrain.Encoder",
    "rltrain.networks.normalizer.Normalizer": "rltrain.Normalizer",
    "rltrain.replay.buffer.ReplayBuffer": "rltrain.ReplayBuffer",
    "rltrain.replay.per.PerConfig": "rltrain.PerConfig",
    "rltrain.replay.rollout.RolloutBuffer": "rltrain.RolloutBuffer",
    "rltrain.runs.loggers.NoLogger": "rltrain.NoLogger",
    "rltrain.runs.loggers.TensorBoardLogger": "rltrain.TensorBoardLogger",
    "rltrain.sampling.hooks.StepsHook": "rltrain.StepsHook",
    "rltrain.sampling.sampler.DirectSampler.from_settings": "rltrain.DirectSampler.from_settings",
    "rltrain.training.TrainerSettings": "rltrain.TrainerSettings",
}

_FUSED = "rltrain.sweeps.fused.FusedLauncher"
_BASIC = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"
_RENAMED_COLUMNS = {"log_chances": "log_probs", "errors": "td_errors"}


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """A run's config, or some of its sections."""
    migrated: dict[str, Any] = _with_public_targets(config)
    if isinstance(env := migrated.get("env"), dict) and env.get("id") == "rltrain.envs.weiss:Weiss":
        env["id"] = "rltrain:Weiss"
    if "trainer" in migrated and _is_older_than_format_3(migrated):
        _follow_the_time_limit(migrated)
    for key, default in LATER_KEYS.items():
        section, _, name = key.rpartition(".")
        # Only a whole config, which has a trainer, gains a whole section.
        holder = migrated.get(section) if section else "trainer" in migrated and migrated
        # A user's own class was written without it.
        if isinstance(holder, dict) and str(holder.get("_target_", "rltrain.")).startswith("rltrain."):
            holder.setdefault(name, copy.deepcopy(default))
    return migrated


def _is_older_than_format_3(config: dict[str, Any]) -> bool:
    """A config carries no format number, but only those since format 3 have this key."""
    sections = [config.get(name, {}) for name in ("data", "env", "trainer")]
    return all(isinstance(section, dict) for section in sections) and "clip_actions" not in sections[0]


def _follow_the_time_limit(config: dict[str, Any]) -> None:
    """10,000 was the default. It stays where it cut episodes short, since the stored scores are of cut episodes."""
    limit = config.get("env", {}).get("max_episode_steps")
    if config["trainer"].get("eval_max_steps") == 10_000 and not (isinstance(limit, int) and limit > 10_000):
        config["trainer"]["eval_max_steps"] = None


def migrate_launcher(launcher: dict[str, Any]) -> dict[str, Any]:
    if launcher["_target_"] != _FUSED:
        return launcher
    log.warning("hydra/launcher=fused now runs jobs one by one, as basic does. joblib runs them side by side.")
    return {"_target_": _BASIC}


def migrate_checkpoint(parts: dict[str, Any], saved_format: int) -> dict[str, Any]:
    """`parts` are those that were read. Format 1's flat weights get their names from the model that loads them."""
    if "config" in parts:
        parts["config"] = migrate_config(parts["config"])
    if "policy" in parts:
        parts["policy"]["config"] = migrate_config(parts["policy"]["config"])
        parts["policy"]["has_names"] = saved_format > 1
    if saved_format == 1 and "record" in parts:
        parts["record"] |= {"agent_revision": 1, "unsaved": None, "code": {}}
    if saved_format == 1 and "training" in parts:
        _migrate_training(parts["training"])
    return parts


def _migrate_training(training: dict[str, Any]) -> None:
    if "rows" in (buffer := training["buffer"]):
        buffer["rows"] = migrate_columns(buffer["rows"])
    if "core" in training["sampler"]:
        training["sampler"]["core"]["envs"] = None
    training |= {"torch_optimizers": [], "unsaved": None}
    # What the first steps showed is not known, so nothing is concluded from them.
    ranges = {"rewards": [math.inf, -math.inf], "scores": [math.inf, -math.inf], "random_episodes": 0}
    training["diagnosis"] = ranges | {"first": [], "recent": [], "warned": ["values", "signal"]}


def migrate_columns(columns: dict[str, Any]) -> dict[str, Any]:
    """A rollout's, as they were saved or as an agent's `assess` names them."""
    kept = {name: column for name, column in columns.items() if name not in _RENAMED_COLUMNS}
    return kept | {new: columns[old] for old, new in _RENAMED_COLUMNS.items() if old in columns}


def _with_public_targets(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_public_targets(item) for item in node]
    if not isinstance(node, dict):
        return node
    migrated = {key: _with_public_targets(value) for key, value in node.items()}
    if isinstance(target := node.get("_target_"), str):
        migrated["_target_"] = MOVED_TARGETS.get(target.replace(":", "."), target)
    return migrated
