"""Small envs with a number in `info` to limit."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ACTIONS = {
    "discrete": spaces.Discrete(2),
    "continuous": spaces.Box(0, 1, (1,)),
    "hybrid": spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1,))]),
}


class Oven(gym.Env):
    """A step pays its power times the price that it shows, and makes as much `heat` as it has power."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, actions="discrete", way="plain", length=5):
        self.action_space, self.way, self.length = ACTIONS[actions], way, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=0 if self.way == "one_seed" else seed)
        self.steps = 0
        return self._next_price(), {}

    def step(self, action):
        power = float(np.mean(np.hstack(action) if isinstance(action, tuple) else action))
        self.steps, reward = self.steps + 1, power * float(self.price[0])
        info = {
            "sparse": {"heat": power} if power else {},
            "nested": {"oven": {"heat": np.float32(power)}},
            "text": {"heat": "high"},
            "faulty": {"heat": np.nan},
        }.get(self.way, {"heat": power})
        return self._next_price(), reward, False, self.steps == self.length, info | {"fuel": 1 + power}

    def _next_price(self):
        self.price = np.float32([1.0 if self.way == "constant" else self.np_random.random()])
        return self.price
