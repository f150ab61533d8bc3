"""Envs and controllers that keep state, for tests of evaluation and of baselines."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rltrain


class Heater(gym.Env):
    """A room that leaks heat, with a set point that each episode draws. Episodes differ in length."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Box(-2, 2, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.t, self.heat = seed, 0, 0.0
        self.target, self.length = self.np_random.uniform(0.5, 1), int(self.np_random.integers(5, 12))
        return self.show(), {}

    def show(self):
        return np.float32([self.target - self.heat])

    def step(self, action):
        self.t, self.heat = self.t + 1, 0.7 * self.heat + 0.3 * float(action[0])
        return self.show(), -abs(self.target - self.heat), False, self.t == self.length, {}


class PI:
    def __init__(self):
        self.integral = 0.0

    def __call__(self, observation):
        self.integral += float(observation[0])
        return np.float32([0.5 * observation[0] + 0.1 * self.integral])


never_reset = PI()


class Feedforward:
    def __init__(self, env):
        self.power = env.target

    def __call__(self, observation):
        return [self.power]


class Echo(Heater):
    """Notes the actions that it gets."""

    actions = []  # noqa: RUF012

    def step(self, action):
        self.actions.append(action)
        return super().step(action)


GIVEN = None


def constant(observation):
    return GIVEN


class Guess(gym.Env):
    """Pays 1 for guessing each of twelve hidden coins. `coins` says where they come from."""

    observation_space, action_space = spaces.Box(0, 1, (1,), np.float32), spaces.Discrete(2)

    def __init__(self, coins="seeded", length=12):
        self.coins, self.length, self.own = coins, length, np.random.default_rng(None if coins == "unseeded" else 7)

    def toss(self):
        sources = {"seeded": self.np_random, "global": np.random}
        return 0 if self.coins == "fixed" else int(sources.get(self.coins, self.own).random() < 0.5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([self.own.random() if self.coins == "unseeded" else 0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([0]), float(action == self.toss()), False, self.t == self.length, {"early": self.t < 10}


class QuitsOnOne(Guess):
    """Action 1 ends the episode, so players draw different amounts of randomness."""

    def reset(self, **options):
        super().reset(**options)
        return np.float32([np.random.random()]), {}

    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, action == 1, truncated, info


def zero(observation):
    return 0


def one(observation):
    return 1


def dies(observation):
    os._exit(3)


SHIFT = {"episodes": 0, "hint": 0}


class Wearing(Guess):
    """Pays the number of episodes that any instance has begun, and tells a rule of its coin through the module."""

    def reset(self, **options):
        SHIFT["episodes"] += 1
        SHIFT["hint"] = SHIFT["episodes"] % 2
        return super().reset(**options)

    def step(self, action):
        return np.float32([0]), float(SHIFT["episodes"]), True, False, {"right": action == SHIFT["hint"]}


def reads_the_hint(observation):
    with Path("calls").open("a") as file:
        file.write(".")
    return SHIFT["hint"]


class Long(gym.Env):
    """Pays 1 at each step, and truncates itself if it has a length."""

    observation_space, action_space = spaces.Box(0, 1, (1,), np.float32), spaces.Discrete(2)
    total = 0

    def __init__(self, length=None):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t, self.total = self.t + 1, self.t
        info = {"t": self.t, "inf": np.inf} | ({"alarm": 1} if self.t == 2 else {})
        return np.float32([0]), 1.0, False, self.t == self.length, info


def limited(steps):
    return gym.wrappers.TimeLimit(Long(), steps)


class LongBatch(rltrain.BatchEngine):
    observation_space, action_space = Long.observation_space, Long.action_space

    def __init__(self, num_envs):
        pass

    def reset(self, rows, seeds, out):
        pass

    def step(self, actions, out):
        out.rewards[:] = 1
        out.decision_id[:] += 1


class RawBatch(LongBatch):
    """Reads its actions from their bytes, as native code would."""

    action_space = Heater.action_space

    def step(self, actions, out):
        out.rewards[:] = np.frombuffer(actions, np.float32, len(actions))
        out.decision_id[:] += 1


class Configured(Long):
    def __init__(self, config):
        super().__init__(length=1)
        self.config = config

    def step(self, action):
        return *super().step(action)[:4], self.config


class Negated(gym.ObservationWrapper):
    def observation(self, observation):
        return -observation


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward
