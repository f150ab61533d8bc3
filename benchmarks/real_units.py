"""Envs in real units, each with the simple rule that an engineer would try first."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SCORED_SEEDS = range(1000, 1030)
HOUR, DAY = 3600.0, 86400.0


def wave(time, period):
    return np.sin(2 * np.pi * time / period)


class Timed(gym.Env):
    """Costs dollars for `length` steps, and declares no time limit."""

    length: int

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.begin(self.np_random)
        return self.observation(), {}

    def step(self, action):
        dollars = self.advance(action, self.np_random)
        self.steps += 1
        return self.observation(), -float(dollars), *self.ends(), {}

    def ends(self):
        """Whether the episode has terminated, and whether it is truncated."""
        return False, self.steps == self.length


class Thermostat(Timed):
    """Heating a room through a day, in watts, against the price of energy and of discomfort."""

    length = 96
    # The room, the outside and the setpoint in kelvin; sun in watts; dollars a kWh; seconds since midnight.
    observation_space = spaces.Box(np.float32([250, 240, 280, 0, 0, 0]), np.float32([340, 320, 300, 1000, 1, DAY]))
    action_space = spaces.Box(0, 5000, (1,))
    SECONDS, WATTS_LOST_PER_KELVIN, JOULES_PER_KELVIN = DAY / length, 120.0, 3e6

    def begin(self, random):
        self.room, self.mean_outside, self.setpoint = random.uniform([290, 268, 292], [296, 284, 295])

    def conditions(self):
        hour = self.steps * self.SECONDS / HOUR
        outside, sun = self.mean_outside + 4 * wave(hour - 9, 24), max(0.0, 800 * wave(hour - 6, 24))
        return outside, sun, 0.3 if 16 <= hour < 20 else 0.1

    def observation(self):
        outside, sun, price = self.conditions()
        return np.float32([self.room, outside, self.setpoint, sun, price, self.steps * self.SECONDS])

    def advance(self, action, random):
        (outside, sun, price), watts = self.conditions(), min(max(float(action[0]), 0), 5000)
        gain = watts + sun - self.WATTS_LOST_PER_KELVIN * (self.room - outside)
        self.room += gain * self.SECONDS / self.JOULES_PER_KELVIN + random.normal(0, 0.03)
        return price * watts / 1000 * self.SECONDS / HOUR + 0.1 * max(abs(self.room - self.setpoint) - 0.5, 0)

    def rule(self):
        """A proportional controller."""
        return np.float32([1500 + 3000 * (self.setpoint - self.room)]).clip(0, 5000)


class Inventory(Timed):
    """Ordering 0 to 5 pallets of each product a week ahead, for a year of seasonal demand. Unmet demand is lost."""

    length = 52
    PALLET, ROOM = 50.0, 1000

    def __init__(self, weekly_demands=(120, 80)):
        self.demands = np.array(weekly_demands, float)
        highs = {"on_hand": self.ROOM, "in_transit": 5 * self.PALLET, "forecast": 300}
        self.observation_space = spaces.Dict(
            **{k: spaces.Box(0, high, self.demands.shape) for k, high in highs.items()}
        )
        self.action_space = spaces.MultiDiscrete([6] * len(self.demands))

    def begin(self, random):
        self.on_hand = random.uniform(100, 300, len(self.demands)).round()
        self.in_transit, self.first_week = np.full(len(self.demands), 2 * self.PALLET), random.integers(52)

    @property
    def forecast(self):
        return self.demands * (1 + 0.4 * wave(self.first_week + self.steps, 52))

    def observation(self):
        return {name: np.float32(getattr(self, name)) for name in self.observation_space}

    def advance(self, action, random):
        demand = random.normal(self.forecast, 25).clip(min=0).round()
        left = np.minimum(self.on_hand + self.in_transit, self.ROOM) - demand
        self.on_hand, self.in_transit = left.clip(min=0), self.PALLET * np.asarray(action)
        return 4 * self.on_hand.sum() + 40 * (self.on_hand - left).sum() + 200 * np.count_nonzero(action)

    def rule(self):
        return base_stock(vars(self) | {"forecast": self.forecast})


def base_stock(observation):
    """Orders up to two weeks of the forecast, and a safety stock."""
    gap = 2 * observation["forecast"] + 45 - observation["on_hand"] - observation["in_transit"]
    return np.clip(np.round(gap / 50), 0, 5).astype(np.int64)


class TenProducts(Inventory):
    def __init__(self):
        super().__init__([120, 80, 100, 60, 140, 90, 110, 70, 130, 50])


class FuelDepot(Timed):
    """Each morning, a choice of three suppliers and how many litres to buy. Costs are those above the list price."""

    length = 60
    observation_space = spaces.Dict(
        litres=spaces.Box(0, 20_000, (1,)), forecast=spaces.Box(0, 6000, (1,)), premiums=spaces.Box(0, 0.2, (3,))
    )
    action_space = spaces.Dict(supplier=spaces.Discrete(3), litres=spaces.Box(0, 8000, (1,)))
    FEES, USUAL_PREMIUMS = np.array([20.0, 80.0, 160.0]), np.array([0.08, 0.06, 0.04])

    def begin(self, random):
        self.litres, self.usual_demand = random.uniform([0, 2000], [4000, 4000])
        self.quote(random)

    def quote(self, random):
        self.premiums = self.USUAL_PREMIUMS * random.uniform(0.5, 1.5, 3)

    @property
    def forecast(self):
        return self.usual_demand * (1 + 0.3 * wave(self.steps, 7))

    def observation(self):
        return {name: np.float32(np.ravel(getattr(self, name))) for name in self.observation_space}

    def advance(self, action, random):
        supplier, bought = int(action["supplier"]), float(action["litres"][0])
        left = min(self.litres + bought, 20_000) - max(random.normal(self.forecast, 500), 0)
        self.litres, price = max(left, 0), self.FEES[supplier] + self.premiums[supplier] * bought
        self.quote(random)
        return price + 0.05 * self.litres + 0.6 * (self.litres - left)

    def rule(self):
        """The newsvendor's amount, from whoever sells that cheapest."""
        litres = np.float32([self.forecast + 680 - self.litres]).clip(0, 8000)
        return {"supplier": np.argmin(self.FEES + self.premiums * litres), "litres": litres}


