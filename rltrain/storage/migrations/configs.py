"""A run's config, wherever it is stored."""

import copy
import re
from typing import Any

from rltrain.utils.trees import TreePath, map_text

LATER_KEYS: dict[str, Any] = {
    "env.eval_kwargs": {},
    "env.index_kwarg": None,
    "env.drop_keys": [],
    "env.score": "inner",
    "env.max_action_change": None,
    "trainer.eval_stochastic": False,
    "trainer.max_time": None,
    "trainer.schedule_ends": None,
    "data": {"_target_": "rltrain.DataSettings", "source": None, "updates": None, "share": None},
    "data.clip_actions": False,
    "limits": {},
    "trainer.verdict_steps": None,
    **{f"data.{key}": None for key in ("observations", "actions", "reward", "time", "episode", "terminal", "missing")},
    "optimizer": {
        "_target_": "torch.optim.Adam",
        "weight_decay": None,
        "spare_biases_and_norms": False,
        "schedule": "linear",
        "warmup_updates": 0,
    },
}
"""Each key that the first release lacked, with the value under which a run behaves as it did then."""

# Formats 1 and 2 may name each of these classes by its module, and not as `rltrain.Name`.
_MODULE_OF_A_PUBLIC_NAME = re.compile(
    r"^rltrain(\.[a-z]+)+(?=[.:]((Atari|Gym|MinAtar|PettingZoo)Envs|Weiss|Encoder|Normalizer|(Replay|Rollout)Buffer"
    r"|Lap|PerConfig|(No|TensorBoard)Logger|StepsHook|(Ray|Trainer)Settings|DirectSampler\.from_settings)$)"
)


def config_format(content: bytes) -> int:
    """Of a `config.yaml`, which names its format from 3 on."""
    return int(match[1]) if (match := re.search(rb"# rltrain format (\d+)", content)) else 2


def migrate_composed(config: dict[str, Any]) -> dict[str, Any]:
    """An older run's `config.yaml` may serve as a new run's config. Hydra drops the comment that names its format."""
    trainer, data = config.get("trainer"), config.get("data", {})
    is_older = isinstance(trainer, dict) and "_target_" in trainer and isinstance(data, dict)
    return migrate_config(config, 2) if is_older and "clip_actions" not in data else config


def migrate_config(config: dict[str, Any], saved_format: int) -> dict[str, Any]:
    """`config` is a whole config, or the sections that a policy keeps."""
    if saved_format >= 3:
        return config
    migrated: dict[str, Any] = map_text(_public_name, config)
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
        if migrated["sampler"]["_target_"] == "rltrain.RaySettings":
            migrated["sampler"]["_target_"] = "rltrain.DirectSampler.from_settings"
        env, trainer = migrated["env"], migrated["trainer"]
        # 10,000 was the default. It stays where it cut episodes short, since the stored scores are of cut episodes.
        if trainer.get("eval_max_steps") == 10_000 and (env.get("max_episode_steps") or 0) <= 10_000:
            trainer["eval_max_steps"] = None
        if not str(migrated.get("device")).startswith("cuda"):
            # The key had no effect on the CPU.
            trainer["overlap"] = False
        _let_follow_the_budget(migrated)
    return migrated


def _let_follow_the_budget(config: dict[str, Any]) -> None:
    """Formats 1 and 2 stored the values that the budget gave, and not that it had given them. An extension needs to know."""
    trainer, buffer, data_updates = config["trainer"], config["buffer"], config["data"]["updates"] or 0
    steps, starts, rate = (trainer.get(name) for name in ("total_steps", "learning_starts", "updates_per_step"))
    if trainer.get("schedule_steps") != (steps or data_updates) or "auto" in (steps, starts, rate):
        return
    trainer["schedule_steps"] = None
    updates = data_updates + int(max(0, steps - (starts or 0)) * (rate or 0) + 1e-9)
    if (buffer.get("per") or {}).get("n_opts_final") == max(1, updates):
        config["derived"].append("buffer.per.n_opts_final")
    if "hold_steps" in config["agent"] and buffer.get("capacity") == max(steps * 3 // 4, 10_000):
        config["derived"].append("buffer.capacity")


def _public_name(path: TreePath, text: str) -> str:
    return _MODULE_OF_A_PUBLIC_NAME.sub("rltrain", text) if path[-1] in ("_target_", "id") else text
