"""Envs whose scores are known without training: each of four steps pays the same, whatever the action."""

from pathlib import Path

import gymnasium as gym
import numpy as np


class Stall(gym.Env):
    observation_space = gym.spaces.Box(0, 4, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, price=1.0, prices=None, diary=None, terms=None):
        self.price = float(Path(prices).read_text()) if prices else price
        self.price *= (terms or {}).get("scale", 1)
        self.diary = diary

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), self.pay(action), False, self.t == 4, {}

    def pay(self, action):
        return self.price

    def close(self):
        if self.diary:
            with Path(self.diary).open("a") as file:
                file.write("closed\n")


class Tipping(gym.RewardWrapper):
    def __init__(self, env, tip=0.0):
        super().__init__(env)
        self.tip = tip

    def reward(self, reward):
        return reward + self.tip
