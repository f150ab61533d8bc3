"""Envs whose step takes a chosen amount of pure Python, as that of a simulator written in it does."""

import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv

from benchmarks.envs.limited import Furnace


def compute(iterations):
    level = 0.5
    for _ in range(iterations):
        level = 3.7 * level * (1 - level)
    return level


class Busy(gym.Env):
    def __init__(self, iterations):
        super().__init__()
        self.iterations = iterations

    def step(self, action):
        compute(self.iterations)
        return super().step(action)


class BusyPendulum(Busy, PendulumEnv):
    pass


class BusyFurnace(Busy, Furnace):
    pass
