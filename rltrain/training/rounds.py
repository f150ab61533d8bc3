"""The two halves of a round: collecting, and learning."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch

from rltrain.learning.model import Model
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.training.diagnosis import Diagnosis
from rltrain.training.hidden_state import Finding, find_hidden_state
from rltrain.training.horizon import Horizon
from rltrain.training.learner import Learner
from rltrain.training.plateau import Plateau
from rltrain.training.played import episode_means
from rltrain.training.schedule import Schedule
from rltrain.training.sources import ExperienceSource
from rltrain.utils.errors import DivergedError, EnvError
from rltrain.utils.seeding import globals_state, restore_globals

_SIGNAL_STEPS = 100_000


class Rounds:
    """A round is: collect, store, then do the updates that are due.

    Either half can pause between any two steps and go on later, from a checkpoint too, with the same result.
    """

    def __init__(
        self,
        schedule: Schedule,
        source: ExperienceSource,
        learner: Learner,
        model: Model,
        diagnosis: Diagnosis,
        generators: dict[str, np.random.Generator],
        score: str,
        horizon: Horizon,
    ) -> None:
        """`generators` are those that the source and the learner were given. `score` is `env.score`."""
        self.schedule, self.source, self.learner, self.model = schedule, source, learner, model
        self.diagnosis, self._generators, self._score = diagnosis, generators, score
        self._horizon, self._plan = horizon, schedule.plan
        self.plateau = (
            Plateau(self._plan, diagnosis, model.spec.is_game, bool(model.agent.limits))
            if self._plan.budget.rule == "plateau"
            else None
        )
        self.collect_seconds = 0.0
        """Since it was built, whereas the loop clears `seconds`."""
        self._round_seconds = 0.0
        """How long a round has lately taken to collect, if that can overlap with updates."""
        self._published_updates, self._round_start, self._round_exploration = -1, 0, dict[str, float]()
        self.phase: Literal["between", "collecting", "learning"] = "between"
        self.seconds, self.last_step = {"collect": 0.0, "store": 0.0}, math.inf
        self.tests_for_hidden_state = False
        self.hidden_state: Finding | None = None
        """Once it is set, this model is to be replaced by one with history, before its first update."""

    @property
    def updates(self) -> int:
        return self.learner.updates

    def exploration(self) -> dict[str, float] | None:
        if self.source.env_steps < self._plan.learning_starts and self.schedule.warms_up_at_random:
            return None
        if not self.source.lags:
            return self._exploration_at(self.schedule.progress(), self.learner.updates)
        # Like the weights, they stay fixed for a round. They are those of the update before it.
        if not self._round_exploration:
            progress, updates = self._plan.progress(self._round_start), self.learner.updates
            self._round_exploration = self._exploration_at(progress, updates and updates - 1)
        return self._round_exploration

    def _exploration_at(self, progress: float, updates: int) -> dict[str, float]:
        hyper = self.model.hyperparameters(progress, updates)
        if self.learner.novelty.is_on and "epsilon" in hyper:
            hyper = hyper | {"epsilon": max(hyper["epsilon"], self.learner.novelty.least_epsilon(progress))}
        return hyper | self.learner.multipliers.exploration() if self.learner.multipliers else hyper

    def advance(self, pause_collecting: Callable[[], bool], pause_learning: Callable[[], bool]) -> None:
        """Goes on to the end of the round, or does one update on a data set alone.

        The round's last updates may go on after it returns. `check_finite` waits for them.
        """
        try:
            if self.learner.updates < self._plan.data_updates:
                self.learner.update(self.schedule.progress())
            elif self.phase == "learning" or self._collect(pause_collecting):
                self._learn(pause_learning)
        except DivergedError:
            raise self._diverged() from None

    def check_finite(self) -> None:
        with contextlib.suppress(DivergedError):
            self.learner.wait()
            if self.learner.is_finite():
                return
        raise self._diverged()

    def drain_scalars(self) -> dict[str, float]:
        """What has happened since the last call."""
        stats = self.source.drain()
        self.diagnosis.observe_episodes(stats.episodes)
        if self.learner.multipliers:
            self.learner.multipliers.statistics.note_keys(stats.info)
        counts, is_game, progress = self.source.counts(), self.model.spec.is_game, self.schedule.progress()
        train = episode_means(stats.episodes, self._score, is_game) if stats.episodes else {}
        totals = {name: counts[name] for name in ("episodes", "env_restarts", "engine_faults")}
        shown_at_zero = {"episodes": self.source.env_steps > 0, "engine_faults": is_game}
        train |= {name: total for name, total in totals.items() if total or shown_at_zero.get(name)}
        train["updates"] = self.updates
        batch, learned = self.learner.drain()
        if "agent/td_error" in learned:
            learned["agent/lr"] = self.model.agent.hyperparameters(progress, self.updates).get("lr", math.nan)
            learned |= {"agent/gamma": self.model.agent.gamma} if self._horizon.adapts_gamma else {}
        if self.learner.novelty.is_on and "agent/epsilon" in learned:
            learned["agent/epsilon"] = max(learned["agent/epsilon"], self.learner.novelty.least_epsilon(progress))
        self.diagnosis.check_learning(self.learner.buffer, batch, learned)
        # A run that waits for its first reward holds its progress back.
        done = self.source.env_steps / _SIGNAL_STEPS if self.plateau else progress
        self.diagnosis.check_signal(self.updates, done, counts["episodes"], self.source.env_steps)
        if self.model.spec.is_team and self.updates:
            self.diagnosis.refuse_zero_sum(stats.info, counts["episodes"], self.source.env_steps)
        return stats.info.means() | stats.scalars | {f"train/{name}": value for name, value in train.items()} | learned

    def state_dict(self) -> dict[str, Any]:
        return self.learner.state_dict() | {
            "phase": self.phase,
            "round_start": self._round_start,
            "plan": self._plan.state_dict(),
            "plateau": self.plateau and self.plateau.state_dict(),
            "diagnosis": self.diagnosis.state_dict(),
            **self._horizon.state_dict(),
            "sampler": self.source.state_dict(),
            "random": {name: random.bit_generator.state for name, random in self._generators.items()},
            "global_random": globals_state() | {"torch": torch.get_rng_state().numpy()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns any reasons why the resume is not exact."""
        self.phase, self._round_start = state["phase"], state.get("round_start", 0)
        self._plan.load_state_dict(state.get("plan"))
        if self.plateau:
            self.plateau.load_state_dict(state.get("plateau"))
        self.diagnosis.load_state_dict(state["diagnosis"])
        self._horizon.load_state_dict(state)
        reasons = self.learner.load_state_dict(state) + self.source.load_state_dict(state["sampler"])
        for name, random in self._generators.items():
            random.bit_generator.state = state["random"][name]
        restore_globals(state["global_random"])
        torch.set_rng_state(torch.from_numpy(np.array(state["global_random"]["torch"])))
        return reasons

    def _collect(self, pause: Callable[[], bool]) -> bool:
        if self.phase == "between":
            self._round_start = self.source.env_steps
        self.phase, self._round_exploration, started = "collecting", {}, time.perf_counter()
        # A rollout cut short would give a last update unlike all the others.
        self.last_step = math.inf if self.learner.is_on_policy else self._plan.length
        if self.learner.multipliers:
            self.learner.multipliers.publish()
        if not self.source.env_steps:
            # Any updates on a data set alone are done by now.
            self.source.publish()
        try:
            is_complete = self.source.collect(self, pause)
        except EnvError:
            # An env that fails on a NaN action is not the one at fault.
            self.check_finite()
            raise
        self.seconds["collect"] += (taken := time.perf_counter() - started)
        self.collect_seconds += taken
        self.learner.wait()
        if is_complete:
            collected = time.perf_counter()
            self._store(self.source.block)
            self.diagnosis.observe_rewards(self.source.block)
            if self.source.lags:
                self._round_seconds += (taken - self._round_seconds) / 8
                self._publish()
            self.phase = "learning"
            self.seconds["store"] += time.perf_counter() - collected
        return is_complete

    def _store(self, block: TrajectoryBlock) -> None:
        if adapts := not self._horizon.is_fixed:
            self._horizon.before_storing(block)
        if multipliers := self.learner.multipliers:
            multipliers.observe(block, self.schedule.progress(), is_learning=self.updates > 0)
            if multipliers.statistics.is_overdue(is_last_step=self.source.env_steps >= self.last_step):
                multipliers.statistics.note_keys(self.source.drain().info)
                raise multipliers.statistics.refusal()
        self.learner.store(block)
        if adapts:
            self._horizon.after_storing(
                block, self.source.env_steps < self._plan.learning_starts, self.schedule.progress()
            )

    def _publish(self) -> None:
        """Gives the next round all that it acts with, so that it depends on none of this round's updates."""
        learner = self.learner
        if learner.observes_states:
            learner.observe_states(self.source.block, self.schedule.progress(), may_wait=True)
        if learner.multipliers:
            learner.multipliers.publish()
        if learner.multipliers or learner.updates != self._published_updates:
            self._published_updates = learner.updates
            self.source.publish()

    def _learn(self, pause: Callable[[], bool]) -> None:
        progress = self._plan.progress(self.source.env_steps)
        if self.learner.updates == self._plan.data_updates:
            is_pretrained = self.learner.updates or self.diagnosis.has_initial_weights
            self.diagnosis.random_episodes = 0 if is_pretrained else self.source.counts()["episodes"]
        due = self.learner.updates_due(self._plan.updates_by(self.source.env_steps))
        while due > 0:
            if pause() or (self.tests_for_hidden_state and self._finds_hidden_state()):
                return
            due -= self.learner.update_some(due, progress, self._round_seconds)
        if self.learner.observes_states and not self.source.lags:
            # After the updates, so that an on-policy agent learns under the statistics that it acted with.
            self.learner.observe_states(self.source.block, progress)
        self.phase = "between"

    def _finds_hidden_state(self) -> bool:
        """Before the first update after a warm-up. The test depends on replay alone, so a resume decides the same."""
        if self.source.env_steps < self._plan.learning_starts:
            return False
        self.tests_for_hidden_state, start = False, self._plan.state.warm_up_start
        if self.updates <= (self._plan.updates_by(0) if start else 0):
            steps = self.source.env_steps - start
            self.hidden_state = find_hidden_state(self.learner.buffer.ring, self.model.spec, steps)
        return self.hidden_state is not None

    def _diverged(self) -> DivergedError:
        where = f"step {self.source.env_steps}" if self.source.env_steps else f"update {self.updates}"
        return DivergedError(
            f"Training diverged at {where}: the loss or the weights are NaN or infinite. No checkpoint was overwritten. "
            "Try a lower agent.lr, or normalizer.observations=true."
        )
