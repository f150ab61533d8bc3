"""Drives a sampler with no agent, which costs far less than a run."""

import pickle

import numpy as np

from rltrain import DirectSampler, DirectSamplerCore
from rltrain.sampler.direct import StepsHook
from rltrain.sampler.random_play import random_actions, random_draws


def play(core, steps):
    """Takes random legal actions, which follow from the number of steps so far."""
    layout = core.spec.actions.layout

    def policy(_, masks):
        draws = random_draws(layout, core.num_envs, masks is not None, np.random.default_rng(core.env_steps))
        return random_actions(layout, draws, masks)

    DirectSampler(core, StepsHook(steps)).collect(policy)
    return core


def sampled(builder, steps=12, mode="inline", num_envs=2, **settings):
    """The closed core, whose block holds the steps."""
    with DirectSamplerCore.build(builder, mode, num_envs, **settings) as core:
        return play(core, steps)


def resume(builder, steps=13, mode="inline", num_envs=2, prepare=lambda core: None):
    """Saves envs, and restores them inline. Returns why that is not exact, and whether the next steps are the same."""
    with DirectSamplerCore.build(builder, mode, num_envs, num_workers=1) as core:
        prepare(core)
        state = pickle.dumps(play(core, steps).state_dict())
        unbroken = play(core, steps).block.state_dict()
    with DirectSamplerCore.build(builder, "inline", num_envs) as core:
        core.reset_all_envs()
        prepare(core)
        reasons = core.load_state_dict(pickle.loads(state))
        resumed = play(core, steps).block.state_dict()
    names = ("states", "actions", "rewards", "terminated", "dropped")
    return "; ".join(reasons), all(pickle.dumps(resumed[name]) == pickle.dumps(unbroken[name]) for name in names)
