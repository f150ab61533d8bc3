"""Whole processes, until a 10-episode evaluation reaches a score: `auto` with no preset, beside Stable-Baselines3 with
RL Zoo's settings. Both evaluate equally often, on one thread. Times are processor seconds, and the peer's are kept
under outputs/time_to_score.

Usage: time_to_score.py [ROW ...] [--seeds 0,1,2] [--peer-seeds 0,1,2]
"""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from common import processor_seconds, timed, train

RUNS = Path("outputs/time_to_score")
PEER = """
import json, sys, gymnasium as gym, stable_baselines3
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
(env, goal, steps, every, algorithm, settings), seed = json.loads(sys.argv[1]), int(sys.argv[2])
model = getattr(stable_baselines3, algorithm)("MlpPolicy", env, seed=seed, device="cpu", **settings)
check = EvalCallback(gym.make(env), StopTrainingOnRewardThreshold(goal), n_eval_episodes=10, eval_freq=every, verbose=0)
model.learn(steps, check)
print(check.best_mean_reward)
"""
ZOO_DQN = {
    "learning_rate": 6.3e-4,
    "batch_size": 128,
    "buffer_size": 50_000,
    "learning_starts": 0,
    "target_update_interval": 250,
    "train_freq": 4,
    "gradient_steps": -1,
    "policy_kwargs": {"net_arch": [256, 256]},
    "exploration_fraction": 0.12,
    "exploration_final_eps": 0.1,
}


class Row(NamedTuple):
    env: str
    goal: float
    steps: int
    every: int
    algorithm: str
    settings: dict


ROWS = {
    "lunarlander": Row("LunarLander-v3", 200, 100_000, 5000, "DQN", ZOO_DQN),
    "pendulum": Row("Pendulum-v1", -200, 20_000, 1000, "SAC", {"learning_rate": 1e-3}),
    "halfcheetah": Row("HalfCheetah-v5", 5000, 100_000, 5000, "SAC", {"learning_starts": 10_000}),
}


def ours(row, seed):
    settings = f"env.id={row.env} seed={seed} trainer.total_steps={row.steps} trainer.eval_every={row.every}"
    summary, seconds = processor_seconds(train, *settings.split(), f"trainer.stop_at_return={row.goal}")
    return seconds, summary["eval_return"] >= row.goal


def peers(row, seed):
    if not (file := RUNS / f"{row.env}-{seed}.json").exists():
        (output, _), seconds = processor_seconds(timed, [sys.executable, "-c", PEER, json.dumps(row), str(seed)])
        RUNS.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps([seconds, float(output) >= row.goal]))
    return json.loads(file.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    for flag in ("--seeds", "--peer-seeds"):
        parser.add_argument(flag, default=[0, 1, 2], type=lambda text: [int(seed) for seed in text.split(",")])
    arguments, ratios = parser.parse_args(), []
    for name in arguments.rows or ROWS:
        theirs = [peers(ROWS[name], seed) for seed in arguments.peer_seeds]
        own = [ours(ROWS[name], seed) for seed in arguments.seeds]
        # A miss counts against rltrain as never, and against the peer only as the time that it took.
        median = statistics.median(seconds if is_reached else float("inf") for seconds, is_reached in own)
        ratios.append(statistics.median(seconds for seconds, _ in theirs) / median)
        each = [
            ", ".join(f"{s:.1f}{'' if is_reached else ' (missed)'}" for s, is_reached in runs) for runs in (own, theirs)
        ]
        print(f"{name}: {ratios[-1]:.1f}x; {each[0]} s against {each[1]} s", flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(ratios) if all(ratios) else 0:.1f}x")


if __name__ == "__main__":
    main()
