"""Envs as a user would write them. Workers import this file, so it leaves torch alone."""

import os
import random
import signal
import subprocess
import sys
import time
import xmlrpc.client
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Toy(gym.Env):
    """Pays 1 a step for `length` steps. Subclasses change one thing each."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, continuous=False, terminates=True):
        self.length, self.terminates = length, terminates
        if continuous:
            self.action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.seed = 0, seed
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.pay(action)
        self.t += 1
        is_over = self.t == self.length
        return self.observe(), reward, is_over and self.terminates, is_over and not self.terminates, self.info()

    def observe(self):
        return np.array([self.t, self.np_random.random()], np.float32)

    def pay(self, action):
        return 1.0

    def info(self):
        return {}


class Constant(Toy):
    def observe(self):
        return np.ones(2, np.float32)


class Remote(Toy):
    def pay(self, action):
        return float(len(xmlrpc.client.dumps((action,))) > 0)


class Match(Toy):
    """Pays for the action that the observation shows. The best return is `length`, and chance gets half."""

    def observe(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.array([self.sign, 0], np.float32)

    def pay(self, action):
        if isinstance(self.action_space, spaces.Discrete):
            return float(action == (self.sign > 0))
        return 1 - abs(float(action[0]) - 0.5 * self.sign)


class Tagged(Toy):
    """Observes (its seed, t), in one array that it overwrites. Episode lengths vary."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float64)

    def observe(self):
        if self.t == 0:
            self.length, self.array = int(self.np_random.integers(1, 7)), np.zeros(2)
        self.array[:] = self.seed, self.t
        return self.array


class Informative(Toy):
    def info(self):
        return {"height": 2.5, "is_success": self.t == self.length, "note": "text", "parts": {"speed": np.float32(3)}}


class Masked(Toy):
    """Allows two of five actions, and none at the end. It shows its mask in one of three ways."""

    action_space = spaces.Discrete(5, start=-1)

    def __init__(self, way="info"):
        super().__init__()
        self.way = way
        if way == "observation":
            self.observation_space = spaces.Dict(state=Toy.observation_space, action_mask=spaces.MultiBinary(5))
        if way == "method":
            self.action_masks = lambda: self.mask

    def observe(self):
        self.mask = np.zeros(5, np.int8)
        self.mask[self.np_random.choice(5, 2, replace=False)] = self.t < self.length
        return (
            {"state": super().observe(), "action_mask": self.mask} if self.way == "observation" else super().observe()
        )

    def pay(self, action):
        assert self.mask[action + 1], "an illegal action"
        return float(action)

    def info(self):
        return {"action_mask": self.mask} if self.way == "info" else {}


class Wide(Masked):
    """Allows every action, or the worst alone, or shows no mask."""

    def observe(self):
        self.mask = np.int8([1, *[self.way != "narrow"] * 4])
        return Toy.observe(self)

    def info(self):
        return {} if self.way == "none" else {"action_mask": self.mask}


SPACES = {
    "scalar": spaces.Box(-1, 1, (), np.float64),
    "matrix": spaces.Box(-9, 9, (2, 3), np.int16),
    "discrete": spaces.Discrete(4, start=-2),
    "multi_discrete": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [5, 0]]),
    "multi_binary": spaces.MultiBinary(5),
    "channels_first": spaces.Box(0, 255, (3, 36, 40), np.uint8),
    "channels_last": spaces.Box(0, 1, (10, 10, 4), bool),
    "nested": spaces.Dict(
        camera=spaces.Box(0, 255, (8, 8, 3), np.uint8),
        body=spaces.Tuple([spaces.Discrete(3), spaces.Dict(joints=spaces.Box(-1, 1, (2,), np.float64))]),
    ),
    "text": spaces.Text(4),
}
ACTIONS = {
    "discrete": spaces.Discrete(3, start=-1),
    "box": spaces.Box(np.float32([0, -10]), np.float32([1, 30])),
    "grid": spaces.Box(-2, 2, (2, 2), np.float64),
    "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
    "text": spaces.Text(4),
}


class Spaces(Toy):
    def __init__(self, observations="matrix", actions="discrete"):
        super().__init__()
        self.observation_space, self.action_space = SPACES[observations], ACTIONS[actions]

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


class Faulty(Toy):
    """Fails at step 3 of an episode, once the file `armed` exists. Failing removes that file."""

    def __init__(self, fault, armed="armed", arm_after=None):
        super().__init__()
        self.fault, self.armed, self.arm_after, self.steps = fault, Path(armed).absolute(), arm_after, 0

    def step(self, action):
        observation, *rest = super().step(action)
        self.steps += 1
        if self.steps == self.arm_after:
            self.armed.touch()
        if self.t == 3 and self.armed.exists():
            self.armed.unlink()
            observation = self.fail()
        return observation, *rest

    def fail(self):
        if self.fault == "raise":
            raise RuntimeError("the gears jammed")
        if self.fault == "exit":
            raise SystemExit(0)
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "spin":
            sum(range(10**14))
        return np.float32([np.nan, 0]) if self.fault == "nan" else np.float32([1])


class Unrepeatable(Toy):
    def observe(self):
        return np.random.default_rng().random(2, np.float32)


class Slow(Toy):
    def pay(self, action):
        time.sleep(0.002)
        return super().pay(action)


class Chatty(Toy):
    def pay(self, action):
        print("stepping")
        os.write(1, b"from native code\n")
        return super().pay(action)


class Native(gym.vector.VectorWrapper):
    """Passes for a native vector env, whose rows cannot be reset one by one."""

    unwrapped = property(lambda self: self)


def vector(num_envs, mode, hidden=False, masked=False):
    env = gym.vector.SyncVectorEnv([Masked if masked else lambda: Toy(3)] * num_envs, autoreset_mode=mode)
    return Native(env) if hidden else env


gym.register("Toy-v0", Toy)
gym.register("Masked-v0", Masked)


class Signalling(Toy):
    """Once the file `armed` exists, its next step sends SIGTERM, and then dies as a simulator would if `dies` does."""

    def pay(self, action):
        if Path("armed").exists():
            Path("armed").unlink()
            signal.raise_signal(signal.SIGTERM)
            if Path("dies").exists():
                raise BrokenPipeError
        return 1.0


class GloballyRandom(Toy):
    def pay(self, action):
        noise = np.random.normal() + random.gauss()
        return noise if self.t == self.length - 1 else 0.0


class WithSimulator(Toy):
    def __init__(self):
        super().__init__()
        with Path("simulators").open("a") as file:
            print(subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(100)"]).pid, file=file)


class Fragile(Toy):
    """Fails at its 30th step if `way` says so. The file `hold` slows it down, and names its process."""

    def __init__(self, way="sound", render_mode=None):
        super().__init__()
        self.way, self.steps = way, 0

    def pay(self, action):
        self.steps += 1
        if self.steps == 30 and self.way == "crash":
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        assert self.steps != 30 or not self.way.endswith("raise"), f"told to {self.way}"
        if self.steps > 30 and Path("hold").exists():
            Path(f"held-{os.getpid()}").touch()
            time.sleep(0.5)
        return float(action)

    def state_dict(self):
        """Its count of steps is left out, so that a rebuilt env fails again only after another 30."""
        return {}

    def load_state_dict(self, state):
        pass

    def render(self):
        return np.full((20, 40, 3), 50 * self.t, np.uint8)
