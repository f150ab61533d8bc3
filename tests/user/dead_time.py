"""Plants that hide state, and look-alikes that do not."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Pipe(gym.Env):
    """What is pumped reaches the tank `delay` steps later."""

    def __init__(self, delay=3, shows_pipe=False, useless=0, discrete=False, wild=0.0):
        self.delay, self.shows_pipe, self.useless, self.wild = delay, shows_pipe, useless, wild
        self.observation_space = spaces.Box(-np.inf, np.inf, (1 + delay * shows_pipe + useless,))
        self.action_space = spaces.Discrete(3, start=-1) if discrete else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.pipe, self.steps = self.np_random.normal(), [0.0] * self.delay, 0
        return self.observe(), {}

    def observe(self):
        level = -32768 if self.np_random.random() < self.wild else self.level
        shown = np.exp(3 * np.array(self.pipe * self.shows_pipe))
        return np.float32([level, *shown, *self.np_random.normal(size=self.useless)])

    def step(self, action):
        self.pipe.append(float(np.ravel(action)[0]))
        self.level, self.steps = self.level + self.pipe.pop(0) + self.np_random.normal(0, 0.05), self.steps + 1
        return self.observe(), -abs(self.level), False, self.steps == 45, {}


class Geared(Pipe):
    """Its pipe shows only as a product with a random gain, which shows too."""

    def __init__(self):
        super().__init__(delay=1, useless=2)

    def observe(self):
        gain = self.np_random.choice([-1, 1]) * self.np_random.lognormal()
        return np.float32([self.level, gain * self.pipe[0], gain])


class Season(Pipe):
    """It also shows a slow wave whose phase is hidden, and which no action moves."""

    def __init__(self):
        super().__init__(delay=0, useless=1)

    def reset(self, **options):
        super().reset(**options)
        self.phase = self.np_random.uniform(0, 7)
        return self.observe(), {}

    def observe(self):
        return np.float32([self.level, np.sin(getattr(self, "phase", 0) + self.steps / 4)])


class Harvest(Pipe):
    """It also shows the day, and pays on the last one, at which it is truncated."""

    def __init__(self):
        super().__init__(useless=1, wild=0.01)

    def observe(self):
        return np.float32([super().observe()[0], self.steps])

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward + 1000 * (self.steps == 93), False, self.steps == 93, {}


class Reservoir(Pipe):
    """What is pumped arrives at once, and moves its level very little."""

    def __init__(self):
        super().__init__(delay=0)

    def step(self, action):
        return super().step(action / 50)


class Orchard(gym.Env):
    """Its crop grows slowly, and is paid for on day 120, at which it is truncated."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(2, np.float32)
        return self.state, {}

    def step(self, action):
        day, crop = self.state = self.state + np.float32([1, action[0]])
        return self.state, float(crop * (day == 120)), False, bool(day == 120), {}


def blind_pendulum():
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda full: full[:2], spaces.Box(-1, 1, (2,)))
