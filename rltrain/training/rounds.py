"""The two halves of a round: collecting, and learning."""

import math
import time
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch

from rltrain.config.schema import TrainerSettings
from rltrain.learning.model import Model
from rltrain.sampler.games.outcomes import outcome_rates
from rltrain.training.diagnosis import Diagnosis
from rltrain.training.evaluation import both_returns
from rltrain.training.protocols import CollectionStats, ExperienceSource, Learner
from rltrain.training.time_limit import TimeLimitDiscount
from rltrain.utils.errors import DivergedError, EnvError
from rltrain.utils.seeding import globals_state, restore_globals

_UPDATES_TO_JUDGE_BY, _SHARE_TO_FIND_A_REWARD = 64, 0.25
_STEPS_OF_AN_ENDLESS_ENV = 5000


class Rounds:
    """A round is: collect, store, then do the updates that are due.

    Either half can pause between any two steps and go on later, from a checkpoint too, with the same result.
    """

    def __init__(
        self,
        settings: TrainerSettings,
        source: ExperienceSource,
        learner: Learner,
        model: Model,
        generators: dict[str, np.random.Generator],
        score: str,
        data_updates: int = 0,
        discount: TimeLimitDiscount | None = None,
    ) -> None:
        """`generators` are those that the source and the learner were given. `score` is `env.score`.

        `data_updates` come before the first env step.
        """
        self._score, self._stats, self._discount = score, CollectionStats(), discount
        self.settings, self.source, self.learner, self.model = settings, source, learner, model
        self.phase: Literal["between", "collecting", "learning"] = "between"
        self.seconds = {"collect": 0.0, "store": 0.0}
        self.last_step = math.inf if learner.needs_whole_rounds else settings.total_steps
        self.diagnosis, self._generators = Diagnosis(model), generators
        self.data_updates, self.budget = data_updates, settings.total_steps or data_updates
        self._is_pretrained = bool(settings.init_from or data_updates)
        self._random_until = 0 if self._is_pretrained else settings.learning_starts or 0
        self._schedule_steps = settings.schedule_steps or self.budget

    @property
    def step(self) -> int:
        """The run's clock."""
        return self.source.env_steps if self.settings.total_steps else self.learner.updates

    @property
    def learns_from_data_alone(self) -> bool:
        return self.learner.updates < self.data_updates

    @property
    def updates(self) -> int:
        return self.learner.updates

    @property
    def progress(self) -> float:
        if min(step := self.step, self.budget) > self._schedule_steps:
            return self.model.agent.progress_when_extended
        return min(1.0, step / self._schedule_steps)

    @property
    def has_enough_updates(self) -> bool:
        """A shorter run is a smoke test, of which no learning is expected."""
        return self.updates >= _UPDATES_TO_JUDGE_BY

    def exploration(self) -> dict[str, float] | None:
        if self.source.env_steps < self._random_until:
            return None
        return self.model.agent.hyperparameters(self.progress, self.learner.updates)

    def collect(self, pause: Callable[[], bool]) -> None:
        if self.phase == "learning" or self.learner.updates < self.data_updates:
            return
        self.phase, started = "collecting", time.perf_counter()
        try:
            is_complete = self.source.collect(self, pause)
        except EnvError:
            # An env that chokes on a NaN action is not the one at fault.
            self.check_finite()
            raise
        collected = time.perf_counter()
        self.seconds["collect"] += collected - started
        if is_complete:
            if self._discount and not self._discount.is_settled:
                self._discount.observe(self.source.block)
            self.learner.store(self.source.block)
            self.diagnosis.observe_rewards(self.source.block)
            self.phase = "learning"
            self.seconds["store"] += time.perf_counter() - collected

    def learn(self, pause: Callable[[], bool]) -> None:
        if self.phase != "learning":
            if self.learns_from_data_alone:
                self._update(self.progress)
            return
        progress = self.progress
        self.source.publish()
        if self.learner.updates == self.data_updates:
            self.diagnosis.random_episodes = 0 if self._is_pretrained else self.source.counts()["episodes"]
        for _ in range(self.learner.updates_due(self.source.env_steps, self.data_updates)):
            if pause():
                return
            self._update(progress)
        # After the updates, so that an on-policy agent learns under the statistics that it acted with.
        self.model.normalizer.observe_states(self.model.state["normalizer"], self.source.block)
        self.phase = "between"

    def check_finite(self) -> None:
        if not self.learner.is_finite():
            raise self._diverged()

    def recent_return(self) -> float | None:
        """Of the last few training episodes, if any has ended."""
        self._gather()
        return self.diagnosis.recent_score

    def drain_scalars(self) -> dict[str, float]:
        """What has happened since the last call."""
        self._gather()
        stats, self._stats = self._stats, CollectionStats()
        counts, is_game = self.source.counts(), self.model.spec.is_game
        scalars = stats.info.means() | stats.scalars
        if episodes := stats.episodes:
            scalars["train/return"] = sum(episode.score for episode in episodes) / len(episodes)
            scalars["train/length"] = sum(episode.length for episode in episodes) / len(episodes)
            scalars |= {f"train/{name}": mean for name, mean in both_returns(episodes, self._score).items()}
            if is_game:
                scalars |= {f"train/{name}": rate for name, rate in outcome_rates(episodes).items()}
        if self.settings.total_steps:
            scalars["train/episodes"] = counts["episodes"]
        scalars["train/updates"] = self.updates
        if counts["env_restarts"]:
            scalars["train/env_restarts"] = counts["env_restarts"]
        if counts["engine_faults"] or is_game:
            scalars["train/engine_faults"] = counts["engine_faults"]
        batch, learned = self.learner.drain()
        self.diagnosis.observe_other_rewards(self.learner.other_rewards())
        if "agent/td_error" in learned:
            learned["agent/lr"] = self.model.agent.hyperparameters(self.progress, self.updates).get("lr", math.nan)
            learned |= {"agent/gamma": self._discount.gamma} if self._discount else {}
            self.diagnosis.check_values(learned, self.learner.reward_clip)
        if batch:
            self.diagnosis.check_observations(batch.states)
        is_due = self.has_enough_updates and self.progress >= _SHARE_TO_FIND_A_REWARD and not self.settings.init_from
        if is_due and (counts["episodes"] or self.source.env_steps >= _STEPS_OF_AN_ENDLESS_ENV):
            self.diagnosis.check_signal()
        return scalars | learned

    def state_dict(self) -> dict[str, Any]:
        return self.learner.state_dict() | {
            "phase": self.phase,
            "diagnosis": self.diagnosis.state_dict(),
            "time_limit": self._discount and self._discount.state_dict(),
            "sampler": self.source.state_dict(),
            "random": {name: random.bit_generator.state for name, random in self._generators.items()},
            "global_random": globals_state() | {"torch": torch.get_rng_state().numpy()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns any reasons why the resume is not exact."""
        self.phase = state["phase"]
        self.diagnosis.load_state_dict(state["diagnosis"])
        reasons = self.learner.load_state_dict(state) + self.source.load_state_dict(state["sampler"])
        if self._discount:
            self._discount.load_state_dict(state.get("time_limit"))
        for name, random in self._generators.items():
            random.bit_generator.state = state["random"][name]
        restore_globals(state["global_random"])
        torch.set_rng_state(torch.from_numpy(np.array(state["global_random"]["torch"])))
        return reasons

    def _update(self, progress: float) -> None:
        try:
            self.learner.update(progress)
        except DivergedError:
            raise self._diverged() from None

    def _gather(self) -> None:
        stats = self.source.drain()
        self.diagnosis.observe_episodes(stats.episodes)
        self._stats.episodes += stats.episodes
        self._stats.info.add_totals(stats.info)
        self._stats.scalars = stats.scalars | self._stats.scalars

    def _diverged(self) -> DivergedError:
        return DivergedError(
            f"Training diverged at {'step' if self.source.env_steps else 'update'} {self.source.env_steps or self.updates}: the loss or the weights are NaN or infinite. "
            "No checkpoint was overwritten. Try a lower agent.lr, or normalizer.observations=true."
        )
