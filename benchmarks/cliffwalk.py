"""Blind Cliffwalk (Schaul et al. 2016) on rltrain's own buffer. Writes docs/cliffwalk.png."""

import itertools
from pathlib import Path

import numpy as np
from gymnasium import spaces

from rltrain import PerConfig, ReplayBuffer

PROPORTIONAL = PerConfig(alpha=1, beta_0=0, beta_final=0, epsilon=1e-4)


def filled_buffer(length, per, seed):
    """Every action sequence's transitions. The right action alternates, and the wrong one ends the episode."""
    buffer = ReplayBuffer(
        spaces.Discrete(length), spaces.Discrete(2), 2 ** (length + 1) - 2, per, seed, gamma=1 - 1 / length
    )
    for actions in itertools.product((0, 1), repeat=length):
        for state, action in enumerate(actions):
            is_right, is_last = action == state % 2, state == length - 1
            ends = is_last or not is_right
            buffer.add([state], [action], [is_right and is_last], [0 if ends else state + 1], [ends], [False])
            if ends:
                break
    return buffer


def updates_to_learn(length, per, seed):
    buffer, states = filled_buffer(length, per, seed), np.arange(length)
    truth = np.zeros((length, 2))
    truth[states, states % 2] = (1 - 1 / length) ** (length - 1 - states)
    q, batch = np.random.default_rng(seed).normal(0, 0.1, truth.shape), None
    for updates in itertools.count(1):
        batch = buffer.sample(1, out=batch)
        entry = batch.states.item(), batch.actions.item()
        error = batch.rewards.item() + batch.discounts.item() * q[batch.next_states.item()].max() - q[entry]
        q[entry] += error / 4
        buffer.update_priorities(batch.indices, [error])
        if np.square(q - truth).mean() < 1e-3:
            return updates


def main():
    from matplotlib import pyplot

    lengths = range(2, 13, 2)
    sizes = [2 ** (length + 1) - 2 for length in lengths]
    figure, axes = pyplot.subplots(figsize=(6, 3.6), layout="constrained")
    for name, per in (("uniform", None), ("prioritized", PROPORTIONAL)):
        runs = np.array([[updates_to_learn(length, per, seed) for seed in range(10)] for length in lengths])
        print(name, dict(zip(lengths, np.median(runs, axis=1).tolist(), strict=True)), flush=True)
        axes.loglog(sizes, np.median(runs, axis=1), "o-", label=name)
        axes.fill_between(sizes, runs.min(axis=1), runs.max(axis=1), alpha=0.2)
    axes.set(
        xlabel="transitions in replay", ylabel="updates to learn", title="Blind Cliffwalk: median and range of 10 runs"
    )
    axes.legend()
    figure.savefig(Path(__file__).parents[1] / "docs/cliffwalk.png", dpi=110)


if __name__ == "__main__":
    main()
