"""Envs that are scarce, remember, or have other trainers' habits. Workers import this file, so it leaves torch alone."""

import argparse
import signal
from collections import deque
from decimal import Decimal
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from toys import Masked, Match, Toy


class Rig(Match):
    """Holds the file `rig-PORT` for as long as it is open."""

    def __init__(self, port=0, length=5):
        super().__init__(length)
        self.lock = Path(f"rig-{port}").absolute()
        self.lock.touch(exist_ok=False)
        with Path("ports").open("a") as ports:
            print(port, file=ports)

    def close(self):
        self.lock.unlink()


_ONLY = Toy()


def singleton():
    return _ONLY


class Days(Toy):
    """Each reset moves on to the next day, whose number is its pay."""

    def __init__(self, first=0):
        super().__init__(length=3)
        self.day = first

    def reset(self, *, seed=None, options=None):
        self.day += 1
        return super().reset(seed=seed)

    def pay(self, action):
        return self.day + 0.01 * action


class SavedDays(Days):
    def state_dict(self):
        return {"day": self.day, "history": deque([1], maxlen=3), "seen": {2}}

    def load_state_dict(self, state):
        assert (state["history"].maxlen, state["seen"]) == (3, {2})
        self.day = state["day"]


class BadlySavedDays(SavedDays):
    def state_dict(self):
        return {"file": Path("x")}


class Curriculum(Match):
    """Its episodes grow longer from the 45th on. Until then, nothing shows that it counts them."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.length = 2 if self.episodes < 45 else 4
        return super().reset(seed=seed)


class HiddenLength(Toy):
    def reset(self, *, seed=None, options=None):
        self.length = np.random.randint(10, 10**6)
        return super().reset(seed=seed)


class Free(Match):
    def pay(self, action):
        return 0.0


class Pays(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 2


class Lives(gym.Wrapper):
    """Ends an episode at each step, and resets the env only when its game is over."""

    is_over = True

    def reset(self, *, seed=None, options=None):
        if self.is_over:
            self.observation, _ = self.env.reset(seed=seed)
        return self.observation, {}

    def step(self, action):
        self.observation, reward, self.is_over, _, info = self.env.step(action)
        return self.observation, reward, True, False, info


class Unseeded(Toy):
    """Draws from every generator that Gymnasium gives it, and seeds none."""

    def __init__(self):
        super().__init__()
        self.offset = self.np_random.random()

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def pay(self, action):
        return self.offset + self.action_space.sample() * action + self.observation_space.sample()[0]


class Overflowing(Toy):
    observation_space = spaces.Box(0, 255, (2,), np.uint8)

    def observe(self):
        return np.array([300, 0])


class Sensors(Match):
    """Shows `size` times what it should, within bounds of `bound`, and pays `pay` times as much."""

    def __init__(self, size=1.0, bound=np.inf, pay=1.0):
        super().__init__()
        self.size, self.scale, self.observation_space = size, pay, spaces.Box(-bound, bound, (2,))

    def observe(self):
        return super().observe() * np.float32(self.size)

    def pay(self, action):
        return super().pay(action) * self.scale


class Boundless(Toy):
    action_space = spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (1,))

    def pay(self, action):
        assert abs(action[0]) < 100
        return 1.0


class Misnamed(Masked):
    def pay(self, action):
        return 1.0

    def info(self):
        return {"mask": self.mask}


class Same(gym.ActionWrapper):
    def action(self, action):
        return action


class Succeeds(Toy):
    """Episodes with a seed of 3 modulo 4 are short, and the only ones to say that they succeeded."""

    def reset(self, *, seed=None, options=None):
        self.length = 1 if seed % 4 == 3 else 6
        return super().reset(seed=seed)

    def pay(self, action):
        return float(self.length == 1)

    def info(self):
        numbers = {"array": np.array([2.0]), "decimal": Decimal(3), "bool": np.True_, "t": self.t}
        return numbers | ({"is_success": True} if self.t == self.length == 1 else {})


class OldHabits(Toy):
    def __init__(self):
        super().__init__(length=99)
        argparse.ArgumentParser().parse_args()

    def reset(self, seed=None):
        return super().reset(seed=seed)

    def pay(self, action):
        assert isinstance(action, int)
        return action.item()


gym.register("OldHabits-v0", OldHabits, max_episode_steps=5)


class WantsTuple(gym.Wrapper):
    def __init__(self, env, shape):
        super().__init__(env)
        assert isinstance(shape, tuple)


class Meddling(Match):
    def __init__(self):
        import torch

        super().__init__()
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        torch.set_num_threads(2)


class Mission(Toy):
    observation_space = spaces.Dict(mission=spaces.Text(9), state=Toy.observation_space)

    def observe(self):
        return {"mission": "go", "state": super().observe()}


class Signals(Toy):
    """Prints at each step, and at its 20th sends itself the signal `number`."""

    def __init__(self, number=0):
        super().__init__()
        self.number, self.steps = number, 0

    def pay(self, action):
        print("stepping", flush=True)
        self.steps += 1
        if self.steps == 20:
            signal.raise_signal(self.number)
        return 1.0


class ManyActions(Toy):
    action_space = spaces.Discrete(100_000)

    def info(self):
        return {"action_mask": np.ones(100_000, bool)}


def wrapped_vector(num_envs):
    env = gym.vector.SyncVectorEnv([Succeeds] * num_envs)
    return gym.wrappers.vector.DictInfoToList(gym.wrappers.vector.ClipReward(env, 0, 0.5))


def worst_legal(observation, mask):
    return int(np.argmax(mask)) - 1


def out_of_range(observation):
    return 7


class HalfSaved(SavedDays):
    wins = 0

    def pay(self, action):
        self.wins += 1
        return super().pay(action)


def annealed():
    steps = []
    return gym.wrappers.TransformReward(Toy(), lambda reward: steps.append(0) or reward * (len(steps) < 110))


class CountsBatches(gym.vector.VectorRewardWrapper):
    count = 0

    def rewards(self, rewards):
        self.count += 1
        return rewards * (self.count < 90)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def one_object_twice(num_envs):
    return gym.vector.SyncVectorEnv([singleton] * num_envs)


def misnamed_vector(num_envs):
    return gym.vector.SyncVectorEnv([lambda: Same(Masked(way="method"))] * num_envs)


class Map(Toy):
    def __init__(self):
        super().__init__()
        self.prize = self.np_random.random() + np.random.rand()

    def pay(self, action):
        return self.prize


class SharedDays(Toy):
    day = 0

    def reset(self, *, seed=None, options=None):
        SharedDays.day += 1
        return super().reset(seed=seed)


class SucceedsLate(Toy):
    def info(self):
        return {"is_success": self.t >= 3}


class Centring(gym.ObservationWrapper):
    def observation(self, observation):
        return observation

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def scaled():
    return gym.wrappers.TransformObservation(Toy(), lambda observation: observation / 2, None)
