"""Tasks in which a few steps matter far more than the rest, for priorities.py."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Bearings(gym.Env):
    """Six noisy vibration sensors. A rare fault drives one of them up or down, and on its third step costs a repair.

    A stop for service clears any fault, at a tenth of that cost.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (6,)), spaces.Discrete(2)

    def __init__(self, rate=0.005, length=200):
        self.rate, self.length = rate, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.age = 0
        return self._observe(), {}

    def step(self, action):
        reward = -0.1 if action else -float(self.age == 3)
        self.steps, self.age = self.steps + 1, 0 if action or self.age in (0, 3) else self.age + 1
        return self._observe(), reward, False, self.steps >= self.length, {}

    def _observe(self):
        random = self.np_random
        if not self.age and random.random() < self.rate:
            self.age, self.sensor, self.sign = 1, random.integers(6), random.choice([-1, 1])
        readings = random.standard_normal(6).astype(np.float32)
        if self.age:
            readings[self.sensor] += 2 * self.sign * self.age
        return readings


class Alarms(gym.Env):
    """Six rare faults, each with its own pattern in eight noisy sensors. Each needs the right one of two remedies.

    A fault that does not get it costs 1, and a needless remedy costs 0.01.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (8,)), spaces.Discrete(3)
    PATTERNS = 2 * np.random.default_rng(0).standard_normal((6, 8))

    def __init__(self, rate=0.005, length=200):
        self.rate, self.length = rate, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        reward = -0.01 * (action != 0) if self.fault is None else -float(action != 1 + self.fault % 2)
        self.steps += 1
        return self._observe(), float(reward), False, self.steps >= self.length, {}

    def _observe(self):
        random = self.np_random
        self.fault = random.integers(len(self.PATTERNS)) if random.random() < self.rate else None
        pattern = 0 if self.fault is None else self.PATTERNS[self.fault]
        return (pattern + 0.5 * random.standard_normal(8)).astype(np.float32)


class Tenders(gym.Env):
    """Take a job at its fixed fee, or bid for one that pays 10 once in 20 times.

    The wins are noise with a large TD error. Replaying them too often makes bidding look better than it is.
    """

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, pays_the_mean=False):
        self.pays_the_mean = pays_the_mean

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        bid = 0.5 if self.pays_the_mean else 10.0 * (self.np_random.random() < 0.05)
        reward, self.steps = float(bid if action else self.fee), self.steps + 1
        return self._observe(), reward, False, self.steps >= 100, {}

    def _observe(self):
        self.fee = self.np_random.random()
        return np.array([self.fee], np.float32)
