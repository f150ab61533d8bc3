"""The `sampler` section of `sampler=ray`."""

from dataclasses import dataclass
from typing import Literal

from rltrain.learning.agent import Agent
from rltrain.utils.errors import SettingError
from rltrain.utils.settings import Count, EnvCount, Fraction, Natural, NonNegative, Positive, Repeats, WorkerCount

EXPLORATION_KEYS = ("epsilon", "exploration_noise")
"""The hyperparameters that `exploration_spread` applies to."""


@dataclass(frozen=True, kw_only=True)
class RaySettings:
    mode: Literal["ray"]
    num_envs: EnvCount
    steps_per_collect: Count
    num_workers: WorkerCount | None
    env_timeout_seconds: Positive | None
    max_restarts: Natural
    max_fault_rate: Fraction
    address: str | None
    cpus_per_actor: NonNegative
    weights_every_updates: Count
    rounds_ahead: Repeats
    exploration_spread: NonNegative

    def __post_init__(self) -> None:
        if (actors := self.num_workers or 1) > self.num_envs:
            raise SettingError("num_workers", f"each actor needs an env. Add sampler.num_envs={actors}, or more.")

    def check_agent(self, agent: Agent) -> None:
        name = type(agent).__name__
        if agent.is_on_policy:
            raise SettingError(
                "sampler", f"{name} must act with its newest weights, and Ray actors lag. Use sampler=processes."
            )
        if self.exploration_spread and not agent.hyperparameters(0, 0).keys() & EXPLORATION_KEYS:
            raise SettingError("sampler.exploration_spread", f"is unused, since {name} has no exploration rate.")
