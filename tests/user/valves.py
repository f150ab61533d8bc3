"""Plants that fail if an action moves too fast."""

import gymnasium as gym
import numpy as np
from dead_time import Pipe
from gymnasium import spaces

MOST = np.array([0.1, 7.0])
JUMPS = []
"""A resume ignores a failure in an episode that it throws away."""


class Valves(gym.Env):
    """Two valves with awkward ranges, and perhaps a switch. Its episodes differ in length."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, has_switch=False):
        self.valves = spaces.Box(np.float32([1000.3, -70]), np.float32([1003.1, 30]))
        self.action_space = spaces.Dict(switch=spaces.Discrete(3), valves=self.valves) if has_switch else self.valves

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.last, self.steps_left = None, self.np_random.integers(3, 15)
        return self.observe(), {}

    def observe(self):
        return np.float32(self.np_random.uniform(-1, 1, 2))

    def step(self, action):
        now = np.float64(action["valves"] if isinstance(action, dict) else action)
        change = np.zeros(2) if self.last is None else np.abs(now - self.last)
        if (change > MOST).any():
            JUMPS.append(change)
            raise ValueError(f"it moved by {change}")
        self.last, self.steps_left = now, self.steps_left - 1
        return self.observe(), (change / MOST).max(), False, not self.steps_left, {"wear": change[0]}


class GoalValves(Valves):
    observation_space = spaces.Dict(achieved_goal=spaces.Box(-1, 1, (1,)), desired_goal=spaces.Box(-1, 1, (1,)))

    def observe(self):
        return {"achieved_goal": super().observe()[:1], "desired_goal": np.float32([0.5])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)

    def step(self, action):
        observation, _, *others = super().step(action)
        return observation, self.compute_reward(*observation.values(), {}), *others


class SlowPipe(Pipe):
    def step(self, action):
        assert not self.steps or abs(float(action[0]) - self.pipe[-1]) <= 1.5
        return super().step(action)


def bang_bang(observation):
    return np.float64([1000.3, -70] if observation[0] < 0 else [1003.1, 30])


class Overshoot:
    """As a PI controller with no clipping does, it first asks for far more than the second valve can give."""

    opening = -500

    def __call__(self, observation):
        action, self.opening = [1001, self.opening], 0
        return action
