"""Scores a policy on seeds of its own, and on envs that remember nothing of earlier evaluations."""

import contextlib
import logging
import math
import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
import torch

from rltrain.backends.executor import Executor
from rltrain.envs.info import InfoTotals
from rltrain.inspection.digests import SHARED
from rltrain.learning.actor import Actor
from rltrain.learning.model import Model
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.direct import BatchPolicy, DirectSampler
from rltrain.sampler.episodes import Episode
from rltrain.sampler.faults import FaultHandler
from rltrain.sampler.games.outcomes import outcome_rates
from rltrain.sampler.hooks import Collect, DirectSamplerHook
from rltrain.training.repeats import Checksums
from rltrain.training.step_limit import StepLimit
from rltrain.utils.seeding import derive_seed, globals_state, restore_globals, seed_globals
from rltrain.utils.trees import Array, Tree

log = logging.getLogger(__name__)

Player: TypeAlias = Callable[[DirectSamplerCore], BatchPolicy]
"""Gives the policy that plays these envs."""

_SUCCESS_KEYS = ("is_success", "success")


def seed_evaluation(seed: int) -> None:
    seed_globals(derive_seed(seed, "evaluation"))
    torch.default_generator.manual_seed(derive_seed(seed, "evaluation"))


@contextlib.contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Whatever an env does here to the global generators, or to torch's threads, leaves training as it was."""
    training_state, torch_state, threads = globals_state(), torch.get_rng_state(), torch.get_num_threads()
    seed_evaluation(seed)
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
            _warn_of_lasting([name for name in _changed(before, self.core) if name.endswith(SHARED)])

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
        names = [name for name in _changed(before, core) if name in before]
        _warn_of_lasting(names + ["A worker's global random generator"] * core.has_unsaved_randomness())


def _fingerprint(core: DirectSamplerCore) -> dict[str, str]:
    return next((state["unsaved"] for state in core.env_states().values()), {})


def _changed(before: dict[str, str], core: DirectSamplerCore) -> list[str]:
    """A class's default that an instance has come to shadow drops out of the fingerprint, but has not changed."""
    return [name for name, digest in _fingerprint(core).items() if before.get(name) != digest]


def _warn_of_lasting(names: list[str]) -> None:
    if names:
        log.warning(
            "%s lasts from one evaluation to the next, so the same weights may score differently. Keep such state in "
            "the env, and give it state_dict() and load_state_dict(state).", names[0],
        )  # fmt: skip


def episode_quotas(episodes: int, num_envs: int) -> Array:
    """Each env's share of the episodes. Taking the first to finish would favour short ones."""
    return (episodes + np.arange(num_envs)) // num_envs


class QuotaHook(DirectSamplerHook):
    def __init__(self, quotas: Array, limit: StepLimit, checksums: Checksums | None) -> None:
        self._quotas, self._limit, self._checksums, self._step = quotas, limit, checksums, Collect(steps=1)

    def next_collect(self, core: DirectSamplerCore) -> Collect | None:
        self._limit.cut(core)
        if self._checksums:
            self._checksums.observe(core)
        return self._step if (core.episodes.completed < self._quotas).any() else None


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
        def begin(core: DirectSamplerCore) -> BatchPolicy:
            self._restart(progress)
            return playing(self._actor, core)

        return begin

    def in_turn(self, progress: float) -> Callable[[DirectSamplerCore], None]:
        """Steps a core of one env. It acts in that env's row of a full batch, since results depend on the batch size."""
        self._restart(progress)

        def step(core: DirectSamplerCore) -> None:
            if core.episodes.unbegun():
                self._actor.next_memories[:] = 0
            actions = self._actor(core.out.obs, core.out.masks if core.has_masks else None)
            core.step(actions[[core.episodes.first_env % len(actions)]])

        return step

    def _restart(self, progress: float) -> None:
        self._random.bit_generator.state = np.random.default_rng(self._seed).bit_generator.state
        self._actor.hyper.refresh(progress, 0)


