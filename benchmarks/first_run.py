"""Bare `rltrain` with every cache cold, whole process, to an evaluation of 475; beside Stable-Baselines3.

Usage: first_run.py [PEER_SEEDS]
"""

import statistics
import sys
import tempfile

from common import cold_caches, timed, train

# RL Baselines3 Zoo's settings for CartPole. It evaluates less often than rltrain's preset, to its advantage.
PEER = """
import sys, gymnasium as gym, torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
torch.set_num_threads(1)
model = DQN(
    "MlpPolicy", "CartPole-v1", learning_rate=2.3e-3, batch_size=64, buffer_size=100_000, learning_starts=1000,
    gamma=0.99, target_update_interval=10, train_freq=256, gradient_steps=128, exploration_fraction=0.16,
    exploration_final_eps=0.04, policy_kwargs={"net_arch": [256, 256]}, seed=int(sys.argv[1]),
)
check = EvalCallback(gym.make("CartPole-v1"), StopTrainingOnRewardThreshold(475), n_eval_episodes=10, eval_freq=2500, verbose=0)
model.learn(50_000, check)
print(check.best_mean_reward)
"""


def main():
    ours, theirs = [], []
    for seed in range(10):
        with tempfile.TemporaryDirectory() as scratch:
            run = train(f"seed={seed}", **cold_caches(scratch))
        ours.append(run)
        print(f"rltrain, seed {seed}: {run['eval_return']:.0f} in {run['wall_seconds']:.1f} s", flush=True)
        if seed < int(sys.argv[1] if sys.argv[1:] else 10):
            score, seconds = timed([sys.executable, "-c", PEER, str(seed)])
            theirs.append(seconds)
            print(f"Stable-Baselines3, seed {seed}: {float(score):.0f} in {seconds:.1f} s", flush=True)
    median, peer = statistics.median(run["wall_seconds"] for run in ours), statistics.median(theirs)
    solved = sum(run["eval_return"] >= 475 for run in ours)
    print(f"{peer / median:.1f}x: medians of {median:.1f} s and {peer:.1f} s; rltrain solved {solved} of 10")
    print(f"rltrain --help: {timed([sys.executable, '-m', 'rltrain', '--help'])[1]:.2f} s")


if __name__ == "__main__":
    main()
