"""A run's length. It is in env steps, or for an *offline* run, which takes none, in updates."""

from collections.abc import Mapping
from typing import Any


def has_env(config: Mapping[str, Any]) -> bool:
    """A builder of a user's own may take no id."""
    return config["env"].get("id", "") is not None


def is_offline(config: Mapping[str, Any]) -> bool:
    return not config["trainer"]["total_steps"]


def budget_of(config: Mapping[str, Any]) -> int:
    return int(config["trainer"]["total_steps"] or config["data"]["updates"])


def with_budget(config: dict[str, Any], budget: int) -> dict[str, Any]:
    section, key = ("data", "updates") if is_offline(config) else ("trainer", "total_steps")
    return config | {section: config[section] | {key: budget}}


def clock_of(saved: Mapping[str, Any]) -> tuple[int, str]:
    """How far a summary or a policy has come, and in what unit."""
    env_steps, updates = saved.get("env_steps", 0), saved.get("updates", 0)
    return (updates, "update") if updates and not env_steps else (env_steps, "step")


def position_of(saved: Mapping[str, Any]) -> str:
    return "{1} {0:,}".format(*clock_of(saved))


def length_of(saved: Mapping[str, Any]) -> str:
    return "{:,} {}s".format(*clock_of(saved))
