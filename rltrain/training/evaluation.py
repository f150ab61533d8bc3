"""Scores a policy on seeds of its own, and on envs that remember nothing of earlier evaluations."""

import contextlib
import functools
import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch

from rltrain.agents.actor import Actor
from rltrain.agents.model import Model
from rltrain.base.fingerprint import changed_names
from rltrain.base.seeding import derive_seed, globals_state, restore_globals, seed_globals
from rltrain.base.trees import Array, Tree
from rltrain.compile.executor import Executor
from rltrain.envs.engine import InfoTotals
from rltrain.envs.lasting_state import SHARED
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.direct import BatchPolicy, DirectSampler
from rltrain.sampler.episodes import Episode
from rltrain.sampler.faults import FaultHandler
from rltrain.sampler.games.outcomes import outcome_rates
from rltrain.sampler.hooks import Collect, DirectSamplerHook

log = logging.getLogger(__name__)

Player: TypeAlias = Callable[[DirectSamplerCore], BatchPolicy]
"""Gives the policy that plays these envs."""

_SUCCESS_KEYS = ("is_success", "success")


@contextlib.contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Whatever an env does here to the global generators, or to torch's threads, leaves training as it was."""
    training_state, torch_state, threads = globals_state(), torch.get_rng_state(), torch.get_num_threads()
    seed_globals(derive_seed(seed, "evaluation"))
    torch.default_generator.manual_seed(derive_seed(seed, "evaluation"))
    try:
        yield
    finally:
        restore_globals(training_state)
        torch.set_rng_state(torch_state)
        torch.set_num_threads(threads)


class EvaluationEnvs(Protocol):
    num_envs: int

    def are_free(self, due_step: float) -> bool:
        """Whether an evaluation that became due at that step can start now."""

    def use(self) -> contextlib.AbstractContextManager[DirectSamplerCore]:
        """A core whose envs have just been reset for the first time."""


class FreshEnvs:
    """Built anew for each evaluation, since an env or a wrapper may remember where it was."""

    def __init__(self, build: Callable[[], DirectSamplerCore], seed: int) -> None:
        self._build, self._seed = build, seed
        with own_randomness(seed):
            self.core = build()
        self.num_envs, self._is_used = self.core.num_envs, False

    def are_free(self, due_step: float) -> bool:
        return True

    @contextlib.contextmanager
    def use(self) -> Iterator[DirectSamplerCore]:
        if self._is_used:
            faults = self.core.faults
            with own_randomness(self._seed):
                self.core.close()
                self.core = self._build()
            self.core.faults = faults
        is_first, self._is_used = not self._is_used, True
        before = _fingerprint(self.core) if is_first else {}
        yield self.core
        if is_first:
            _warn_of_lasting([name for name in changed_names(before, _fingerprint(self.core)) if name.endswith(SHARED)])

    def close(self) -> None:
        self.core.close()


class BorrowedEnvs:
    """Training's own, once the first is between two episodes."""

    def __init__(
        self, core: DirectSamplerCore, prepare: Callable[[DirectSamplerCore], None], longest_wait: int, last_step: int
    ) -> None:
        self._core, self._prepare, self._longest_wait, self._last_step = core, prepare, longest_wait, last_step
        self.num_envs = core.num_envs
        self._faults = FaultHandler(core.faults.max_restarts, core.faults.max_fault_rate)
        self._is_checked = False

    def are_free(self, due_step: float) -> bool:
        ledger, waited = self._core.episodes, self._core.env_steps - due_step
        # The last evaluation waits for the last updates, and for no episode.
        if waited < 0 or self._core.env_steps >= self._last_step:
            return False
        return ledger.started_at[0] == ledger.steps or waited >= self._longest_wait * self.num_envs

    @contextlib.contextmanager
    def use(self) -> Iterator[DirectSamplerCore]:
        with self._core.lent(self._faults) as core:
            with own_randomness(core.episodes.seed):
                core.reset_all_envs()
                self._prepare(core)
            before = {} if self._is_checked else _fingerprint(core)
            yield core
            if not self._is_checked and core.episodes.completed.any():
                self._check_forgets(core, before)

    def _check_forgets(self, core: DirectSamplerCore, before: dict[str, str]) -> None:
        """Begins the same evaluation again, which must find the envs as it did."""
        self._is_checked = True
        with own_randomness(core.episodes.seed):
            core.load_built_states()
            core.rewind()
        # What a step has only added is taken for a by-product of that step.
        names = [name for name in changed_names(before, _fingerprint(core)) if name in before]
        _warn_of_lasting(names + ["A worker's global random generator"] * core.has_unsaved_randomness())


def _fingerprint(core: DirectSamplerCore) -> dict[str, str]:
    return next((state["unsaved"] for state in core.env_states().values()), {})


