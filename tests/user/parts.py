"""Networks, agents, hooks and loggers as a user would write them."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from rltrain import Collect, DirectSampler, DirectSamplerHook, ReplayBuffer
from rltrain.agents import DQN


class Regularised(nn.Sequential):
    def __init__(self, observation_space, width=16, dropout=0.2):
        super().__init__(
            nn.Linear(observation_space.shape[0], width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(dropout)
        )


class Scaled(nn.Module):
    """`power` and `table` appear in neither its repr nor its parameters."""

    def __init__(self, space, power=1.0, offset=0.0):
        super().__init__()
        self.layer, self.power, self.table = nn.Linear(space.shape[0], 4), power, torch.full((4,), offset)

    def forward(self, observations):
        return self.layer(observations) * self.power + self.table


class Branching(Scaled):
    def forward(self, observations):
        return self.layer(observations if observations.sum() > 0 else -observations)


class ThroughNumpy(Scaled):
    def forward(self, observations):
        return self.layer(torch.from_numpy(observations.numpy() * 2))


class Counting(Scaled):
    def forward(self, observations):
        self.power += 1
        return self.layer(observations * (self.power > 99))


class Augmenting(Scaled):
    def forward(self, observations):
        return self.layer(-observations if random.random() < 0.01 else observations)


class OwnStatistics(Scaled):
    def __init__(self, space):
        super().__init__(space)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("floor", torch.tensor(-torch.inf))

    def forward(self, observations):
        if self.training:
            self.calls = self.calls + 1
        return self.layer(observations).maximum(self.floor)


@dataclass(kw_only=True, eq=False)
class Shy(DQN):
    shyness: float = 0.5

    def hyperparameters(self, progress, updates):
        return super().hyperparameters(progress, updates) | {"epsilon": self.shyness}


class WholeEpisodes(DirectSamplerHook):
    """Asks for one episode in each env, and then for as many steps as rounds have passed, up to three."""

    def __init__(self):
        self.asked = 0

    def next_collect(self, core):
        self.asked += 1
        return [None, Collect(episodes=1), Collect(steps=1 + self.asked % 9 // 3)][self.asked % 3]

    def state_dict(self):
        return {"asked": self.asked}

    def load_state_dict(self, state):
        self.asked = state["asked"]


class Steps:
    def __init__(self, run_dir):
        self.file, self.steps = run_dir / "steps.json", []

    def log(self, step, scalars):
        self.steps.append(step)

    def close(self):
        self.file.write_text(json.dumps(self.steps))


class Forgetful(DirectSamplerHook):
    def next_collect(self, core):
        self.asked = getattr(self, "asked", 0) + 1
        return Collect(steps=1) if self.asked % 2 else None


class Unreachable:
    def log(self, step, scalars):
        raise ConnectionError("the tracker is down")


class MarkedSampler(DirectSampler):
    @classmethod
    def from_settings(cls, mark, **settings):
        Path(mark).touch()
        return super().from_settings(**settings)


class FiveSteps(ReplayBuffer):
    def __init__(self, **settings):
        super().__init__(**settings | {"n_step": 5})
