"""Collection from weiss-sim with random actions at 256 envs, beside the bare engine with its own random actions."""

import statistics
import time

import numpy as np
import weiss_sim

from rltrain import DirectSampler, DirectSamplerCore
from rltrain.envs.builders import GymEnvs
from rltrain.sampler.random_play import random_legal_actions

ENVS, STEPS, ROUNDS, DECK = 256, 300, 7, "starter_deck_ws02_v1"


def bare_engine():
    deck = weiss_sim.cards.builder(initial=DECK).build(rules_profile="approx", card_pool="all")
    settings = {"curriculum_json": '{"enable_approx_effects": true}', "error_policy": "raise", "num_threads": 1}
    pool, buffers = weiss_sim.make_pool("train", ENVS, deck_lists=[deck, deck], layout="mask", **settings)
    out, actions, random = buffers.out, np.zeros(ENVS, np.uint32), np.random.default_rng(0)
    pool.reset_into(out)

    def step():
        pool.sample_legal_action_ids_uniform_into(random.integers(2**63, size=ENVS, dtype=np.uint64), actions)
        pool.step_into(actions, out)
        if (is_over := out.terminated | out.truncated).any():
            pool.reset_done_into(is_over, out)

    return step


def sampler():
    """It checks and records every step. No action is blocked, so both play the same kind of game."""
    envs, random = GymEnvs("rltrain.envs.weiss:Weiss", {"decks": [DECK, DECK]}), np.random.default_rng(0)
    direct = DirectSampler(DirectSamplerCore.build(envs, num_envs=ENVS))
    return lambda: direct.collect(lambda observations, masks: random_legal_actions(masks, random))


def rate(step):
    started = time.perf_counter()
    for _ in range(STEPS):
        step()
    return ENVS * STEPS / (time.perf_counter() - started)


def main():
    steps = sampler(), bare_engine()
    rounds = [[rate(step) for step in steps] for _ in range(ROUNDS + 1)][1:]
    ours, bare = map(statistics.median, zip(*rounds, strict=True))
    print(f"{ours / bare:.0%} of the bare engine's rate: {ours:,.0f} against {bare:,.0f} steps/s")


if __name__ == "__main__":
    main()
