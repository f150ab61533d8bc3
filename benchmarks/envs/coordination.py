"""A task whose discrete action dimensions must agree."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Machining(gym.Env):
    """A tool, a coolant, a spindle speed and a deburring pass for each of 25 parts, as in the climbing game.

    Each of four special tools suits one range of hardness, and breaks unless it runs at its own speed. The fifth tool
    works at any speed and earns less. Averaged over speeds it is the best, which traps independent dimensions.
    """

    # The part's hardness in HRC, its burrs from 0 to 1, and whether it is a thick one.
    observation_space = spaces.Box(np.float32([20, 0, 0]), np.float32([60, 1, 1]))
    action_space = spaces.MultiDiscrete([5, 3, 5, 2])
    GENERAL_TOOL, BEST_HARDNESS, COOLANTS = 4, np.array([25, 35, 45, 55]), (0, 1, 2, 1, 0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.next_part(), {}

    def next_part(self):
        self.hardness, self.burrs = self.np_random.uniform([20, 0], [60, 1])
        self.is_thick = int(self.np_random.integers(2))
        return np.float32([self.hardness, self.burrs, self.is_thick])

    def speed_for(self, tool):
        return 4 - tool - self.is_thick

    def step(self, action):
        tool, coolant, speed, deburrs = map(int, action)
        if tool == self.GENERAL_TOOL:
            dollars = 4.0
        elif speed == self.speed_for(tool):
            dollars = 10 - 0.3 * abs(self.hardness - self.BEST_HARDNESS[tool])
        else:
            dollars = -20.0
        dollars += (coolant == self.COOLANTS[tool]) - (1 if deburrs else 2 * self.burrs)
        self.steps += 1
        return self.next_part(), float(dollars), False, self.steps == 25, {}

    def rule(self):
        """The optimal action."""
        tool = int(np.abs(self.hardness - self.BEST_HARDNESS).argmin())
        return np.array([tool, self.COOLANTS[tool], self.speed_for(tool), self.burrs > 0.5])
