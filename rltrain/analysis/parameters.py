"""A run's config as the flat keys that people compare runs by."""

from typing import Any

from rltrain.trees import walk


def settings_of(config: dict[str, Any]) -> dict[str, Any]:
    """Built-in classes give way to the names of their options, such as `agent: dqn`."""
    flat = {".".join(map(str, path)): value for path, value in walk(config)}
    settings = {key: value for key, value in flat.items() if not (key.endswith("._target_") and _is_ours(value))}
    agent = config["agent"]["_target_"]
    options = {"agent": agent.rpartition(".")[2].lower() if _is_ours(agent) else agent, "buffer": buffer_option(config)}
    settings.pop("agent._target_", None)
    return options | settings


def buffer_option(config: dict[str, Any]) -> str:
    buffer = config["buffer"]
    if "epochs" in buffer:
        return "rollout"
    return "lap" if buffer.get("min_priority") else "per" if buffer.get("per") else "uniform"


def _is_ours(target: Any) -> bool:
    return str(target).startswith("rltrain.")
