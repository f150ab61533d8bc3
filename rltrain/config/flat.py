"""A run's config as the flat keys that people compare runs by."""

from collections.abc import Mapping
from typing import Any

from rltrain.utils.trees import walk

INCIDENTAL = (
    "device", "logger.", "sampler.mode", "sampler.num_workers", "sampler.env_timeout_seconds", "sampler.max_",
    "sampler.address", "sampler.cpus_per_actor", "trainer.log_every", "trainer.checkpoint_every", "trainer.eval_every",
    "trainer.eval_video", "trainer.compile", "trainer.threads", "tag",
)  # fmt: skip
"""The prefixes of the keys that do not change a score, apart from rounding."""


def flattened(config: dict[str, Any]) -> dict[str, Any]:
    """Null counts as not set. A derived gamma is shown as `auto`, since unlike a typed one it follows the time limit."""
    flat = {".".join(map(str, path)): value for path, value in walk(config)}
    return flat | {"agent.gamma": "auto"} if "agent.gamma" in flat.pop("derived", ()) else flat


def settings_of(config: dict[str, Any]) -> dict[str, Any]:
    """A built-in class is shown by the name of its option, such as `agent: dqn`."""
    flat = flattened(config)
    settings = {key: value for key, value in flat.items() if not (key.endswith("._target_") and _is_ours(value))}
    agent = config["agent"]["_target_"]
    options = {
        "agent": agent.rpartition(".")[2].lower() if _is_ours(agent) else agent,
        "buffer": buffer_option(config["buffer"]),
    }
    settings.pop("agent._target_", None)
    if optimizer := settings.pop("optimizer._target_", None):
        options["optimizer"] = optimizer.rpartition(".")[2].lower() if optimizer.startswith("torch.") else optimizer
    return options | settings


def buffer_option(buffer: Mapping[str, Any]) -> str:
    if "epochs" in buffer:
        return "rollout"
    return "lap" if buffer.get("min_priority") else "per" if buffer.get("per") else "uniform"


def _is_ours(target: Any) -> bool:
    return str(target).startswith("rltrain.")
