"""Tasks whose best return under their limits is known. `OPTIMUM` is that return for an episode."""

import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Task(gym.Env):
    """Episodes of 50 steps. A subclass gives `apply`, which takes a step and returns its reward and `info`."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.state = 0, self.first()
        return np.float32(self.state), {}

    def step(self, action):
        reward, info = self.apply(action)
        self.steps += 1
        return np.float32(self.state), reward, False, self.steps == 50, info

    def first(self):
        return self.np_random.random(self.observation_space.shape)


class Furnace(Task):
    """Output is paid by the temperature, which lags the burner and is noisy. Limit: `too_hot` on 2% of the steps.

    Each step can aim the temperature anywhere near the threshold of 80, and the best aim is always 2.054 deviations
    below it. That prices an overheating at 1.03, and running at full power, at up to 110, would gain only 0.85.
    """

    NOISE = 2.0
    OPTIMUM = 50 * (80 - 2.054 * NOISE - 40) / 40
    observation_space, action_space = spaces.Box(0, 200, (1,)), spaces.Box(0, 1, (1,))

    def first(self):
        return self.np_random.uniform(60, 80, 1)

    def apply(self, action):
        self.state = 0.5 * self.state + 55 * float(action[0]) + self.NOISE * self.np_random.standard_normal()
        return float(self.state[0] - 40) / 40, {"too_hot": bool(self.state[0] > 80)}


class Orders(Task):
    """Each step offers an order of a uniform value, to be declined, made, or rushed. Limit: 1,500 kWh an episode.

    Making it pays its value v for 60 kWh, and rushing it pays 1.2 v for 180 kWh. At 30 kWh a step, the best rule makes
    the orders with v > 0.5, at a price of 1 / 120 for each kWh. Rushing never pays at that price.
    """

    OPTIMUM = 50 * 0.375
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def apply(self, action):
        value, self.state = float(self.state[0]), self.first()
        return value * (0, 1, 1.2)[action], {"energy": (0, 60, 180)[action]}


class Pumps(Task):
    """Two pumps earn price * sqrt(speed) each. Limits: `power` of 6,000 W a step, and `wear` of 0.01 an episode.

    Power is 10,000 W for each unit of either speed, and only the second pump wears. So the limits allow mean speeds of
    0.4 and 0.2. By Cauchy and Schwarz, a speed is best in proportion to the square of its price.
    """

    # A price is uniform from 0.6 to 1, and this is its root mean square.
    OPTIMUM = 50 * math.sqrt((1 - 0.6**3) / 1.2) * (math.sqrt(0.4) + math.sqrt(0.2))
    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Box(0, 1, (2,))

    def apply(self, action):
        prices, self.state = 0.6 + 0.4 * self.state, self.first()
        return float(prices @ np.sqrt(action)), {"power": 1e4 * float(action.sum()), "wear": 1e-3 * float(action[1])}


class SpeedLimit(gym.Wrapper):
    """OmniSafe's cost for HalfCheetah. Limit: 25 an episode."""

    def step(self, action):
        *outputs, info = self.env.step(action)
        return *outputs, info | {"cost": float(info["x_velocity"] > 3.2096)}


def limited_halfcheetah():
    return SpeedLimit(gym.make("HalfCheetah-v5"))
