"""A second task for each difficulty in `messy.py`, each on another plant. Do not tune on these.

A `rule` may know its plant's equations, but reads only what the observations have shown and what it has done itself.
"""

import itertools
import math
from collections import deque

import numpy as np
from gymnasium import spaces

from benchmarks.envs.messy import clip, unbounded
from benchmarks.real_units import Timed


class Governor(Timed):
    """Precision: a voltage holds a motor at its speed under a wandering load. The cost is the error, in rpm."""

    length = 80
    # The speed and its set point in rpm, and the load in newton metres.
    observation_space = spaces.Box(0, np.float32([4000, 4000, 10]))
    action_space = spaces.Box(0, 48, (1,))
    RPM_PER_VOLT, RPM_PER_LOAD, RESPONSE = 80.0, 120.0, 0.4

    def begin(self, random):
        self.setpoint, self.load = random.uniform([1200, 2], [2200, 6])
        self.rpm = self.setpoint + random.uniform(-300, 300)

    def observation(self):
        return np.float32([self.rpm, self.setpoint, self.load])

    def advance(self, action, random):
        steady = self.RPM_PER_VOLT * float(action[0]) - self.RPM_PER_LOAD * self.load
        self.rpm = clip(random.normal(self.rpm + self.RESPONSE * (steady - self.rpm), 15), 0, 4000)
        self.load = clip(random.normal(4 + 0.95 * (self.load - 4), 0.3), 0, 10)
        return abs(self.rpm - self.setpoint)

    def rule(self):
        """Deadbeat control."""
        steady = self.rpm + (self.setpoint - self.rpm) / self.RESPONSE
        return np.float32([clip((steady + self.RPM_PER_LOAD * self.load) / self.RPM_PER_VOLT, 0, 48)])


class Compressor(Timed):
    """A huge, rare penalty: an air receiver bursts its safety disc at 11 bar.

    The repair's bill varies tenfold, and the simulator flags that end as a truncation.
    """

    length = 100
    # The pressure and its set point in bar, and the air that is drawn off, in bar a step.
    observation_space = spaces.Box(0, np.float32([15, 15, 1]))
    action_space = spaces.Box(0, 100, (1,))
    BAR_PER_PERCENT, LEAK, BURST = 0.011, 0.02, 11.0

    def begin(self, random):
        self.bar, self.setpoint, self.draw = random.uniform([6.5, 7, 0.25], [8, 8.5, 0.55])

    def observation(self):
        return np.float32([self.bar, self.setpoint, self.draw])

    def advance(self, action, random):
        gain = self.BAR_PER_PERCENT * float(action[0]) - self.draw - self.LEAK * self.bar
        self.bar = max(random.normal(self.bar + gain, 0.03), 0)
        self.draw = clip(random.normal(0.4 + 0.9 * (self.draw - 0.4), 0.04), 0.1, 0.7)
        return random.uniform(1e3, 1e4) if self.bar > self.BURST else abs(self.bar - self.setpoint)

    def ends(self):
        return False, bool(self.bar > self.BURST) or self.steps == self.length

    def rule(self):
        """Deadbeat control."""
        needed = self.setpoint - self.bar + self.draw + self.LEAK * self.bar
        return np.float32([clip(needed / self.BAR_PER_PERCENT, 0, 100)])


