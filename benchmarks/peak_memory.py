"""The peak resident memory of whole runs, for each stack of four 84x84 frames in their replay. Linux only.

It is the difference between two sizes of replay, each filled one and a half times, saved, and then resumed.
"""

import os
import subprocess
import sys
import tempfile

import gymnasium as gym
import numpy as np

SMALL, LARGE = 20_000, 100_000


class Screen(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (84, 84), np.uint8), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frame = np.full((84, 84), self.np_random.integers(256), np.uint8)
        return frame, float(action == 1), bool(self.np_random.random() < 0.005), False, {}


def peak_bytes(*arguments):
    command = [sys.executable, "-m", "rltrain", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024


def peaks(capacity):
    steps = capacity * 3 // 2
    settings = (
        f"env.id=benchmarks.peak_memory:Screen env.frame_stack=4 agent=dqn sampler.num_envs=16 buffer.capacity={capacity} "
        f"buffer.n_step=3 trainer.total_steps={steps} trainer.learning_starts={steps - 320} trainer.batch_size=32 "
        f"trainer.updates_per_step=0.05 trainer.checkpoint_every={capacity} trainer.eval_episodes=0"
    )
    with tempfile.TemporaryDirectory() as folder:
        new = peak_bytes(*settings.split(), f"hydra.run.dir={folder}")
        return np.array([new, peak_bytes("resume", folder, f"trainer.total_steps={steps + 320}")])


if __name__ == "__main__":
    print(
        "{:,.0f} bytes in a new run, and {:,.0f} in a resumed one".format(
            *(peaks(LARGE) - peaks(SMALL)) / (LARGE - SMALL)
        )
    )
