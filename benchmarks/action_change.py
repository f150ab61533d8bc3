"""`auto` on the tank under `env.max_action_change`, against the best policy that keeps the same limit.

Every player gets the same episodes. `clipped` is the tank's deadbeat rule, held to the limit.
Usage: python -m benchmarks.action_change [--limit 0.5] [--steps 20000] [--seeds 50,51,52]
"""

import argparse
import tempfile

import numpy as np
from scipy import ndimage

import rltrain
from benchmarks.common import processor_seconds, train
from benchmarks.envs.messy import Tank

EPISODES = range(1000, 1200)
ERRORS, FLOWS, OUTFLOWS = np.linspace(-60, 60, 481), np.linspace(0, 12, 97), np.linspace(2, 10, 33)


def cells(values, grid):
    return (values - grid[0]) / (grid[1] - grid[0])


def best_policy(limit):
    """Value iteration over the level's error, the flow and the outflow. `limit` is a multiple of the flows' spacing."""
    errors, flows, outflows = np.meshgrid(ERRORS, FLOWS, OUTFLOWS, indexing="ij", sparse=True)
    shifts = np.rint(cells(errors + Tank.CM_PER_FLOW * (flows - outflows), ERRORS)).astype(int).clip(0, len(ERRORS) - 1)
    drifted = cells(6 + 0.9 * (OUTFLOWS - 6), OUTFLOWS)
    drift = np.maximum(1 - np.abs(np.arange(len(OUTFLOWS))[:, None] - drifted), 0)
    noise, costs = Tank.NOISE / 0.25, np.zeros(shifts.shape)
    for _ in range(30):
        ahead = ndimage.minimum_filter1d(costs, 2 * int(cells(limit, FLOWS)) + 1, axis=1, mode="nearest")
        expected = ndimage.gaussian_filter(np.abs(errors) + ahead, (noise, 0, noise), mode="nearest") @ drift
        costs = np.take_along_axis(expected, shifts, axis=0)

    def rule(env, low, high):
        options = np.linspace(low, high, 41)
        errors = env.level - env.setpoint + Tank.CM_PER_FLOW * (options - env.outflow)
        where = cells(errors, ERRORS), cells(options, FLOWS), np.full(41, cells(env.outflow, OUTFLOWS))
        return options[ndimage.map_coordinates(expected, where, order=1, mode="nearest").argmin()]

    return rule


def mean_return(start, limit):
    """`start()` gives a function of the env and the least and the most flow that the limit allows."""
    env, total = Tank(), 0.0
    for seed in EPISODES:
        env.reset(seed=seed)
        rule, low, high = start(), 0, 12
        for _ in range(env.length):
            flow = float(rule(env, low, high))
            assert low <= flow <= high
            total += env.step([flow])[1]
            low, high = max(flow - limit, 0), min(flow + limit, 12)
    return total / len(EPISODES)


def score_of(folder, limit):
    policy = rltrain.load_policy(folder)

    def start():
        actor = policy.start()
        return lambda env, low, high: actor(env.observation())[0]

    return mean_return(start, limit)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, default=0.5)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seeds", default="50,51,52")
    options = parser.parse_args()
    limit, best = options.limit, best_policy(options.limit)
    print(f"best: {mean_return(lambda: best, limit):.1f}")
    print(f"clipped: {mean_return(lambda: lambda env, *ends: np.clip(float(env.rule()[0]), *ends), limit):.1f}")
    settings = f"env.id=benchmarks.envs.messy:Tank env.max_action_change={limit} trainer.total_steps={options.steps}"
    for seed in filter(None, options.seeds.split(",")):
        with tempfile.TemporaryDirectory() as folder:
            _, seconds = processor_seconds(train, *settings.split(), f"seed={seed}", folder=folder)
            print(f"auto, seed {seed}: {score_of(folder, limit):.1f}, in {seconds:.0f} processor seconds", flush=True)


if __name__ == "__main__":
    main()
