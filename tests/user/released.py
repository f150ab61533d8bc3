"""A user's classes from the first release, after the changelog's upgrade steps."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from rltrain import Collect, DirectSamplerHook, GymEnvs, NoLogger, TransitionBatch
from rltrain.agents import PPO, Agent
from rltrain.agents.kit import Network, feature_size, initial_moments, minimize, td_loss, weighted_mean
from rltrain.specs.spaces import Space
from rltrain.utils.errors import SettingError
from rltrain.utils.settings import Fraction
from rltrain.utils.trees import tree_map


class Envs(GymEnvs):
    def __init__(self, id, kwargs, max_episode_steps, frame_stack, vectorized, action_bounds, wrappers=()):
        super().__init__(id, kwargs | {"length": 7}, wrappers)


class TwoPaths(nn.Module):
    def __init__(self, space: Space, swapped=False):
        super().__init__()
        for name in ("right", "left") if swapped else ("left", "right"):
            self.add_module(name, nn.Linear(space.shape[0], 8))
        self.norm = nn.BatchNorm1d(8)

    def forward(self, observations):
        return self.norm(self.left(observations).relu() - self.right(observations).tanh())


@dataclass(kw_only=True, eq=False)
class FromScratch(Agent):
    action_kinds = ("discrete",)

    epsilon_final: Fraction

    def build(self):
        if not self.epsilon_final:
            raise SettingError("epsilon_final", "must not be 0.")
        encoder = self.network(self.observation_space)
        head = nn.Linear(feature_size(encoder, self.observation_space), int(self.action_space.n))
        self.q = Network(nn.Sequential(encoder, head))
        weights = self.q.initial_weights()
        moments = initial_moments(weights["params"])
        return {"q": weights, "before": tree_map(torch.clone, weights), "optimizer": moments}

    def act(self, state, observations, masks, noise, hyper):
        values = self.q(state["q"], observations)
        return (values + noise.normal(*values.shape) if noise else values).argmax(1)

    def update(self, state, batch: TransitionBatch, noise, hyper):
        q = self.q.trainable(state["q"])
        targets = batch.rewards + batch.discounts * self.q(state["before"], batch.next_states).amax(1, keepdim=True)
        values = q(batch.states).gather(1, batch.actions)
        loss = weighted_mean(td_loss(values, targets, huber=True), batch.weights)
        weights, moments, _ = minimize(loss, q, state["optimizer"], hyper)
        return {"q": weights, "before": state["q"], "optimizer": moments}, targets - values, {"loss/q": loss}


@dataclass(kw_only=True, eq=False)
class Optimist(PPO):
    def assess(self, state, batch):
        assessed = super().assess(state, batch)
        return {
            "log_probs": assessed["log_probs"],
            "values": assessed["values"],
            "td_errors": assessed["td_errors"] + 1,
        }

    def update(self, state, batch, noise, hyper):
        state, errors, metrics = super().update(state, replace(batch, log_probs=batch.log_probs - 0.1), noise, hyper)
        return state, errors, metrics | {"agent/log_chance": batch.log_probs.mean()}


class Growing(DirectSamplerHook):
    def __init__(self):
        self.rounds = 0

    def next_collect(self, core):
        if len(core.buffers_mut()[0]):
            return None
        self.rounds += 1
        return Collect(steps=1 + self.rounds % 3)

    def state_dict(self):
        return {"rounds": self.rounds}

    def load_state_dict(self, state):
        self.rounds = state["rounds"]


class Silent(NoLogger):
    pass
