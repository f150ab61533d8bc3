"""Where a run's steps come from. Here, a sampler in this process; `cluster/` has the same on Ray."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rltrain.agents.model import Model
from rltrain.envs.engine import InfoTotals
from rltrain.errors import RltrainError
from rltrain.execution.actor import Actor
from rltrain.execution.executor import Executor
from rltrain.sampling.episodes import Episode
from rltrain.sampling.random_play import random_actions
from rltrain.sampling.sampler import DirectSampler
from rltrain.sampling.trajectory import TrajectoryBlock
from rltrain.trees import Array, Tree


class Demand(Protocol):
    """What collection needs to know of training."""

    updates: int
    last_step: float

    def exploration(self) -> dict[str, float] | None:
        """The agent's hyperparameters now, or `None` while actions are to be random."""


@dataclass
class News:
    """What has happened since the last drain."""

    episodes: list[Episode] = field(default_factory=list)
    info: InfoTotals = field(default_factory=InfoTotals)
    scalars: dict[str, float] = field(default_factory=dict)


class Collection(ABC):
    env_steps: int
    block: TrajectoryBlock
    """The last round."""

    @abstractmethod
    def collect(self, demand: Demand, pause: Callable[[], bool]) -> bool:
        """Fills `block`. If it is paused first, it returns false, and the next call goes on."""

    def publish(self) -> None:  # noqa: B027
        """Called before each round's updates."""

    @abstractmethod
    def drain(self) -> News: ...

    @abstractmethod
    def counts(self) -> Counter[str]:
        """The run's `episodes`, `env_restarts` and `engine_faults` so far."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns the reasons, if any, why collection will not go on exactly as it would have."""


class LocalCollection(Collection):
    def __init__(self, sampler: DirectSampler, model: Model, executor: Executor, random: np.random.Generator) -> None:
        self._sampler, self._core, self._random = sampler, sampler.core, random
        self._actor = Actor(model, sampler.core.num_envs, executor, random)
        self.block, self.env_steps = sampler.core.block, sampler.core.env_steps

    def collect(self, demand: Demand, pause: Callable[[], bool]) -> bool:
        core = self._core

        def act(observations: Tree, masks: Array | None) -> Array:
            self.env_steps = core.env_steps
            if (hyper := demand.exploration()) is None:
                return random_actions(core.spec, core.num_envs, masks, self._random)
            self._actor.hyper.set(hyper)
            return self._actor(observations, masks)

        try:
            is_complete = self._sampler.collect(act, lambda: core.env_steps >= demand.last_step or pause())
        finally:
            self.env_steps = core.env_steps
        if not is_complete:
            if self.env_steps < demand.last_step:
                return False
            self._sampler.end_round()
        if not self.block.length:
            raise RltrainError("sampler.hook ended a round with no step, so training could never finish.")
        return True

    def publish(self) -> None:
        self._actor.publish()

    def drain(self) -> News:
        return News(self._core.drain_episodes(), self._core.drain_info())

    def counts(self) -> Counter[str]:
        budget, episodes = self._core.budget, int(self._core.episodes.completed.sum())
        return Counter(episodes=episodes, env_restarts=budget.restarts, engine_faults=budget.engine_faults)

    def state_dict(self) -> dict[str, Any]:
        return self._sampler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        reasons = self._sampler.load_state_dict(state)
        self.env_steps = self._core.env_steps
        return reasons
