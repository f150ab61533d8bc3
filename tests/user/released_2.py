"""The envs and the network of the runs in `tests/migrations/format_2/`. Those runs hold this file's hash: do not edit it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rltrain

ACTION_SPACES = {
    "discrete": spaces.Discrete(3),
    "continuous": spaces.Box(0, 40, (1,)),
    "mixed": spaces.Dict(gear=spaces.Discrete(3), power=spaces.Box(0, 40, (1,))),
}


class Heater(gym.Env):
    """The reward is highest for an action in proportion to the demand, which is the first reading."""

    observation_space = spaces.Box(0, 100, (2,))

    def __init__(self, actions="discrete"):
        self.actions, self.action_space = actions, ACTION_SPACES[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        self.demand = self.np_random.uniform(0, 100)
        return np.float32([self.demand, self.t])

    def step(self, action):
        if self.actions == "mixed":
            output = 25 * action["gear"] + 1.25 * action["power"][0]
        else:
            output = 50 * action if self.actions == "discrete" else 2.5 * action[0]
        reward = -abs(float(output) - self.demand) / 100
        self.t += 1
        return self.observe(), reward, False, self.t == 8, {}


class Walk(gym.Env):
    """A goal env on the whole numbers from -5 to 5."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(
        {key: spaces.Box(-5, 5, (1,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.place, self.goal = 0, 0, int(self.np_random.integers(-3, 4))
        return self.observe(), {}

    def observe(self):
        place = np.float32([self.place])
        return {"observation": place, "achieved_goal": place.copy(), "desired_goal": np.float32([self.goal])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.abs(achieved_goal - desired_goal).max(axis=-1) > 0.5)

    def step(self, action):
        self.t, self.place = self.t + 1, int(np.clip(self.place + action - 1, -5, 5))
        return self.observe(), -float(self.place != self.goal), False, self.t == 8, {}


class Squashed(rltrain.Encoder):
    """Format 2's critics do not call this `forward`, and nor does its CrossQ actor."""

    def forward(self, x):
        return super().forward((x / 50).tanh())
