"""Tunes the tutorial's PID for the tutorial's return under its limit, with the cross-entropy method.

The tutorial's own classes play, with an array of candidates in place of each gain.
`--lead` adds a lead term to the feedforward, whose gain comes last.
Usage: python -m benchmarks.tutorial_pid [--lead]
"""

import argparse
import re
from pathlib import Path

import numpy as np

LIMIT, SEEDS, CANDIDATES, ELITES, ROUNDS = 0.02, range(300), 500, 40, 12


def tutorial_classes():
    text, names = (Path(__file__).parents[1] / "docs/tutorial.md").read_text("utf-8"), {}
    exec("\n".join(re.findall("```python\n(.*?)```", text, re.DOTALL)), names)
    return names["Heater"], names["PID"]


def with_lead(pid_class):
    """The PID with the given gains. Without a seventh, it has no lead."""

    class Lead(pid_class):
        last_flow = 0.0

        def __init__(self, gains):
            super().__init__()
            self.gains, self.lead = gains[:6], gains[6:].sum(axis=0)

        def __call__(self, observation):
            change, self.last_flow = observation["flow"] - self.last_flow, observation["flow"]
            return super().__call__(observation | {"flow": observation["flow"] + self.lead * change})

    return Lead


def play(env, controller_class, gains):
    """Each candidate's mean return, and its share of steps that are too hot."""
    returns = costs = steps = 0
    for seed in SEEDS:
        (observation, _), controller, truncated = env.reset(seed=seed), controller_class(gains.T), False
        while not truncated:
            observation, reward, _, truncated, info = env.step(controller(observation))
            returns, costs, steps = returns + reward, costs + info["too_hot"], steps + 1
    return returns / len(SEEDS), costs / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lead", action="store_true")
    (env_class, pid_class), random = tutorial_classes(), np.random.default_rng(0)
    mean, spread = [4, 0.05, 5, 2.8, 12, 0.8], [2, 0.1, 3, 0.7, 1, 0.4]
    if parser.parse_args().lead:
        mean, spread = [*mean, 2], [*spread, 1]
    for _ in range(ROUNDS):
        gains = np.abs(random.normal(mean, spread, (CANDIDATES, len(mean)))).round(2)
        returns, costs = play(env_class(), with_lead(pid_class), gains)
        elites = np.lexsort([-returns, costs.clip(LIMIT)])[:ELITES]
        # Measured from the old mean, the spread does not collapse while the mean still moves.
        mean, spread = gains[elites].mean(axis=0), np.sqrt(((gains[elites] - mean) ** 2).mean(axis=0))
        print(f"gains {gains[elites[0]].tolist()}: return {returns[elites[0]]:.2f}, too hot {costs[elites[0]]:.4f}")


if __name__ == "__main__":
    main()
