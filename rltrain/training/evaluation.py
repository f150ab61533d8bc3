"""Plays evaluation episodes on seeds that training never uses."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rltrain.backends.executor import Executor
from rltrain.learning.actor import Actor
from rltrain.learning.model import Model
from rltrain.sampler.core import DirectSamplerCore
from rltrain.training.evaluation_envs import BorrowedEnvs, FreshEnvs, own_randomness
from rltrain.training.played import Checksums, Played
from rltrain.training.step_limit import StepLimit
from rltrain.utils.seeding import derive_seed
from rltrain.utils.trees import Array

Controller: TypeAlias = Callable[[DirectSamplerCore], Any]
"""Takes one step in each of the core's envs."""


def step_with(actor: Actor, core: DirectSamplerCore) -> None:
    """The `Controller` of a model. A single env acts in its own row of a full batch, whose size affects the last bits."""
    if actor.memories.size and (rows := core.episodes.unbegun()):
        actor.next_memories[rows if core.num_envs > 1 else slice(None)] = 0
    actions = actor(core.out.obs, core.out.masks if core.has_masks else None)
    core.step(actions if len(actions) == core.num_envs else actions[[core.episodes.first_env % len(actions)]])


class ModelPlayer:
    """A model as evaluation plays it: greedily, or exploring with the same random numbers each time."""

    def __init__(self, model: Model, num_envs: int, executor: Executor, seed: int, stochastic: bool) -> None:
        self._seed, self._random = derive_seed(seed, "scored acting"), np.random.default_rng(0)
        self._actor = Actor(model, num_envs, executor, self._random if stochastic else None, is_scored=True)

    def at(self, progress: float) -> Controller:
        self._random.bit_generator.state = np.random.default_rng(self._seed).bit_generator.state
        self._actor.hyper.refresh(progress, 0)
        return functools.partial(step_with, self._actor)


class Evaluator:
    """Every evaluation plays the same seeds, so a saved policy reproduces its score."""

    def __init__(
        self, envs: FreshEnvs | BorrowedEnvs, player: Callable[[float], Controller], episodes: int, limit: StepLimit
    ) -> None:
        """`player` gives the controller for a run's progress."""
        self.envs, self._player, self._quotas, self.limit = envs, player, episode_quotas(episodes, envs.num_envs), limit
        self._is_first, self._has_warned_of_cuts = True, False

    def score(self, progress: float, pause: Callable[[], bool]) -> dict[str, Any] | None:
        """The figures, or `None` if `pause` cut the evaluation short."""
        if not (played := self.play(progress, pause)):
            return None
        played.warn_of_copies(even_if_unsure=False)
        self._has_warned_of_cuts = self._has_warned_of_cuts or played.warn_of_cuts()
        return played.figures

    def play(self, progress: float, pause: Callable[[], bool] = lambda: False) -> Played | None:
        def play_all() -> Played | None:
            # Looking for copies costs time at each step, and once is enough.
            checksums = Checksums() if self._is_first else None
            with self.envs.use() as core, own_randomness(core.episodes.seed):
                faults_before = core.faults.engine_faults
                if not play_until(core, self._player(progress), self._quotas, self.limit, checksums, pause):
                    return None
                core.faults.episodes_before += int(core.episodes.completed.sum())
                episodes = sorted(e for e in core.drain_episodes() if e.number < self._quotas[e.env])
            self._is_first = False
            return Played(episodes, core, core.faults.engine_faults - faults_before, checksums)

        def play_one(envs: FreshEnvs) -> None:
            with envs.use(1) as core, own_randomness(core.episodes.seed):
                play_until(core, self._player(progress), 1, self.limit, None, pause)

        if self._is_first and isinstance(self.envs, FreshEnvs) and self.envs.num_envs > 1:
            return self.limit.retrying(play_all, functools.partial(play_one, self.envs))
        return self.limit.retrying(play_all)


def episode_quotas(episodes: int, num_envs: int) -> Array:
    """Each env's share of the episodes. Taking the first to finish would favour short ones."""
    return (episodes + np.arange(num_envs)) // num_envs


def play_until(
    core: DirectSamplerCore,
    controller: Controller,
    quotas: Array | int,
    limit: StepLimit,
    checksums: Checksums | None,
    pause: Callable[[], bool],
) -> bool:
    """Steps until each env has completed its quota of episodes. Returns false if it was paused first."""
    while (core.episodes.completed < quotas).any():
        if pause():
            return False
        if checksums:
            checksums.observe(core)
        controller(core)
        limit.cut(core)
    return True
