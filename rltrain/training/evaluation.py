"""Plays evaluation episodes on seeds that training never uses, and leaves training undisturbed."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from rltrain.backends.executor import Executor
from rltrain.inspection.digests import SHARED
from rltrain.learning.actor import Actor
from rltrain.learning.model import Model
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.faults import FaultHandler
from rltrain.sampler.restore import load_env_states
from rltrain.specs.limits import Limit
from rltrain.training.played import Checksums, Played, reported
from rltrain.training.step_limit import StepLimit
from rltrain.utils.seeding import derive_seed, globals_state, restore_globals, seed_globals
from rltrain.utils.trees import Array

log = logging.getLogger(__name__)


Controller: TypeAlias = Callable[[DirectSamplerCore], Any]
"""Takes one step in each of the core's envs."""


def seed_evaluation(seed: int) -> None:
    seed_globals(derive_seed(seed, "evaluation"))
    torch.default_generator.manual_seed(derive_seed(seed, "evaluation"))


@contextlib.contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seeds the global generators, and afterwards restores them and torch's thread count, which an env may change."""
    training_state, torch_state, threads = globals_state(), torch.get_rng_state(), torch.get_num_threads()
    seed_evaluation(seed)
    try:
        yield
    finally:
        restore_globals(training_state)
        torch.set_rng_state(torch_state)
        torch.set_num_threads(threads)


class FreshEnvs:
    """Evaluation's own envs. They are built anew for each evaluation, since an env or a wrapper may keep state across episodes."""

    def __init__(self, build: Callable[[int], DirectSamplerCore], num_envs: int, seed: int) -> None:
        """`build` gives a core of that many envs, already reset."""
        self._build, self.num_envs, self._seed = build, num_envs, seed
        self._is_used = False
        with own_randomness(seed):
            self._core = build(num_envs)

    @contextlib.contextmanager
    def use(self, check: bool, num_envs: int | None = None) -> Iterator[DirectSamplerCore]:
        """With `check`, it warns of state that would last until the next evaluation."""
        if self._is_used:
            faults = self._core.faults
            with own_randomness(self._seed):
                self._core.close()
                self._core = self._build(num_envs or self.num_envs)
            self._core.faults = faults
        self._is_used, before = True, _fingerprint(self._core) if check else {}
        yield self._core
        if check:
            _warn_of_kept_state([name for name in _changed(before, self._core) if name.endswith(SHARED)])

    def close(self) -> None:
        self._core.close()


class BorrowedEnvs:
    """The training envs, for a simulator of which there can be no more instances."""

    def __init__(
        self, core: DirectSamplerCore, prepare: Callable[[DirectSamplerCore], None], longest_wait: int, are_shared: bool
    ) -> None:
        """They are not shared in an offline run, which takes no steps in them."""
        self._core, self._prepare, self._longest_wait = core, prepare, longest_wait
        self.num_envs, self.are_shared = core.num_envs, are_shared
        self._faults = FaultHandler(core.faults.max_restarts, core.faults.max_fault_rate)

    def are_free(self, due_step: float, last_step: float) -> bool:
        """Whether an evaluation that is due can start: once the first env is between episodes, or after a long wait."""
        episodes, waited = self._core.episodes, self._core.env_steps - due_step
        # The loop starts the final evaluation itself, after the last updates and without waiting for an episode's end.
        if waited < 0 or self._core.env_steps >= last_step:
            return False
        return episodes.started_at[0] == episodes.steps or waited >= self._longest_wait * self.num_envs

    @contextlib.contextmanager
    def use(self, check: bool) -> Iterator[DirectSamplerCore]:
        with self._core.lent(self._faults) as core:
            with own_randomness(core.episodes.seed):
                core.reset_all_envs()
                self._prepare(core)
            before = _fingerprint(core) if check else {}
            yield core
            if check and core.episodes.completed.any():
                # A second start of the same evaluation must find the envs as the first did.
                with own_randomness(core.episodes.seed):
                    load_env_states(core.engine, core.engine.ask_all("env_states"), "built")
                    core.rewind()
                # An attribute that did not exist before is taken to be set anew by each step, and so is ignored.
                names = [name for name in _changed(before, core) if name in before]
                is_random = any(core.engine.ask_all("unsaved_randomness").values())
                _warn_of_kept_state(names + ["A worker's global random generator"] * is_random)


def _fingerprint(core: DirectSamplerCore) -> dict[str, str]:
    return next(iter(core.engine.ask_all("reachable_states").values()), {})


def _changed(before: dict[str, str], core: DirectSamplerCore) -> list[str]:
    """A class's default that an instance has come to shadow drops out of the fingerprint, but has not changed."""
    return [name for name, digest in _fingerprint(core).items() if before.get(name) != digest]


def _warn_of_kept_state(names: list[str]) -> None:
    if names:
        log.warning(
            "%s lasts from one evaluation to the next, so the same weights may score differently. Keep such state in "
            "the env, and give it state_dict() and load_state_dict(state).", names[0],
        )  # fmt: skip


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
        self.envs, self.player, self.episodes, self.limit = envs, player, episodes, limit
        self.limits: Sequence[Limit] = ()
        """Those on numbers in `info`, each of which gets a verdict."""
        self._is_first, self._has_warned_of_cuts, self.seconds_per_step = True, False, 0.0
        self.only_seed: int | None = None
        """If it is set, the figures are those of the episode with this seed."""

    def score(
        self,
        progress: float,
        pause: Callable[[], bool] = lambda: False,
        warns_if_unsure: bool = False,
        episodes: int | None = None,
    ) -> dict[str, Any] | None:
        """The figures, or `None` if `pause` cut the evaluation short. For `warns_if_unsure`, see `warn_of_copies`."""
        quotas = episode_quotas(episodes or self.episodes, self.envs.num_envs)

        def play_all() -> Played | None:
            # Looking for copies, and for state that the envs keep, costs time, and once is enough.
            checksums = Checksums() if self._is_first or self.limits else None
            with self.envs.use(check=self._is_first) as core, own_randomness(core.episodes.seed):
                faults_before, controller, started = core.faults.engine_faults, self.player(progress), 0.0

                def timed(core: DirectSamplerCore) -> None:
                    """The first step may trace the policy, and so is left out."""
                    nonlocal started
                    controller(core)
                    started = started or time.perf_counter()

                if not play_until(core, timed, quotas, self.limit, checksums, pause):
                    return None
                self.seconds_per_step = (time.perf_counter() - started) / max(core.env_steps - core.num_envs, 1)
                core.faults.episodes_before += int(core.episodes.completed.sum())
                episodes = sorted(e for e in core.drain_episodes() if e.number < quotas[e.env])
                episodes = reported(episodes, self.only_seed)
            return Played(episodes, core, core.faults.engine_faults - faults_before, checksums)

        def play_one() -> None:
            assert isinstance(self.envs, FreshEnvs)
            with self.envs.use(check=False, num_envs=1) as core, own_randomness(core.episodes.seed):
                play_until(core, self.player(progress), 1, self.limit, None, pause)

        can_probe = self._is_first and isinstance(self.envs, FreshEnvs) and self.envs.num_envs > 1
        if not (played := self.limit.retrying(play_all, play_one if can_probe else None)):
            return None
        if self._is_first:
            played.warn_of_copies(warns_if_unsure)
        played.judge(self.limits)
        self._is_first, self._has_warned_of_cuts = False, self._has_warned_of_cuts or played.warn_of_cuts()
        return played.figures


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