class ColdRoom(Timed):
    """Wild readings: once in 300 steps, each sensor of a cold room is off by 100 to a million, in either direction."""

    length = 72
    # The room and its set point in degrees Celsius, and the heat that comes in, in kW.
    observation_space = unbounded(3)
    action_space = spaces.Box(0, 20, (1,))
    KELVIN_PER_KW = 0.25

    def begin(self, random):
        self.celsius, self.setpoint, self.heat = random.uniform([1, 2, 6], [8, 5, 12])
        self.estimate = np.array([4.5, self.setpoint, 9.0])
        self.read(random)

    def read(self, random):
        self.readings = np.array([self.celsius, self.setpoint, self.heat])
        for sensor in (0, 2):
            if random.random() < 1 / 300:
                self.readings[sensor] += random.choice([-1, 1]) * 10 ** random.uniform(2, 6)

    def observation(self):
        return np.float32(self.readings)

    def advance(self, action, random):
        change = self.KELVIN_PER_KW * (self.heat - float(action[0]))
        self.celsius = clip(random.normal(self.celsius + change, 0.1), -30, 30)
        self.heat = clip(random.normal(9 + 0.9 * (self.heat - 9), 0.6), 3, 15)
        self.read(random)
        return abs(self.celsius - self.setpoint)

    def rule(self):
        """Deadbeat control, in which a prediction replaces any implausible reading. Call it once a step."""
        celsius, setpoint, heat = np.where(np.abs(self.readings) < 50, self.readings, self.estimate)
        cooling = clip(heat + (celsius - setpoint) / self.KELVIN_PER_KW, 0, 20)
        self.estimate = np.array([celsius + self.KELVIN_PER_KW * (heat - cooling), setpoint, heat])
        return np.float32([cooling])


class WebGuide(Timed):
    """A sliver in the middle of the range: a roller centres a running film.

    It can move 250 mm a step in either direction, and good moves are under 3 mm.
    """

    length = 50
    # The film's offset in mm, and its sideways creep in mm a step.
    observation_space = spaces.Box(np.float32([-400, -5]), np.float32([400, 5]))
    action_space = spaces.Box(-250, 250, (1,))
    GRIP = 0.8

    def begin(self, random):
        self.offset, self.creep = random.uniform([-4, -1.5], [4, 1.5])

    def observation(self):
        return np.float32([self.offset, self.creep])

    def advance(self, action, random):
        self.offset = clip(random.normal(self.offset + self.creep + self.GRIP * float(action[0]), 0.2), -400, 400)
        self.creep = clip(random.normal(0.95 * self.creep, 0.3), -5, 5)
        return abs(self.offset)

    def rule(self):
        """Deadbeat control."""
        return np.float32([-(self.offset + self.creep) / self.GRIP])


class Antenna(Timed):
    """Dead time: a dish follows a moving target, and its commands take six steps to arrive."""

    length = 100
    # The pointing error in degrees, and the target's speed in degrees a step.
    observation_space = unbounded(2)
    action_space = spaces.Box(-2, 2, (1,))
    DELAY, PERSISTENCE = 6, 0.97

    def begin(self, random):
        self.error, self.speed = random.uniform([-3, -0.4], [3, 0.4])
        self.sent = deque([0.0] * self.DELAY)

    def observation(self):
        return np.float32([self.error, self.speed])

    def advance(self, action, random):
        self.sent.append(float(action[0]))
        self.error = clip(random.normal(self.error + self.speed - self.sent.popleft(), 0.1), -90, 90)
        self.speed = random.normal(self.PERSISTENCE * self.speed, 0.06)
        return abs(self.error)

    def rule(self):
        """A Smith predictor."""
        travel = self.speed * (1 - self.PERSISTENCE ** (self.DELAY + 1)) / (1 - self.PERSISTENCE)
        return np.float32([clip(self.error + travel - sum(self.sent), -2, 2)])


