"""Envs whose every step can be worked out, for tests of traces and pages."""

from decimal import Decimal

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Room(gym.Env):
    """Its episodes differ in length, it changes its action in place, and its `info` has every kind of number."""

    observation_space = spaces.Dict({"heat": spaces.Box(-99, 99, (2,)), "door": spaces.Discrete(2, start=5)})
    action_space = spaces.Box(10, 30, (1,))

    def __init__(self, leak=0.3, offset=0, dice="own"):
        self.leak, self.offset, self.dice = leak, offset, dice

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random = self.np_random if self.dice == "own" else np.random
        self.t, self.heat, self.target, self.length = 0, 0.0, random.uniform(15, 25), int(random.uniform(5, 12))
        return self.show(), {}

    def show(self):
        return {"heat": np.float32([self.heat, self.target]), "door": 5 + self.t % 2}

    def step(self, action):
        self.t, self.heat = self.t + 1, self.heat + self.leak * (float(action[0]) - self.heat)
        action[:] = 0
        info = {"t": self.t, "zones": [self.heat, 1], "cost": {"per kWh": Decimal("0.5")}, "mode": "text"}
        info |= {"alarm": True} if self.t == 3 else {}
        return self.show(), self.offset - abs(self.target - self.heat), False, self.t == self.length, info


class Flaky(Room):
    """About half of its episodes fail at their third step, by raising or by a NaN."""

    def step(self, action):
        if self.t == 2 and self.target < 17:
            raise OSError("the solver has failed")
        self.heat += np.nan if self.t == 2 and self.target < 20 else 0
        return super().step(action)


class Flat(Room):
    observation_space, action_space = Room.observation_space["heat"], spaces.Box(0, 100, (1,))

    def show(self):
        return super().show()["heat"]


def thermostat(observation):
    return observation["heat"][1:]


class Cached(gym.Env):
    """Keeps the first price that any instance was given, as a careless cache of a data file would."""

    observation_space, action_space, price = spaces.Box(0, 1, (1,)), spaces.Discrete(2), None

    def __init__(self, price=1):
        Cached.price = Cached.price or price

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), self.price, True, False, {}


HOSTILE = '=1+1,"\n</svg><script>document.title="hacked"</script><img src=x>é'


class Hostile(Room):
    observation_space = spaces.Dict({HOSTILE: spaces.Box(0, 1, ())})

    def show(self):
        return {HOSTILE: np.float32(0.5)}

    def step(self, action):
        return *super().step(action)[:4], {HOSTILE: self.t, "nan": np.nan, "huge": 1e300 * (-1) ** self.t}