class ServerPool(Timed):
    """Starting and stopping servers through a day of traffic. The agent was not tuned on it."""

    length = 288
    # Requests a second, now and five minutes ago; requests waiting; servers; seconds since midnight.
    observation_space = spaces.Box(0, np.float32([2e4, 2e4, 1e6, 60, DAY]))
    action_space = spaces.Discrete(5, start=-2)
    SECONDS, RATE_PER_SERVER = DAY / length, 250.0

    def begin(self, random):
        self.usual, self.surge, self.waiting = random.uniform(3000, 7000), 0.0, 0.0
        self.rate = self.earlier_rate = self.traffic()
        self.servers = round(self.rate / self.RATE_PER_SERVER) + int(random.integers(4))

    def traffic(self):
        return self.usual * (1 + 0.5 * wave(self.steps - 86, self.length) + self.surge)

    def observation(self):
        return np.float32([self.rate, self.earlier_rate, self.waiting, self.servers, self.steps * self.SECONDS])

    def advance(self, action, random):
        self.servers, self.surge = min(max(self.servers + int(action), 1), 60), random.normal(0.9 * self.surge, 0.03)
        self.earlier_rate, self.rate = self.rate, max(self.traffic(), 0)
        excess = (self.rate - self.servers * self.RATE_PER_SERVER) * self.SECONDS
        self.waiting = min(max(self.waiting + excess, 0), 1e6)
        return 0.04 * self.servers + 0.02 * max(int(action), 0) + 5e-6 * self.waiting

    def rule(self):
        """Aims at 90% load."""
        wanted = (self.rate + self.waiting / self.SECONDS) / (0.9 * self.RATE_PER_SERVER)
        return min(max(round(wanted) - self.servers, -2), 2)


