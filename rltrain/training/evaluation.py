"""Scores a greedy policy on envs and seeds of its own."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import numpy as np
import torch

from rltrain.base.seeding import derive_seed, globals_state, restore_globals, seed_globals
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.direct import BatchPolicy, DirectSampler
from rltrain.sampler.games.outcomes import outcome_rates
from rltrain.sampler.hooks import Collect, DirectSamplerHook

log = logging.getLogger(__name__)


@contextlib.contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Whatever draws from the global generators here leaves training's draws as they were."""
    training_state, torch_state = globals_state(), torch.get_rng_state()
    seed_globals(derive_seed(seed, "evaluation"))
    torch.default_generator.manual_seed(derive_seed(seed, "evaluation"))
    try:
        yield
    finally:
        restore_globals(training_state)
        torch.set_rng_state(torch_state)


class QuotaHook(DirectSamplerHook):
    """Gives each env a share of the episodes. Taking the first to finish would favour short ones."""

    def __init__(self, episodes: int, num_envs: int, max_steps: int) -> None:
        self.quotas = (episodes + np.arange(num_envs)) // num_envs
        self._max_steps, self._step = max_steps, Collect(steps=1)

    def next_collect(self, core: DirectSamplerCore) -> Collect | None:
        if core.episodes.steps >= self._max_steps:
            core.cut_episodes(self._max_steps)
        return self._step if (core.episodes.completed < self.quotas).any() else None


class Evaluator:
    """Every evaluation plays the same seeds, so a saved policy reproduces its score."""

    def __init__(self, core: DirectSamplerCore, policy: BatchPolicy, episodes: int, max_steps: int) -> None:
        self._hook = QuotaHook(episodes, core.num_envs, max_steps)
        self._core, self._policy, self._max_steps = core, policy, max_steps
        self._has_warned = False

    def evaluate(self, pause: Callable[[], bool] | None = None) -> dict[str, float] | None:
        """The scores, or `None` if `pause` cut the evaluation short."""
        core, faults_before = self._core, self._core.faults.engine_faults
        with own_randomness(core.episodes.seed):
            core.rewind()
            if not DirectSampler(core, self._hook).collect(self._policy, pause):
                return None
        episodes = [e for e in core.drain_episodes() if e.number < self._hook.quotas[e.env]]
        scores, cut = [e.score for e in episodes], sum(e.was_cut for e in episodes)
        if cut and not self._has_warned:
            self._has_warned = True
            log.warning("Evaluation episodes were cut at trainer.eval_max_steps, which is %d.", self._max_steps)
        return {
            "episodes": len(episodes),
            "return_mean": float(np.mean(scores)),
            "return_std": float(np.std(scores)),
            "length_mean": float(np.mean([e.length for e in episodes])),
            "episodes_cut": cut,
            "engine_faults": core.faults.engine_faults - faults_before,
        } | (outcome_rates(episodes) if core.match else {})
