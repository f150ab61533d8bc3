"""The env and the logger that ray_speed.py trains with."""

import json
import time

import gymnasium as gym
import numpy as np


class Idle(gym.Env):
    """Costs nothing but its wait. Its observations are 17 floats, or 84x84 frames."""

    action_space = gym.spaces.Discrete(4)

    def __init__(self, frames=False, wait=0.0):
        self.observation_space = gym.spaces.Box(0, 255, (84, 84), np.uint8) if frames else gym.spaces.Box(0, 255, (17,))
        self.wait = wait

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        if self.wait:
            time.sleep(self.wait)
        return self.observe(), 0.0, False, self.steps == 250, {}

    def observe(self):
        return np.full(self.observation_space.shape, self.steps, self.observation_space.dtype)


class Meter:
    """Notes the learner's clocks, and may slow it down."""

    def __init__(self, run_dir, wait=0.0):
        self.file, self.wait = run_dir / "meter.jsonl", wait

    def log(self, step, scalars):
        with self.file.open("a") as file:
            print(json.dumps({"step": step, "wall": time.monotonic(), "cpu": time.process_time()}), file=file)
        time.sleep(self.wait)
