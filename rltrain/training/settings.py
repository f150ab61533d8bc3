"""The `trainer` section of a config."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rltrain.utils.settings import Count, Episodes, Natural, Range


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    """With derived values filled in. Periods are in env steps, summed over envs, or with no `total_steps`, in updates."""

    total_steps: Annotated[int, Range(0, 1e12)]
    schedule_steps: Count | None
    learning_starts: Natural | None
    updates_per_step: Annotated[float, Range(0, 10_000, excludes_low=True)] | None
    batch_size: Annotated[int, Range(1, 1e7)]
    eval_every: Count | None
    eval_episodes: Episodes
    eval_envs: Annotated[int, Range(0, 100_000)]
    eval_max_steps: Count | None
    eval_stochastic: bool
    eval_video: bool
    opponent: str
    eval_opponent: str
    timeout_reward: Annotated[float, Range(-1e30, 0)]
    stop_at_return: float | None
    log_every: Count
    checkpoint_every: Count | Literal["auto"]
    init_from: str | None
    threads: Annotated[int, Range(1, 1024)]
    compile: bool | Literal["auto", "eager"]
    bf16: bool
    tf32: bool
    overlap: bool
    replay_on: Literal["auto", "device", "host"]

    def replay_updates_by(self, env_steps: int) -> int:
        # The nudge keeps 0.1 times 30 from rounding down to 2.
        return int(max(0, env_steps - (self.learning_starts or 0)) * (self.updates_per_step or 0) + 1e-9)
