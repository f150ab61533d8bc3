"""A researcher's edits."""

import itertools
import sys
import time
from collections import Counter
from dataclasses import astuple, dataclass, replace

import numpy as np
import torch
from torch import nn

from rltrain import Encoder, ReplayBuffer
from rltrain.agents import DQN

SEEN = {"updates": 0}
PHASE = 0.0


@dataclass(kw_only=True, eq=False)
class OwnOptimizer(DQN):
    def build(self):
        self.bonus = torch.zeros(1, requires_grad=True)
        self.optimizer = torch.optim.Adam([self.bonus], lr=0.1)
        return super().build()

    def update(self, state, batch, noise, hyper):
        self.optimizer.zero_grad()
        (self.bonus - batch.rewards).square().mean().backward()
        self.optimizer.step()
        batch.rewards = batch.rewards + self.bonus.detach()
        return super().update(state, batch, noise, hyper)


def _counter():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def _remembering(seen=[]):  # noqa: B006
    seen.append(None)
    return len(seen)


class Schedule:
    __slots__ = ("now",)

    def __init__(self):
        self.now = 0


@dataclass
class Pair:
    left: int = 0


class Clock:
    ticks = 0

    @classmethod
    def advance(cls):
        cls.ticks += 1
        return cls.ticks


def forget():
    global PHASE, _advance
    SEEN["updates"], PHASE, _advance, Stateful.total = 0, 0.0, _counter(), 0
    _remembering.__defaults__[0].clear()
    Clock.ticks = Stateful.Inner.level = 0


@dataclass(kw_only=True, eq=False)
class Stateful(DQN):
    """Its rewards change sign once its clock has passed 20. Each `place` keeps that clock somewhere else."""

    place: str = "attribute"
    total = 0

    class Inner:
        level = 0

    def build(self):
        self.listed = [Schedule()]
        self.alias, self.seen, self.pair, self.knobs = self.listed[0], SEEN, Pair(), sys.modules[__name__]
        self.count, self.schedule, self.ticks = 0, Schedule(), itertools.count()
        self.tensor, self.array, self.random = torch.zeros(()), np.zeros(1), np.random.default_rng(0)
        return super().build()

    def hyperparameters(self, progress, updates):
        global PHASE
        if self.place == "schedule":
            self.schedule.now = updates
        if self.place in ("phase", "module"):
            PHASE = updates
        if self.place in ("alias", "global_alias", "inner_class", "astuple"):
            self.listed[0].now = self.seen["updates"] = self.Inner.level = self.pair.left = updates
        if self.place == "late_hook" and updates == 20:
            layer = next(part for part in self.q.module.modules() if isinstance(part, nn.Linear))
            layer.register_forward_hook(lambda *arguments: arguments[2] / 2)
        if self.place == "setting":
            self.double = updates < 20
        return super().hyperparameters(progress, updates)

    def update(self, state, batch, noise, hyper):
        clock = CLOCKS[self.place](self)
        return super().update(state, replace(batch, rewards=batch.rewards * (1 - 2 * (clock > 20))), noise, hyper)


def _attribute(agent):
    agent.count += 1
    return agent.count


def _new_attribute(agent):
    agent.made = getattr(agent, "made", 0) + 1
    return agent.made


def _global(agent):
    SEEN["updates"] += 1
    return SEEN["updates"]


def _class(agent):
    Stateful.total += 1
    return Stateful.total


def _array(agent):
    agent.array += 1
    return int(agent.array[0])


CLOCKS = {
    "attribute": _attribute,
    "new_attribute": _new_attribute,
    "global": _global,
    "class": _class,
    "array": _array,
    "closure": lambda agent: _advance(),
    "default": lambda agent: _remembering(),
    "iterator": lambda agent: next(agent.ticks),
    "tensor": lambda agent: agent.tensor.add_(1),
    "generator": lambda agent: 40 * agent.random.random(),
    "schedule": lambda agent: agent.schedule.now,
    "phase": lambda agent: PHASE,
    "alias": lambda agent: agent.alias.now,
    "global_alias": lambda agent: SEEN["updates"],
    "inner_class": lambda agent: agent.Inner.level,
    "module": lambda agent: agent.knobs.PHASE,
    "astuple": lambda agent: astuple(agent.pair)[0],
    "classmethod": lambda agent: Clock.advance(),
    "data": lambda agent: agent.tensor.data.add_(1),
    "late_hook": lambda agent: 0,
    "setting": lambda agent: 0,
    "time": lambda agent: time.time(),
    "nowhere": lambda agent: 99,
}
forget()


class CountsInADict(nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 4)
        self.counts = Counter()

    def forward(self, observations):
        self.counts[self.training] += 1
        return super().forward(observations) * (self.counts[True] < 20)


class CountsInABuffer(nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 4)
        self.register_buffer("calls", torch.zeros(()))
        self.order = [2, 0, 1, 3]

    def forward(self, observations):
        self.calls += 1
        features = super().forward(observations)
        return torch.stack([features[:, i] for i in self.order], 1) / self.calls


@dataclass(kw_only=True, eq=False)
class Careless(DQN):
    mistake: str

    def losses(self, *arguments):
        losses, td_errors, metrics = super().losses(*arguments)
        wrong = {"mean": losses.mean(), "flat": losses[:, 0], "square": losses + losses.T}
        return wrong.get(self.mistake, losses), td_errors[:, 0] if self.mistake == "errors" else td_errors, metrics

    def update(self, *arguments):
        state, td_errors, metrics = super().update(*arguments)
        return state | ({"extra": torch.ones(())} if self.mistake == "key" else {}), td_errors, metrics


class NamedArguments(ReplayBuffer):
    def __init__(self, observation_space, action_space, capacity, n_step, reward_clip, per, num_envs):
        super().__init__(observation_space, action_space, capacity, per, num_envs=num_envs)


class Doubling(ReplayBuffer):
    """Stores rewards that grow with its own count."""

    added = 0

    def add(self, states, actions, rewards, *others, **keywords):
        self.added += 1
        super().add(states, actions, rewards * self.added, *others, **keywords)

    def state_dict(self):
        return super().state_dict() | {"added": self.added}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.added = state["added"]


def by_reward(batch, td_errors, offset=2.0):
    return batch.rewards + offset


def negative(batch, td_errors):
    return -td_errors.abs() - 1


class Annealed:
    calls = 0

    def __call__(self, batch, td_errors):
        self.calls += 1
        return td_errors.abs() ** (1 / self.calls)


class SavedAnnealed(Annealed):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Fading:
    calls = 0

    def __call__(self, module, inputs, output):
        self.calls += 1
        return output / (1 + self.calls // 20)


class Hooked(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 4))
        self[0].register_forward_hook(Fading())


class Stock(nn.Linear):
    """torch's own layers that keep books, or have a second path."""

    def __init__(self, space):
        super().__init__(space.shape[0], 8)
        self.gru = nn.GRU(4, 4, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)

    def forward(self, observations):
        return self.attention(self.gru(super().forward(observations).view(-1, 2, 4))[0]).flatten(1)


class CountingOptimizer(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        super().step()


def by_clock(batch, td_errors):
    return td_errors.abs() + Clock.advance()


class Broken(Encoder):
    def forward(self, observations):
        raise RuntimeError("my own forward")


class Doubled(Encoder):
    def forward(self, observations):
        return 2 * super().forward(observations)


class Normed(nn.BatchNorm1d):
    def __init__(self, space):
        super().__init__(space.shape[0], momentum=0.3)
