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


class Kiln(Oven):
    """It pays only at the highest prices, so its rewards are sparse."""

    def step(self, action):
        is_paid = self.price[0] > 0.99
        observation, reward, *rest = super().step(action)
        return observation, reward * is_paid, *rest


class Scripted(gym.Env):
    """Whatever is done, each episode of two steps has the `cost` that its env's `script` gives next, on each step.

    A script's `None` is an episode that costs -9 and then fails. A list is no number.
    """

    observation_space, action_space = Oven.observation_space, ACTIONS["discrete"]

    def __init__(self, script, is_seeded=True):
        self.script, self.is_seeded, self.episodes = script, is_seeded, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cost, self.steps = self.script[self.episodes % len(self.script)], 0
        self.episodes += 1
        return np.float32([self.np_random.random() if self.is_seeded else self.cost]), {}

    def step(self, action):
        self.steps += 1
        if self.cost is None and self.steps == 2:
            raise OverflowError("The solver diverged.")
        return np.float32([0]), 0.0, False, self.steps == 2, {"cost": -9 if self.cost is None else self.cost}


class Fragile(Oven):
    """Its cost is 1, but for a spike on one of its steps, which an evaluation is too short to reach."""

    total = 0

    def step(self, action):
        *outputs, _ = super().step(action)
        self.total += 1
        return *outputs, {"wear": 1 + 500 * (self.total == 150)}


class Ageing(Fragile):
    """Its cost rises from 1 to 3, later than an evaluation reaches, and so no single step stands out in training."""

    def step(self, action):
        *outputs, _ = super().step(action)
        return *outputs, {"wear": 3 if self.total > 150 else 1}