class Blender(Timed):
    """Two valves, in m³/s, keep a tank's level and temperature as its outflow wanders."""

    length = 120
    # Level in metres; the tank and its setpoint in kelvin; outflow in m³/s; air pressure in pascals, which is of no use.
    observation_space = spaces.Box(np.float32([0, 280, 300, 0, 9e4]), np.float32([4, 360, 330, 0.02, 1.1e5]))
    action_space = spaces.Box(0, 0.01, (2,))
    SECONDS, AREA, LEVEL, HOT, COLD = 30.0, 2.0, 2.0, 353.0, 285.0

    def begin(self, random):
        self.level, self.kelvin, self.setpoint, self.outflow = random.uniform([1, 300, 305, 4e-3], [3, 330, 325, 8e-3])
        self.pressure = random.normal(101_325, 800)

    def observation(self):
        return np.float32([self.level, self.kelvin, self.setpoint, self.outflow, self.pressure])

    def advance(self, action, random):
        hot, cold = np.clip(np.float64(action), 0, 0.01) * self.SECONDS
        held = self.level * self.AREA
        self.kelvin = (held * self.kelvin + hot * self.HOT + cold * self.COLD) / (held + hot + cold)
        self.level = min(max((held + hot + cold - self.outflow * self.SECONDS) / self.AREA, 0.2), 4)
        self.outflow = min(max(random.normal(self.outflow, 3e-4), 2e-3), 0.01)
        return 30 * hot + 10 * abs(self.level - self.LEVEL) + 2 * abs(self.kelvin - self.setpoint)

    def rule(self):
        """A proportional controller on each of the total flow and the mix."""
        flow = max(self.outflow + 0.02 * (self.LEVEL - self.level), 0)
        kelvin = self.setpoint + 8 * (self.setpoint - self.kelvin)
        share = min(max((kelvin - self.COLD) / (self.HOT - self.COLD), 0), 1)
        return np.float32([share * flow, (1 - share) * flow]).clip(0, 0.01)


class Rescaled(gym.Wrapper):
    """Gives each input another unit and offset, adds a sensor that never moves, and multiplies the rewards."""

    def __init__(self, env, reward_factor):
        super().__init__(env)
        (size,) = env.observation_space.shape
        self.factors, self.offsets = np.resize([1e3, 1e-4, 30, 1e6], size), np.resize([5e4, 0, -273, 1e6], size)
        self.reward_factor = reward_factor
        self.observation_space = spaces.Box(-np.inf, np.inf, (size + 1,))

    def rescale(self, observation):
        return np.float32([*(observation * self.factors + self.offsets), 101_325])

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        return self.rescale(observation), info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return self.rescale(observation), reward * self.reward_factor, *rest


def rescaled_cartpole():
    return Rescaled(gym.make("CartPole-v1"), reward_factor=1e-4)


def pendulum_without_velocity():
    return gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1"), lambda full: full[:2], gym.spaces.Box(-1, 1, (2,))
    )


def rescaled_pendulum():
    return Rescaled(gym.make("Pendulum-v1"), reward_factor=1e4)


def mean_return(env, act, seeds=SCORED_SEEDS):
    """Of `act(observation, info)`, in the rewards that the env had before any factor or offset."""
    total = 0.0
    for seed in seeds:
        (observation, info), is_over = env.reset(seed=seed), False
        while not is_over:
            observation, reward, terminated, truncated, info = env.step(act(observation, info))
            total, is_over = total + float(reward) - getattr(env, "reward_offset", 0), terminated or truncated
    return total / len(seeds) / getattr(env, "reward_factor", 1)
