"""An env that is learned within a hundred steps."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Bandit(gym.Env):
    def __init__(self):
        self.observation_space, self.action_space, self.steps = spaces.Box(0, 1, (1,)), spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.ones(1, np.float32), float(action), self.steps == 4, False, {}
