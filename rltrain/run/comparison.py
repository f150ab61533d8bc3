"""Compares a policy with a baseline on the same episodes, which each plays one at a time."""

from typing import Any

import numpy as np

from rltrain.report.statistics import mean_interval, paired_leads
from rltrain.run.envs import EvaluationPlan
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.episodes import Episode, EpisodeTracker
from rltrain.training.evaluation import Controller, episode_quotas, own_randomness, play_until, seed_evaluation
from rltrain.training.played import Checksums, Played, reported
from rltrain.training.step_limit import StepLimit
from rltrain.utils.seeding import derive_seed, episode_seed


def play_in_turn(envs: EvaluationPlan, controller: Controller, episodes: int, limit: StepLimit) -> Played:
    """Plays the episodes of an ordinary evaluation one after another, so that a controller may keep state."""
    finished: list[Episode] = []
    checksums, engine_faults = Checksums(), 0
    with own_randomness(envs.seed):
        for env, quota in enumerate(episode_quotas(episodes, envs.num_envs).tolist()):
            number = 0
            while number < quota:
                # The inner context keeps episodes from moving the random stream that constructors draw from.
                with envs.build_one(env) as core, own_randomness(envs.seed):
                    _start(envs, core, env, number)
                    # A vector env that resets itself takes a seed only when it is new.
                    for _ in range(quota - number if core.traits.is_replayable else 1):
                        if core.match:
                            core.match.seed(EpisodeTracker(1, derive_seed(envs.seed, env, number), evaluation=True))
                        play_until(core, controller, core.episodes.completed + 1, limit, checksums, lambda: False)
                        number += 1
                    finished += core.drain_episodes()
                    engine_faults += core.faults.engine_faults
    return Played(reported(finished, envs.only_seed), core, engine_faults, checksums)


def _start(envs: EvaluationPlan, core: DirectSamplerCore, env: int, number: int) -> None:
    def seed_next_episode() -> None:
        """An env that draws from the global generators then gives each player the same episode."""
        seed_evaluation(episode_seed(envs.seed, env, core.episodes.numbers[0] + 1, evaluation=True))

    core.episodes.stand_in_for(env, number)
    seed_next_episode()
    envs.start(core)
    core.before_reset = seed_next_episode


def difference(policy: Played, baseline: Played, is_sampled: bool) -> dict[str, Any]:
    """The policy's mean lead over the baseline, with a 95% interval where the episodes give evidence for one.

    `is_sampled` says that one of the two chooses its actions at random.
    """
    differences = paired_leads(policy.figures["returns"], baseline.figures["returns"])
    figures: dict[str, Any] = {"mean": float(differences.mean()), "ci_low": None, "ci_high": None}
    groups = _independent_groups(policy, baseline, is_sampled)
    samples = np.bincount(groups, differences) / np.bincount(groups)
    if len(samples) < len(differences):
        figures["distinct_episodes"] = len(samples)
    if policy.first_observations != baseline.first_observations:
        figures["paired"] = False
    if len(samples) > 1 and not any(episode.was_cut for episode in policy.episodes + baseline.episodes):
        figures["ci_low"], figures["ci_high"] = mean_interval(samples)
    return figures


def _independent_groups(policy: Played, baseline: Played, is_sampled: bool) -> list[int]:
    """A number from 0 for each episode, which it shares with those that repeat its draw of the env's randomness."""
    repeated = [played.copies for played in (policy, baseline) if played.copies]
    varying = [labels for labels in repeated if len(set(labels)) > 1]
    # If one player's episodes are all the same, the other's are still independent draws. But with one episode in each
    # env, a deterministic env cannot be told from envs that share a seed, whose later episodes would differ.
    may_share_a_seed = is_sampled and not any(episode.number for episode in policy.episodes)
    telling = varying or (repeated if len(repeated) == 2 or may_share_a_seed else [])
    numbers: dict[Any, int] = {}
    labels = zip(*telling, strict=True) if telling else range(len(policy.episodes))
    return [numbers.setdefault(label, len(numbers)) for label in labels]
