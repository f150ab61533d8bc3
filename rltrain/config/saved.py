"""A run's `config.yaml`, and which of its settings may change when the run goes on."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rltrain.config.flat import flattened
from rltrain.config.secrets import revealed, variables_in
from rltrain.storage.migrations import LATER_KEYS
from rltrain.utils.budget import budget_of, is_offline
from rltrain.utils.errors import RltrainError

# None of these changes what is learned from a given step.
_FREE = {
    "trainer": (
        "total_steps",
        "stop_at_return",
        "eval_every",
        "eval_episodes",
        "eval_envs",
        "eval_max_steps",
        "eval_stochastic",
        "eval_video",
        "log_every",
        "checkpoint_every",
    ),
    "sampler": (
        *("mode", "num_workers", "env_timeout_seconds", "max_restarts", "max_fault_rate"),
        *("address", "cpus_per_actor", "rounds_ahead", "weights_every_updates"),
    ),
}
_OFFLINE_BUDGET = "data.updates, offline"
DEVICE_KEYS = ("device", "trainer.tf32", "trainer.overlap", "trainer.replay_on")
"""These may change too. No resume is exact that involves a GPU."""


def config_text(config: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(config)


def check_same_run(saved: dict[str, Any], config: dict[str, Any], step: int, folder: Path) -> None:
    before, after = flat_settings(saved), flat_settings(config)
    if len({before.get("data.hash"), after.get("data.hash")} - {None}) > 1:
        raise RltrainError(
            f"data.source has changed since the run in {folder} began. Put the old data back, or train in a new folder."
        )
    changes = [
        f"{key}: {before.get(key, _default(key))} -> {after.get(key, _default(key))}"
        for key in before | after
        if before.get(key) != after.get(key)
        and not is_free(key)
        and not _was_stored_by_value(before.get(key), after.get(key))
        and not _has_moved(key, before.get(key), after.get(key))
    ]
    if bool(saved["trainer"]["eval_envs"]) != bool(config["trainer"]["eval_envs"]):
        # Lending the envs cuts episodes, and so changes what is learned.
        changes.append(f"trainer.eval_envs: {saved['trainer']['eval_envs']} -> {config['trainer']['eval_envs']}")
    was, now, key = budget_of(saved), budget_of(config), "data.updates" if is_offline(saved) else "trainer.total_steps"
    if is_offline(saved) != is_offline(config):
        changes = [change for change in changes if not change.startswith("data.updates")]
        changes.append(f"trainer.total_steps: {saved['trainer']['total_steps']} -> {config['trainer']['total_steps']}")
    # An extension may be taken back, as far as it has not been trained yet.
    elif now < (least := min(was, max(step, saved["trainer"]["schedule_steps"] or was))):
        changes.append(f"{key}: {was} -> {now} (it must be at least {least})")
    if changes:
        raise RltrainError(
            f"{folder} holds a run with other settings. Undo these changes, go on as it was with rltrain resume, or train in a new folder, "
            "from this run's weights if you like (trainer.init_from).\n  " + "\n  ".join(changes)
        )


def _default(key: str) -> Any:
    return LATER_KEYS.get(key) or "(not set)"


def _was_stored_by_value(before: Any, after: Any) -> bool:
    """Formats 1 and 2 stored the value of a secret, where the same command now gives its reference."""
    return bool(variables_in(after)) and before == revealed(after)


def _has_moved(key: str, before: Any, after: Any) -> bool:
    """An opponent's folder. The checkpoint knows its weights, and tells if they are others now."""
    are_folders = key.endswith("opponent") and all(Path(str(name)).is_absolute() for name in (before, after))
    return are_folders and not Path(before).exists()


def flat_settings(config: dict[str, Any]) -> dict[str, Any]:
    """NaN becomes text, so that it equals itself. Null counts as not set, except to an env."""
    flat = {key: "nan" if value != value else value for key, value in flattened(config).items()}
    if is_offline(config):
        flat[_OFFLINE_BUDGET] = flat.pop("data.updates")
    # A user's own class may or may not have been given a later key's default.
    flat = {key: value for key, value in flat.items() if LATER_KEYS.get(key, ...) != value}
    return flat | {
        f"env.kwargs.{key}": "null" for key, value in (config["env"].get("kwargs") or {}).items() if value is None
    }


def is_free(key: str) -> bool:
    section, _, name = key.partition(".")
    # The data's hash says whether it is the same.
    if key.startswith("env.eval_kwargs.") or key in (_OFFLINE_BUDGET, "data.source"):
        return True
    return section in ("logger", "tag", "tags") or key in DEVICE_KEYS or name in _FREE.get(section, ())


def goal_of(config: dict[str, Any]) -> dict[str, Any]:
    goal = {key: config["trainer"][key] for key in ("total_steps", "stop_at_return")}
    return goal | {"data_updates": budget_of(config)} if is_offline(config) else goal