def _warn_of_lasting(names: list[str]) -> None:
    if names:
        log.warning(
            "%s lasts from one evaluation to the next, so the same weights may score differently. Keep such state in "
            "the env, and give it state_dict() and load_state_dict(state).", names[0],
        )  # fmt: skip


class QuotaHook(DirectSamplerHook):
    """Gives each env a share of the episodes. Taking the first to finish would favour short ones."""

    def __init__(self, episodes: int, num_envs: int, max_steps: int) -> None:
        self.quotas = (episodes + np.arange(num_envs)) // num_envs
        self._max_steps, self._step = max_steps, Collect(steps=1)

    def next_collect(self, core: DirectSamplerCore) -> Collect | None:
        if core.episodes.steps >= self._max_steps:
            core.cut_episodes(self._max_steps)
        return self._step if (core.episodes.completed < self.quotas).any() else None


def playing(actor: Actor, core: DirectSamplerCore) -> BatchPolicy:
    """Clears each env's memory at the start of its episodes."""

    def act(observations: Tree, masks: Array | None) -> Array:
        actor.next_memories[core.episodes.unbegun()] = 0
        return actor(observations, masks)

    return act if actor.memories.size else actor


class ModelPlayer:
    """A model as evaluation plays it: greedily, or exploring with the same random numbers each time."""

    def __init__(self, model: Model, num_envs: int, executor: Executor, seed: int, stochastic: bool) -> None:
        self._seed, self._random = derive_seed(seed, "scored acting"), np.random.default_rng(0)
        self._actor = Actor(model, num_envs, executor, self._random if stochastic else None, is_scored=True)

    def at(self, progress: float) -> Player:
        self._random.bit_generator.state = np.random.default_rng(self._seed).bit_generator.state
        self._actor.hyper.refresh(progress, 0)
        return functools.partial(playing, self._actor)


class Evaluator:
    """Every evaluation plays the same seeds, so a saved policy reproduces its score."""

    def __init__(self, envs: EvaluationEnvs, episodes: int, max_steps: int) -> None:
        self.envs, self._hook, self._max_steps = envs, QuotaHook(episodes, envs.num_envs, max_steps), max_steps
        self.episodes: list[Episode] = []
        """The last evaluation's, in an order that is the same for every policy."""
        self._has_warned = False

    def evaluate(self, player: Player, pause: Callable[[], bool] | None = None) -> dict[str, Any] | None:
        """The scores, or `None` if `pause` cut the evaluation short."""
        with self.envs.use() as core, own_randomness(core.episodes.seed):
            faults_before = core.faults.engine_faults
            if not DirectSampler(core, self._hook).collect(player(core), pause):
                return None
            core.faults.episodes_before += int(core.episodes.completed.sum())
            played = core.drain_episodes()
        self.episodes = episodes = sorted(e for e in played if e.number < self._hook.quotas[e.env])
        scores, cut = [e.score for e in episodes], sum(e.was_cut for e in episodes)
        if cut and not self._has_warned:
            self._has_warned = True
            log.warning("Evaluation episodes were cut at trainer.eval_max_steps, which is %d.", self._max_steps)
        figures = {
            "episodes": len(episodes),
            "return_mean": float(np.mean(scores)),
            "return_std": float(np.std(scores)),
            "length_mean": float(np.mean([e.length for e in episodes])),
            "episodes_cut": cut,
            "engine_faults": core.faults.engine_faults - faults_before,
        }
        rates = outcome_rates(episodes) if core.match else {}
        return figures | rates | both_returns(episodes, core.score) | _info_figures(episodes)


def both_returns(episodes: Sequence[Episode], score: str) -> dict[str, float]:
    """The means beneath and above the wrappers, where they differ by more than float32's rounding."""
    scores, others = [e.score for e in episodes], [e.other_score for e in episodes if e.other_score is not None]
    if len(others) != len(scores) or np.allclose(scores, others, rtol=1e-5, atol=1e-6 * np.abs(scores).max()):
        return {}
    inner, outer = (scores, others) if score == "inner" else (others, scores)
    return {"return_inner": statistics.fmean(inner), "return_outer": statistics.fmean(outer)}


def _info_figures(episodes: Sequence[Episode]) -> dict[str, Any]:
    """`info` is of each episode's last step, or for a key that it lacks there, of its steps on average."""
    ends: dict[str, list[float]] = {}
    for episode in episodes:
        by_tag = sorted((episode.info or InfoTotals()).means().items(), key=lambda pair: pair[0].startswith("final_info/"))
        for key, value in {tag.partition("/")[2]: value for tag, value in by_tag}.items():
            ends.setdefault(key, []).append(value)
    info = {key: statistics.fmean(values) for key, values in ends.items() if np.isfinite(values).all()}
    # An episode that never says that it succeeded has not.
    for key in _SUCCESS_KEYS:
        if key in info:
            info[key] = sum(ends[key]) / len(episodes)
            return {"info": info, "success_rate": info[key]}
    return {"info": info}