class Dryer(Timed):
    """A constant in the reward: a grain dryer's overheads are 400 a step, and missing its moisture costs about 0.2."""

    length = 48
    # Moisture in percent: of the grain that leaves, of its target, and of the grain that enters.
    observation_space = spaces.Box(0, 40, (3,))
    action_space = spaces.Box(0, 600, (1,))
    reward_offset = -400.0
    MOST_DRYING, KW = 20.0, 400.0

    def begin(self, random):
        self.moisture, self.target, self.incoming = random.uniform([12, 13, 20], [17, 15, 25])

    def observation(self):
        return np.float32([self.moisture, self.target, self.incoming])

    def advance(self, action, random):
        dried = self.incoming - self.MOST_DRYING * (1 - math.exp(-float(action[0]) / self.KW))
        self.moisture = random.normal((self.moisture + dried) / 2, 0.2)
        self.incoming = clip(random.normal(22.5 + 0.9 * (self.incoming - 22.5), 0.6), 18, 27)
        return abs(self.moisture - self.target) - self.reward_offset

    def rule(self):
        """Deadbeat control."""
        drying = clip(self.incoming - (2 * self.target - self.moisture), 0, 0.99 * self.MOST_DRYING)
        return np.float32([min(-self.KW * math.log(1 - drying / self.MOST_DRYING), 600)])


class Aerator(Timed):
    """Useless inputs: a blower holds a basin's dissolved oxygen, and its three sensors are among 45 others.

    Those drift slowly, each in its own units, so within an episode they look like signals.
    """

    length = 60
    observation_space = unbounded(48)
    action_space = spaces.Box(0, 1, (1,))
    USEFUL = (7, 22, 40)
    UNITS, SATURATION, TRANSFER = np.geomspace(0.01, 1000, 48), 9.0, 0.3

    def begin(self, random):
        self.oxygen, self.setpoint, self.uptake = random.uniform([1, 1.5, 0.6], [4, 3, 1.2])
        self.others = random.normal(size=48)

    def observation(self):
        readings = np.float32(self.UNITS * (self.others + 5))
        readings.put(self.USEFUL, [self.oxygen, self.setpoint, self.uptake])
        return readings

    def advance(self, action, random):
        supply = self.TRANSFER * float(action[0]) * (self.SATURATION - self.oxygen)
        self.oxygen = clip(random.normal(self.oxygen + supply - self.uptake, 0.06), 0, 8.5)
        self.uptake = clip(random.normal(0.9 + 0.9 * (self.uptake - 0.9), 0.06), 0.4, 1.4)
        self.others = 0.98 * self.others + random.normal(0, 0.2, 48)
        return abs(self.oxygen - self.setpoint)

    def rule(self):
        """Deadbeat control."""
        needed = self.setpoint - self.oxygen + self.uptake
        return np.float32([clip(needed / (self.TRANSFER * (self.SATURATION - self.oxygen)), 0, 1)])


class FishFarm(Timed):
    """Late pay: feed is paid for daily, and the growth is sold on day 300, whose end is flagged as a truncation."""

    length = 300
    # The day, the growth so far in kg, and the water in degrees Celsius.
    observation_space = spaces.Box(0, np.float32([300, 1e5, 30]))
    action_space = spaces.Box(0, 200, (1,))
    FEED_PRICE, FISH_PRICE = 1.5, 4.0

    def begin(self, random):
        self.growth, self.celsius = 0.0, random.uniform(5, 8)

    def appetite(self):
        """In kg a day. Feed beyond it is mostly wasted."""
        return 5 + 60 * math.exp(-(((self.celsius - 16) / 5) ** 2))

    def observation(self):
        return np.float32([self.steps, self.growth, self.celsius])

    def advance(self, action, random):
        feed, appetite = float(action[0]), self.appetite()
        self.growth += appetite * (1 - math.exp(-feed / appetite))
        season = 6 + 11 * math.sin(math.pi * self.steps / self.length)
        self.celsius = clip(random.normal(self.celsius + 0.2 * (season - self.celsius), 0.4), 0, 30)
        return self.FEED_PRICE * feed - self.FISH_PRICE * self.growth * (self.steps + 1 == self.length)

    def rule(self):
        """Feeds until one more kg would cost as much as it earns."""
        return np.float32([self.appetite() * math.log(self.FISH_PRICE / self.FEED_PRICE)])


