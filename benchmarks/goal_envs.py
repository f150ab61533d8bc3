"""Envs with goals, for `hindsight.py`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class BitFlipping(gym.Env):
    """Flip one bit a step, until all match a random goal (Andrychowicz et al. 2017). There are as many steps as bits."""

    def __init__(self, bits=15):
        self.action_space = spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            {key: spaces.MultiBinary(bits) for key in ("observation", "achieved_goal", "desired_goal")}
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        return {"observation": self.bits.copy(), "achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal).any(axis=-1).astype(np.float32)

    def step(self, action):
        self.bits[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        return self.observe(), reward, reward == 0, self.steps == len(self.bits), {"is_success": reward == 0}


def point_maze():
    import gymnasium_robotics

    gym.register_envs(gymnasium_robotics)
    return gym.make("PointMaze_UMaze-v3")


def parking():
    """highway-env's. A crash pays a penalty that its `compute_reward` leaves out."""
    return gym.make("highway_env:parking-v0")
