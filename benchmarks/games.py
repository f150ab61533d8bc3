"""Each game preset's final policy, against each opponent. Finished runs are kept and reused.

Usage: games.py SEEDS PRESET ...    such as: games.py 0,1,2 taxi tictactoe connect_four weiss
"""

import copy
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from common import evaluate, train
from pettingzoo.classic.tictactoe.tictactoe import raw_env

from rltrain import load_policy


def taxi(folder):
    policy, env, total, illegal = load_policy(folder), gym.make("Taxi-v4"), 0, 0
    for episode in range(1000):
        (observation, info), is_over = env.reset(seed=10**6 + episode), False
        while not is_over:
            action = policy.act(observation, info["action_mask"])
            illegal += not info["action_mask"][action]
            observation, reward, terminated, truncated, info = env.step(action)
            total, is_over = total + reward, terminated or truncated
    return f"mean return {total / 1000:.2f} over 1,000 episodes, {illegal} illegal actions"


def tictactoe(folder):
    policy = load_policy(folder)

    def results(game, player):
        """The policy's reward at the end of every line of play that its opponent can choose."""
        if any(game.terminations.values()):
            return [game.rewards[player]]
        view, found = game.observe(game.agent_selection), []
        for move in [policy.act(view)] if game.agent_selection == player else np.flatnonzero(view["action_mask"]):
            branch = copy.deepcopy(game)
            branch.step(move)
            found += results(branch, player)
        return found

    start = raw_env()
    start.reset()
    lines = [result for player in start.possible_agents for result in results(start, player)]
    return f"loses {lines.count(-1)} of all {len(lines)} lines of play"


def against(*opponents, games):
    def score(folder):
        results = (evaluate(folder, games, "--opponent", opponent) for opponent in opponents)
        return "; ".join(
            f"{r['opponent']}: {r['win_rate']:.1%} wins, {r['timeout_rate']:.1%} timeouts" for r in results
        )

    return score


PRESETS = {
    "taxi": taxi,
    "tictactoe": tictactoe,
    "connect_four": against("random", games=1000),
    "weiss": against("random", "heuristic", games=400),
}


def main():
    seeds, *presets = sys.argv[1:]
    for preset in presets:
        for seed in seeds.split(","):
            folder = Path("outputs/games", preset, seed)
            run = train(f"env={preset}", f"seed={seed}", folder=folder)
            print(f"{preset}, seed {seed}, {run['wall_seconds']:.0f} s in all: {PRESETS[preset](folder)}", flush=True)


if __name__ == "__main__":
    main()
