"""Where the loop's experience comes from. Ray's actors are one more source, in `distributed/`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rltrain.backends.executor import Executor
from rltrain.learning.actor import Actor
from rltrain.learning.feeds import Hold
from rltrain.learning.model import Model
from rltrain.sampler.direct import DirectSampler
from rltrain.sampler.episodes import Episode
from rltrain.sampler.random_play import random_actions, random_draws
from rltrain.specs.info import InfoTotals
from rltrain.specs.limits import IS_GREEDY
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import Array, Tree, assign


class CollectionPlan(Protocol):
    @property
    def updates(self) -> int: ...

    @property
    def last_step(self) -> float:
        """The env step at which a round is cut short."""

    def exploration(self) -> dict[str, float] | None:
        """The agent's hyperparameters now, or `None` while actions are to be random."""


@dataclass
class CollectionStats:
    """What has happened since the last drain."""

    episodes: list[Episode] = field(default_factory=list)
    info: InfoTotals = field(default_factory=InfoTotals)
    scalars: dict[str, float] = field(default_factory=dict)


class ExperienceSource:
    """The base class has no envs, and is the source of an offline run."""

    env_steps = 0
    block: TrajectoryBlock
    """The last round."""
    lags = False
    """Whether it acts with the weights of the last `publish`, and so can collect during updates."""

    def collect(self, plan: CollectionPlan, pause: Callable[[], bool]) -> bool:
        """Fills `block`. If it is paused first, it returns false, and the next call goes on."""
        return False

    def publish(self) -> None:
        """Called before each round's updates."""

    def drain(self) -> CollectionStats:
        return CollectionStats()

    def counts(self) -> Counter[str]:
        """The run's `episodes`, `env_restarts` and `engine_faults` so far."""
        return Counter()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns the reasons, if any, why it will not go on exactly as it would have."""
        return []

    def close(self) -> None:
        """Ends any processes of its own."""


class LocalSource(ExperienceSource):
    """Its sampler is in this process."""

    def __init__(self, sampler: DirectSampler, model: Model, executor: Executor, random: np.random.Generator) -> None:
        self._sampler, self._core, self._random = sampler, sampler.core, random
        self._actor = Actor(model, sampler.core.num_envs, executor, random)
        self._model, self._has_memory = model, model.memory_size > 0
        self.lags = self._actor.lagging_weights is not None
        sampler.core.recorded |= self._actor.columns
        self._is_greedy = np.zeros(sampler.core.num_envs, np.bool_)
        if limits := model.agent.limits:
            sampler.core.limits, sampler.core.recorded[IS_GREEDY] = limits, self._is_greedy
        self._hold = Hold(model.agent.longest_hold(), random)
        # A continuous action's effect may need many steps to show on a coarse sensor.
        self._ends_stuck_holds = model.agent.longest_hold() > 1 and not model.spec.actions.layout.continuous_dims
        self._hyper: dict[str, float] = {}
        self._draws: Array | None = None
        """The random numbers behind the warm-up's actions, while it lasts."""
        self.block, self.env_steps = sampler.core.block, sampler.core.env_steps

    def collect(self, plan: CollectionPlan, pause: Callable[[], bool]) -> bool:
        self._plan, self._pause = plan, pause
        try:
            is_complete = self._sampler.collect(self._act, self._should_pause)
        finally:
            self.env_steps = self._core.env_steps
        if not is_complete:
            if self.env_steps < plan.last_step:
                return False
            self._sampler.end_round()
        if not self.block.length:
            raise RltrainError("sampler.hook ended a round with no step, so training could never finish.")
        return True

    def _should_pause(self) -> bool:
        return self._core.env_steps >= self._plan.last_step or self._pause()

    def _act(self, observations: Tree, masks: Array | None) -> Array:
        core = self._core
        self.env_steps = core.env_steps
        if self._has_memory:
            self._actor.next_memories[core.episodes.unbegun()] = 0
        hyper = self._plan.exploration()
        if core.limits:
            self._is_greedy[:] = hyper is not None and not hyper["explores"]
        if self._ends_stuck_holds:
            self._hold.end_if_stuck(observations)
        if hyper is None:
            layout = core.spec.actions.layout
            if self._hold.is_over() or self._draws is None:
                self._draws = random_draws(layout, core.num_envs, masks is not None, self._random)
            actions = random_actions(layout, self._draws, masks)
            if self._has_memory:
                self._actor(observations, masks, keeps_noise=True)
                actions = self._actor.replace_actions(actions)
            return actions
        if self._draws is not None:
            self._draws, self._hold.steps_left = None, 0
        if hyper is not self._hyper:
            self._hyper = hyper
            self._actor.hyper.set(hyper)
        return self._actor(observations, masks, keeps_noise=not self._hold.is_over())

    def publish(self) -> None:
        self._actor.publish()

    def drain(self) -> CollectionStats:
        return CollectionStats(self._core.drain_episodes(), self._core.drain_info())

    def counts(self) -> Counter[str]:
        faults, episodes = self._core.faults, int(self._core.episodes.completed.sum())
        return Counter(episodes=episodes, env_restarts=faults.restarts, engine_faults=faults.engine_faults)

    def state_dict(self) -> dict[str, Any]:
        held = {"steps_left": self._hold.steps_left, "draws": self._draws, "noise": self._actor.noise}
        held["observation"] = np.frombuffer(self._hold.last_observation, np.uint8)
        return self._sampler.state_dict() | {
            "held": held if self._hold.steps_left else None,
            "memories": self._actor.next_memories,
            "lagging_weights": self._actor.lagging_weights and self._model.named(self._actor.lagging_weights),
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """With no `core` in the state, the envs go on from where they are."""
        reasons = self._sampler.load_state_dict(state) if "core" in state else []
        self.env_steps = self._core.env_steps
        if self._has_memory:
            self._actor.next_memories[:] = state["memories"]
        if held := state.get("held"):
            self._hold.steps_left, self._draws = held["steps_left"], held["draws"]
            self._hold.last_observation = bytes(held.get("observation", b""))
            assign(self._actor.noise, held["noise"])
        if (weights := state.get("lagging_weights")) and self.lags:
            self._model.load(weights, self._actor.lagging_weights)
        elif "core" in state and (weights or self.lags):
            reasons.append("acting goes on with other weights than it had (trainer.overlap)")
        return reasons
