"""Envs with every kind of action space. Workers import this file, so it leaves torch alone."""

import numpy as np
from gymnasium import spaces
from toys import Toy

ACTIONS = {
    "multi_discrete": spaces.MultiDiscrete([3, 3, 4], start=[0, -1, 5]),
    "grid": spaces.MultiDiscrete([[2, 3], [3, 2]], np.int32),
    "multi_binary": spaces.MultiBinary(3),
    "hybrid": spaces.Dict(amount=spaces.Box(0, 10, (1,)), tool=spaces.Discrete(3, start=1)),
    "nested": spaces.Tuple(
        [spaces.Box(-1, 1, (), np.float64), spaces.Dict(a=spaces.MultiBinary(2), b=spaces.MultiDiscrete([2, 3]))]
    ),
    "boxes": spaces.Dict(left=spaces.Box(0, 1, (2,)), right=spaces.Box(-5, 5, (1,))),
    "one_choice": spaces.Dict(move=spaces.Discrete(3)),
    "integers": spaces.Tuple([spaces.Box(0, 3, (2,), np.int32), spaces.Box(0, 1000, (1,), np.int64)]),
}


def unit(space, action):
    """Every number of an action, from 0 at its least to 1 at its most."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return np.concatenate([unit(space[key], action[key]) for key in keys])
    if isinstance(space, spaces.Box):
        return np.ravel((action - space.low) / (space.high - space.low))
    if isinstance(space, spaces.MultiBinary):
        return np.ravel(action)
    return np.ravel((action - space.start) / (getattr(space, "nvec", getattr(space, "n", 0)) - 1))


class Zigzag(Toy):
    """Pays up to 1 a step for numbers that are high and low in turn, starting as the observation says."""

    def __init__(self, actions):
        super().__init__()
        self.action_space = ACTIONS[actions]

    def observe(self):
        self.first = self.np_random.integers(2)
        return np.float32([self.first, 0])

    def pay(self, action):
        numbers = unit(self.action_space, action)
        return 1 - float(np.abs(numbers - (self.first + np.arange(len(numbers))) % 2).mean())


class Guarded(Toy):
    """Allows one choice of each head, and gives that mask in one of several forms."""

    def __init__(self, form):
        super().__init__()
        self.form, self.action_space = form, ACTIONS["nested" if form == "nested" else "multi_discrete"]

    def observe(self):
        self.sizes = (2, 2, 2, 3) if self.form == "nested" else (3, 3, 4)
        self.legal = self.np_random.integers(self.sizes)
        return super().observe()

    def pay(self, action):
        chosen = [*action[1]["a"], *action[1]["b"]] if self.form == "nested" else action - self.action_space.start
        assert list(chosen) == list(self.legal), "an illegal action"
        return 1.0

    def info(self):
        heads = tuple(np.int8(np.arange(size) == legal) for size, legal in zip(self.sizes, self.legal, strict=True))
        nested = (None, {"a": np.int8(self.legal[:2]), "b": heads[2:]})
        return {"action_mask": {"flat": np.concatenate(heads), "heads": heads, "nested": nested}[self.form]}


class Cue(Toy):
    """Shows a sign at its first step alone, and pays at its third for the action that it stands for."""

    def __init__(self):
        super().__init__(length=3)

    def observe(self):
        if self.t == 0:
            self.sign = self.np_random.choice([-1, 1])
        return np.float32([self.sign if self.t == 0 else 0, self.t])

    def pay(self, action):
        return float(self.t == 2 and action == (self.sign > 0))
