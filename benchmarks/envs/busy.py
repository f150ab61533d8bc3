"""An env whose step takes a chosen amount of pure Python, as a simulator written in it does."""

import gymnasium as gym


def compute(iterations):
    level = 0.5
    for _ in range(iterations):
        level = 3.7 * level * (1 - level)
    return level


class Busy(gym.Wrapper):
    def __init__(self, iterations=0, id="Pendulum-v1"):
        super().__init__(gym.make(id))
        self.iterations = iterations

    def step(self, action):
        compute(self.iterations)
        return super().step(action)