@dataclass(frozen=True)
class Played:
    """One evaluation."""

    episodes: list[Episode]
    """In an order that is the same for every player."""
    figures: dict[str, Any]
    copies: list[Hashable] | None
    """See `Checksums.of_copies`."""
    first_observations: list[int]
    is_game: bool

    @classmethod
    def of(
        cls, episodes: list[Episode], core: DirectSamplerCore, engine_faults: int, checksums: Checksums | None
    ) -> Self:
        scores, is_game = [e.score for e in episodes], core.spec.is_game
        figures: dict[str, Any] = {
            "episodes": len(episodes),
            "return_mean": float(np.mean(scores)),
            "return_std": float(np.std(scores)),
            "length_mean": float(np.mean([e.length for e in episodes])),
            "episodes_cut": sum(e.was_cut for e in episodes),
            "engine_faults": engine_faults,
        }
        if copies := checksums.of_copies(episodes, is_game) if checksums else None:
            figures["distinct_episodes"] = len(set(copies))
        figures |= outcome_rates(episodes) if is_game else {}
        figures |= both_returns(episodes, core.score) | _info_figures(episodes)
        figures["info_per_step"] = _info_per_step(episodes)
        first = [checksums.first[e.env, e.number] for e in episodes] if checksums else []
        return cls(episodes, figures, copies, first, is_game)

    def warn_of_cuts(self) -> bool:
        if cut := next((episode for episode in self.episodes if episode.was_cut), None):
            log.warning(
                "Evaluation episodes were cut after %s steps, so the score is not that of whole episodes. Set "
                "env.max_episode_steps to the task's time limit, or raise trainer.eval_max_steps.", f"{cut.length:,}",
            )  # fmt: skip
        return cut is not None

    def warn_of_copies(self, even_if_unsure: bool) -> None:
        """A deterministic env is sound, but it can be told only once an env has played the same episode twice."""
        if self.copies is None or self.is_game:
            return
        distinct, is_unsure = len(set(self.copies)), not any(episode.number for episode in self.episodes)
        if distinct > 1 or (is_unsure and even_if_unsure):
            log.warning(
                "The evaluation envs repeat each other's episodes: of %d, only %d %s distinct. Unless the env is "
                "deterministic, draw from self.np_random, which is seeded for each episode, or give each env its own "
                "data with env.index_kwarg.", len(self.episodes), distinct, "are" if distinct > 1 else "is",
            )  # fmt: skip


class Evaluator:
    """Every evaluation plays the same seeds, so a saved policy reproduces its score."""

    def __init__(self, envs: EvaluationEnvs, episodes: int, max_steps: int | None) -> None:
        self.envs, self._quotas, self._limit = envs, episode_quotas(episodes, envs.num_envs), StepLimit(max_steps)
        self._is_first, self._has_warned_of_cuts = True, False

    def evaluate(self, player: Player, pause: Callable[[], bool] | None = None) -> dict[str, Any] | None:
        """The scores, or `None` if `pause` cut the evaluation short."""
        if not (played := self.play(player, pause)):
            return None
        played.warn_of_copies(even_if_unsure=False)
        self._has_warned_of_cuts = self._has_warned_of_cuts or played.warn_of_cuts()
        return played.figures

    def play(self, player: Player, pause: Callable[[], bool] | None = None) -> Played | None:
        return self._limit.retrying(lambda: self._play(player, pause))

    def _play(self, player: Player, pause: Callable[[], bool] | None) -> Played | None:
        # Looking for copies costs time at each step, and once is enough.
        checksums = Checksums() if self._is_first else None
        with self.envs.use() as core, own_randomness(core.episodes.seed):
            faults_before = core.faults.engine_faults
            if not DirectSampler(core, QuotaHook(self._quotas, self._limit, checksums)).collect(player(core), pause):
                return None
            core.faults.episodes_before += int(core.episodes.completed.sum())
            episodes = sorted(e for e in core.drain_episodes() if e.number < self._quotas[e.env])
        self._is_first = False
        return Played.of(episodes, core, core.faults.engine_faults - faults_before, checksums)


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
        by_tag = sorted(
            (episode.info or InfoTotals()).means().items(), key=lambda pair: pair[0].startswith("final_info/")
        )
        for key, value in {tag.partition("/")[2]: value for tag, value in by_tag}.items():
            ends.setdefault(key, []).append(value)
    info = {key: statistics.fmean(values) for key, values in ends.items() if np.isfinite(values).all()}
    # An episode that never says that it succeeded has not.
    for key in _SUCCESS_KEYS:
        if key in info:
            info[key] = sum(ends[key]) / len(episodes)
            return {"info": info, "success_rate": info[key]}
    return {"info": info}


def _info_per_step(episodes: Sequence[Episode]) -> dict[str, dict[str, float | None]]:
    """A key that some steps lack also has `steps`, the number of those that gave it. JSON has no NaN or infinity."""
    totals, steps = InfoTotals(), sum(episode.length for episode in episodes)
    for episode in episodes:
        totals.add_totals(episode.info or InfoTotals())
    per_step = {}
    for tag, (total, count, low, high) in totals.items():
        if tag.startswith("info/"):
            figures = {"mean": total / count, "min": low, "max": high}
            finite = {name: float(value) if math.isfinite(value) else None for name, value in figures.items()}
            per_step[tag.removeprefix("info/")] = finite | ({"steps": count} if count < steps else {})
    return per_step
