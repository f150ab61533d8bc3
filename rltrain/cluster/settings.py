"""The `sampler` section of `sampler=ray`."""

from dataclasses import dataclass
from typing import Any, Literal

from rltrain.settings import Count, Fraction, Natural, NonNegative, Positive

EXPLORATION_KEYS = ("epsilon", "exploration_noise")
"""The hyperparameters that `exploration_spread` applies to."""


@dataclass(frozen=True, kw_only=True)
class RaySettings:
    mode: Literal["ray"]
    num_envs: Count
    steps_per_collect: Count
    num_workers: Count | None
    env_timeout_seconds: Positive | None
    max_restarts: Natural
    max_fault_rate: Fraction
    address: str | None
    cpus_per_actor: NonNegative
    weights_every_updates: Count
    rounds_ahead: Count
    exploration_spread: NonNegative


def on_ray(config: dict[str, Any]) -> bool:
    return bool(config["sampler"].get("mode") == "ray")


def inline(config: dict[str, Any], num_envs: int) -> dict[str, Any]:
    """The config of some of a Ray run's envs in one process: an actor's, or those of evaluation."""
    shared = ("steps_per_collect", "env_timeout_seconds", "max_restarts", "max_fault_rate", "hook")
    sampler = {"_target_": "rltrain.sampling.sampler.DirectSampler.from_settings", "mode": "inline"}
    sampler |= {name: config["sampler"][name] for name in shared}
    return config | {"sampler": sampler | {"num_envs": num_envs, "num_workers": None}}