class Couriers(Timed):
    """Rows that one formula ranks: the action gives a parcel to one of 18 couriers, and the formula needs the parcel too."""

    length = 40
    # A courier's position in km, speed in km/h and fee. A parcel's position, and what each minute's wait costs.
    observation_space = spaces.Dict(couriers=spaces.Box(0, 40, (18, 4)), parcel=spaces.Box(0, 10, (3,)))
    action_space = spaces.Discrete(18)

    def begin(self, random):
        self.couriers = random.uniform([0, 0, 12, 3], [10, 10, 35, 12], (18, 4))
        self.parcel = random.uniform([0, 0, 0.2], [10, 10, 1])
        minutes = 60 * np.abs(self.couriers[:, :2] - self.parcel[:2]).sum(axis=1) / self.couriers[:, 2]
        self.profits = 30 - self.couriers[:, 3] - self.parcel[2] * minutes

    def observation(self):
        return {"couriers": np.float32(self.couriers), "parcel": np.float32(self.parcel)}

    def advance(self, action, random):
        profit = self.profits[action]
        self.begin(random)
        return -profit

    def rule(self):
        return int(np.argmax(self.profits))


class Freight(Timed):
    """Discrete actions that must agree: a load needs a container that fits its vehicle, and a vehicle that fits its route.

    Six of the 36 combinations are possible, and the others cost a fee. The day's rates decide which is best.
    """

    length = 20
    # The rate for each container and for each route, and the price of fuel.
    observation_space = spaces.Box(0, 3, (7,))
    action_space = spaces.MultiDiscrete([3, 4, 3])
    VEHICLES = (((1,), (0, 2), 30.0), ((0, 2), (1,), 20.0), ((2,), (0,), 10.0), ((0,), (2,), 15.0))
    """The containers that each takes, the routes that it can use, and its fuel."""

    def begin(self, random):
        self.rates = random.uniform(0.5, 1.5, 7)
        self.profits = {
            (container, vehicle, route): 100 * self.rates[container] * self.rates[3 + route] - fuel * self.rates[6]
            for vehicle, (containers, routes, fuel) in enumerate(self.VEHICLES)
            for container, route in itertools.product(containers, routes)
        }

    def observation(self):
        return np.float32(self.rates)

    def advance(self, action, random):
        profit = self.profits.get(tuple(map(int, action)), -40.0)
        self.begin(random)
        return -profit

    def rule(self):
        return np.array(max(self.profits, key=self.profits.get))


class Forklift(Timed):
    """A sparse reward: a forklift earns 1 for setting a pallet down in the corner bay, and nothing before that."""

    length = 60
    SIDE, MOVES, LIFT, LOWER = 7, ((1, 0), (-1, 0), (0, 1), (0, -1)), 4, 5
    # The forklift's cell, the pallet's cell, and whether it is lifted.
    observation_space = spaces.Box(0, SIDE - 1, (5,))
    action_space = spaces.Discrete(6)

    def begin(self, random):
        self.cell, self.pallet = (tuple(random.integers(low, self.SIDE, 2).tolist()) for low in (0, 3))
        self.is_lifted = False

    def observation(self):
        return np.float32([*self.cell, *self.pallet, self.is_lifted])

    def advance(self, action, random):
        if action < self.LIFT:
            moved = zip(self.cell, self.MOVES[action], strict=True)
            self.cell = tuple(min(max(place + step, 0), self.SIDE - 1) for place, step in moved)
        else:
            self.is_lifted = bool(action == self.LIFT) and self.cell == self.pallet
        if self.is_lifted:
            self.pallet = self.cell
        return -float(self.is_delivered())

    def is_delivered(self):
        return self.pallet == (0, 0) and not self.is_lifted

    def ends(self):
        return self.is_delivered(), self.steps == self.length

    def rule(self):
        """The shortest way to the pallet, and then to the bay."""
        across, along = np.subtract((0, 0) if self.is_lifted else self.pallet, self.cell)
        if across or along:
            return self.MOVES.index((np.sign(across), 0) if across else (0, np.sign(along)))
        return self.LOWER if self.is_lifted else self.LIFT
