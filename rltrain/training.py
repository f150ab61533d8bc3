"""One run's learning: what it holds, and the two halves of a round."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch

from rltrain.agents.model import Model
from rltrain.collection import Collection
from rltrain.errors import DivergedError, EnvError
from rltrain.execution.executor import Executor
from rltrain.execution.learner import Learner
from rltrain.games.outcomes import outcome_rates
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.device import DeviceReplay
from rltrain.replay.rollout import RolloutBuffer
from rltrain.seeding import derive_seed, globals_state, restore_globals
from rltrain.settings import Count, Natural, Positive, Range


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    """The `trainer` section, with derived values filled in. Periods are in env steps, summed over envs."""

    total_steps: Count
    schedule_steps: Count | None
    learning_starts: Natural | None
    updates_per_step: Positive | None
    batch_size: Annotated[int, Range(1, 1e7)]
    eval_every: Count | None
    eval_episodes: Count
    eval_envs: Count
    eval_max_steps: Count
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


class Training:
    """A round is: collect, store, then do the updates that are due.

    Either half can pause between any two steps and go on later, from a checkpoint too, with the same result.
    """

    def __init__(
        self,
        settings: TrainerSettings,
        build_collection: Callable[[np.random.Generator], Collection],
        buffer: ReplayBuffer | RolloutBuffer,
        model: Model,
        executor: Executor,
        seed: int,
    ) -> None:
        """`build_collection` takes the generator to act with."""
        self.settings, self.buffer, self.model, self.executor = settings, buffer, model, executor
        self.updates = 0
        self.phase: Literal["between", "collecting", "learning"] = "between"
        self.seconds = dict.fromkeys(("collect", "store", "sample", "update"), 0.0)
        self._random = {name: np.random.default_rng(derive_seed(seed, name)) for name in ("acting", "learning")}
        self.collection = build_collection(self._random["acting"])
        batch = buffer.empty_batch(settings.batch_size, model.has_masks)
        on_device = buffer if isinstance(buffer, DeviceReplay) else None
        self._learner = Learner(model, batch, executor, self._random["learning"], on_device, settings.bf16)
        if isinstance(buffer, RolloutBuffer):
            buffer.assess = self._learner.bind_assessment()
        self._random_until = 0 if settings.init_from else settings.learning_starts or 0
        # A rollout cut short would give a last update unlike all the others.
        self.last_step = float("inf") if isinstance(buffer, RolloutBuffer) else settings.total_steps
        self._schedule_steps = settings.schedule_steps or settings.total_steps
        self._reported_updates = 0

    @property
    def progress(self) -> float:
        return min(1.0, self.collection.env_steps / self._schedule_steps)

    def exploration(self) -> dict[str, float] | None:
        if self.collection.env_steps < self._random_until:
            return None
        return self.model.agent.hyperparameters(self.progress, self.updates)

    def collect(self, pause: Callable[[], bool]) -> None:
        if self.phase == "learning":
            return
        self.phase, started = "collecting", time.perf_counter()
        try:
            is_complete = self.collection.collect(self, pause)
        except EnvError:
            # An env that chokes on a NaN action is not the one at fault.
            self.check_finite()
            raise
        collected = time.perf_counter()
        self.seconds["collect"] += collected - started
        if not is_complete:
            return
        model, block = self.model, self.collection.block
        # Before the updates, or the first round's would fit values to unscaled rewards.
        model.normalizer.observe_rewards(model.state["normalizer"], block, model.agent.gamma, self.buffer.reward_clip)
        self.buffer.add_block(block)
        self.phase = "learning"
        self.seconds["store"] += time.perf_counter() - collected

    def learn(self, pause: Callable[[], bool]) -> None:
        if self.phase != "learning":
            return
        buffer, batch, progress, clock = self.buffer, self._learner.batch, self.progress, time.perf_counter
        self.collection.publish()
        for _ in range(self._updates_due()):
            if pause():
                return
            started = clock()
            buffer.sample(self.settings.batch_size, batch)
            sampled = clock()
            errors = self._learner.update(progress, self.updates)
            updated = clock()
            try:
                buffer.update_priorities(self._learner.indices, errors)
            except DivergedError:
                raise self._diverged() from None
            self.updates += 1
            self.seconds["update"] += updated - sampled
            self.seconds["sample"] += clock() - updated + sampled - started
        # After the updates, so that an on-policy agent learns under the statistics that it acted with.
        self.model.normalizer.observe_states(self.model.state["normalizer"], self.collection.block)
        self.phase = "between"

    def check_finite(self) -> None:
        if not self.model.is_finite() or getattr(self.buffer, "has_diverged", False):
            raise self._diverged()

    def drain_scalars(self) -> dict[str, float]:
        """What has happened since the last call."""
        news, counts, is_game = self.collection.drain(), self.collection.counts(), self.model.spec.is_game
        scalars = {tag: total / count for tag, (total, count) in news.info.items() if count} | news.scalars
        if episodes := news.episodes:
            scalars["train/return"] = sum(episode.score for episode in episodes) / len(episodes)
            scalars["train/length"] = sum(episode.length for episode in episodes) / len(episodes)
            if is_game:
                scalars |= {f"train/{name}": rate for name, rate in outcome_rates(episodes).items()}
        scalars["train/episodes"] = counts["episodes"]
        scalars["train/updates"] = self.updates
        if counts["env_restarts"]:
            scalars["train/env_restarts"] = counts["env_restarts"]
        if counts["engine_faults"] or is_game:
            scalars["train/engine_faults"] = counts["engine_faults"]
        # The batch describes the buffer only if it was drawn since the last call, in this process.
        batch = self._learner.batch if self.updates > self._reported_updates else None
        self._reported_updates = self.updates
        scalars |= {f"replay/{name}": value for name, value in self.buffer.statistics(batch).items()}
        return scalars | self._learner.drain_metrics()

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "phase": self.phase,
            "optimizers": {name: part for name, part in self.model.arrays().items() if name.endswith("optimizer")},
            "running_returns": self.model.normalizer.returns,
            "learner": self._learner.state_dict(),
            "sampler": self.collection.state_dict(),
            "buffer": self.buffer.state_views(),
            "random": {name: random.bit_generator.state for name, random in self._random.items()},
            "global_random": globals_state() | {"torch": torch.get_rng_state().numpy()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns any reasons why the resume is not exact. The model's weights are loaded apart."""
        self.updates = self._reported_updates = state["updates"]
        self.phase = state["phase"]
        self.model.load(state["optimizers"])
        self.model.normalizer.returns = np.array(state["running_returns"])
        self._learner.load_state_dict(state["learner"])
        self.buffer.load_state_dict(state["buffer"])
        reasons = self.collection.load_state_dict(state["sampler"])
        for name, random in self._random.items():
            random.bit_generator.state = state["random"][name]
        restore_globals(state["global_random"])
        torch.set_rng_state(torch.from_numpy(np.array(state["global_random"]["torch"])))
        return reasons

    def _updates_due(self) -> int:
        if isinstance(self.buffer, RolloutBuffer):
            return self.buffer.batches_left
        return (
            self.settings.replay_updates_by(self.collection.env_steps) - self.updates if self.buffer.can_sample else 0
        )

    def _diverged(self) -> DivergedError:
        return DivergedError(
            f"Training diverged at step {self.collection.env_steps}: the loss or the weights are NaN or infinite. "
            "No checkpoint was overwritten. Try a lower agent.lr, or normalizer.observations=true."
        )
