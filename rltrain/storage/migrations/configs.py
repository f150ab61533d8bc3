"""A run's config, wherever it is stored."""

import copy
from typing import Any

LATER_KEYS: dict[str, Any] = {
    "env.eval_kwargs": {},
    "env.index_kwarg": None,
    "env.drop_keys": [],
    "env.score": "inner",
    "trainer.eval_stochastic": False,
    "data": {"source": None, "updates": None, "share": None},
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
}


def migrate_config(config: dict[str, Any], saved_format: int) -> dict[str, Any]:
    """`config` is a whole config, or the sections that a policy keeps."""
    if saved_format >= 3:
        return config
    migrated: dict[str, Any] = _with_public_targets(config)
    for key, default in LATER_KEYS.items():
        section, _, name = key.rpartition(".")
        # Only a whole config, which has a trainer, gains a whole section.
        holder = migrated.get(section) if section else "trainer" in migrated and migrated
        # A user's own class was written without the key.
        if isinstance(holder, dict) and str(holder.get("_target_", "rltrain.")).startswith("rltrain."):
            holder.setdefault(name, copy.deepcopy(default))
    gamma_was_auto = migrated["agent"].pop("follows_time_limit", False)
    migrated.get("normalizer", {}).pop("unit_free", None)
    if "trainer" in migrated:
        migrated["derived"] = ["agent.gamma"] if gamma_was_auto else []
        for section in ("trainer", "data", "sampler"):
            migrated[section].pop("_target_", None)
        env, trainer = migrated["env"], migrated["trainer"]
        if env.get("id") == "rltrain.envs.weiss:Weiss":
            env["id"] = "rltrain:Weiss"
        # 10,000 was the default. It stays where it cut episodes short, since the stored scores are of cut episodes.
        if trainer.get("eval_max_steps") == 10_000 and (env.get("max_episode_steps") or 0) <= 10_000:
            trainer["eval_max_steps"] = None
    return migrated


def _with_public_targets(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_public_targets(item) for item in node]
    if not isinstance(node, dict):
        return node
    migrated = {key: _with_public_targets(value) for key, value in node.items()}
    if isinstance(target := node.get("_target_"), str):
        migrated["_target_"] = MOVED_TARGETS.get(target.replace(":", "."), target)
    return migrated
