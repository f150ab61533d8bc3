"""Small tasks that each have one difficulty of real simulators. `auto` was tuned on these.

Each has a `rule`, the simple controller that its goal is measured against.
"""

from collections import deque

import numpy as np
from gymnasium import spaces

from benchmarks.real_units import Timed


def unbounded(*shape):
    return spaces.Box(-np.inf, np.inf, shape)


def clip(value, low, high):
    """For one number, this is many times quicker than NumPy's."""
    return min(max(float(value), low), high)


class Tank(Timed):
    """Precision: a pump keeps a level on its set point while the outflow wanders. The cost is the error, in cm."""

    length = 60
    observation_space = unbounded(3)
    action_space = spaces.Box(0, 12, (1,))
    CM_PER_FLOW, NOISE = 2.0, 0.3

    def begin(self, random):
        self.level, self.setpoint, self.outflow = random.uniform([130, 130, 4], [170, 170, 8])

    def observation(self):
        return np.float32([self.level, self.setpoint, self.outflow])

    def advance(self, action, random):
        ripple, drift = random.normal(0, self.NOISE, 2)
        self.level = clip(self.level + self.CM_PER_FLOW * (float(action[0]) - self.outflow) + ripple, 0, 300)
        self.outflow = clip(6 + 0.9 * (self.outflow - 6) + drift, 2, 10)
        return abs(self.level - self.setpoint)

    def expected_level(self):
        """The level at the time when the next action takes effect."""
        return self.level

    def rule(self):
        """Deadbeat control."""
        return np.float32([clip(self.outflow + (self.setpoint - self.expected_level()) / self.CM_PER_FLOW, 0, 12)])


class Spill(Tank):
    """A huge, rare penalty: leaving the safe levels costs 500,000 and ends the episode."""

    def is_unsafe(self):
        return self.level <= 90 or self.level >= 210

    def advance(self, action, random):
        error = super().advance(action, random)
        return 500_000 if self.is_unsafe() else error

    def ends(self):
        return self.is_unsafe(), self.steps == self.length


class BadReadings(Tank):
    """Wild readings: each sensor gives a fault code once in 1,000 steps. The rule reads the true values."""

    def observation(self):
        readings = super().observation()
        readings[self.np_random.random(len(readings)) < 1e-3] = np.iinfo(np.int16).min
        return readings


class BigPump(Tank):
    """A sliver of the range: the pump is about 100 times as large as it needs to be."""

    action_space = spaces.Box(0, 1000, (1,))


class LongPipe(Tank):
    """Dead time: water takes four steps to reach the tank, and no sensor shows what is on its way."""

    DELAY = 4

    def begin(self, random):
        super().begin(random)
        self.in_transit = deque([6.0] * self.DELAY)

    def advance(self, action, random):
        self.in_transit.append(float(action[0]))
        return super().advance([self.in_transit.popleft()], random)

    def expected_level(self):
        return self.level + self.CM_PER_FLOW * (sum(self.in_transit) - self.DELAY * self.outflow)


class PaidTank(Tank):
    """A constant in the reward: each step also pays 1,000, which the suite leaves out of the score."""

    reward_offset = 1000.0

    def advance(self, action, random):
        return super().advance(action, random) - self.reward_offset


class ClutteredTank(Tank):
    """Useless inputs: 60 more sensors give white noise."""

    observation_space = unbounded(63)

    def observation(self):
        return np.concatenate([super().observation(), self.np_random.normal(size=60)], dtype=np.float32)


class Warehouse(Timed):
    """Late pay: goods are cheapest on day 60 of the year, and dearest half a year later. The action buys or sells."""

    length = 365
    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Box(-20, 20, (1,))
    ROOM = 1000

    def begin(self, random):
        self.stock, self.price = 0.0, self.quote(0, random)

    def quote(self, day, random):
        return random.normal(100 - 20 * np.cos(2 * np.pi * (day - 60) / self.length), 1)

    def observation(self):
        return np.float32([self.steps, self.stock, self.price])

    def advance(self, action, random):
        change = clip(action[0], -self.stock, self.ROOM - self.stock)
        bill = change * self.price
        self.stock, self.price = self.stock + change, self.quote(self.steps + 1, random)
        return bill

    def ends(self):
        return self.steps == self.length, False

    def rule(self):
        """Fills up on the 50 cheapest days, and sells out on the 50 dearest."""
        return np.float32([20 * ((self.steps in range(35, 85)) - (self.steps in range(217, 267)))])


class Queue(Timed):
    """Rows that one formula ranks: the action picks one of 30 new tickets, and earns its worth."""

    length = 25
    # A ticket's severity, its age in hours, the effort that it takes, and a number of no use.
    observation_space = spaces.Box(0, np.inf, (30, 4))
    action_space = spaces.Discrete(30)

    def begin(self, random):
        self.tickets = random.uniform([1, 0, 1, 0], [5, 72, 9, 1], self.observation_space.shape)
        self.worth = self.tickets[:, 0] * (self.tickets[:, 1] + 10) - 20 * self.tickets[:, 2]

    def observation(self):
        return np.float32(self.tickets)

    def advance(self, action, random):
        earned = self.worth[action]
        self.begin(random)
        return -earned

    def rule(self):
        return int(np.argmax(self.worth))


class Signal(Timed):
    """Ten signals, each 0 or 1. An action that repeats the signal earns 1, so chance scores 5."""

    length = 10
    observation_space = unbounded(1)
    action_space = spaces.Discrete(2)
    reward_offset = 0.0

    def begin(self, random):
        self.signal = int(random.integers(2))

    def observation(self):
        return np.float32([self.signal])

    def advance(self, action, random):
        earned = self.reward_offset + (action == self.signal)
        self.begin(random)
        return -earned

    def rule(self):
        return self.signal


class Spike(Signal):
    """Wild readings: the signal reads 1 or 2, but 65,535 on one step in 200. A second input is noise."""

    observation_space = spaces.Box(0, np.inf, (2,))

    def observation(self):
        fault, noise = self.np_random.random(2)
        return np.float32([np.iinfo(np.uint16).max if fault < 1 / 200 else self.signal + 1, noise])


class Offset(Signal):
    """A constant in the reward, which is 1,000 times what a right answer earns."""

    reward_offset = 1000.0


class SmallBytes(Signal):
    """The signal is a byte that could reach 255, as a pixel does, and four other inputs are noise."""

    observation_space = spaces.Dict(lamp=spaces.Box(0, 255, (1,), np.uint8), others=unbounded(4))

    def observation(self):
        return {"lamp": np.uint8([self.signal]), "others": np.float32(self.np_random.normal(size=4))}
