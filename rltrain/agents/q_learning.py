"""What the DQN family shares: epsilon-greedy acting, a target network, and the optimizer step."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from gymnasium.spaces import flatdim
from torch import Tensor

from rltrain.learning.agent import Agent, Hyper, Metrics, State, Update
from rltrain.learning.losses import only_legal, weighted_mean
from rltrain.learning.optimizers import initial_moments, minimize
from rltrain.networks.functional import Network, TrainableNetwork, Weights, blend
from rltrain.networks.noise import Noise
from rltrain.networks.value_heads import QNetwork
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.schedules import Piecewise
from rltrain.utils.settings import Count, Fraction, Positive, Rate
from rltrain.utils.trees import Tree


@dataclass(kw_only=True, eq=False)
class QLearning(Agent):
    action_kinds = ("discrete",)

    double: bool
    dueling: bool
    epsilon_start: Fraction
    epsilon_final: Fraction
    exploration_fraction: Fraction
    target_every_updates: Count
    target_rate: Rate
    adam_epsilon: Positive

    def q_network(self, **options: Any) -> QNetwork:
        actions = flatdim(self.action_space)
        return QNetwork(self.network, self.observation_space, actions, dueling=self.dueling, **options)

    @abstractmethod
    def q_values(self, weights: Weights, observations: Tree, masks: Tensor | None, noise: Noise | None) -> Tensor:
        """Expected values, [B, actions]."""

    @abstractmethod
    def losses(
        self, online: TrainableNetwork, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> tuple[Tensor, Tensor, Metrics]:
        """Each transition's loss and priority as [B, 1], and scalars to log."""

    def build(self) -> State:
        self.q = Network(self.q_network())
        online = self.q.initial_weights()
        return {"online": online, "target": self.q.initial_weights(), "optimizer": initial_moments(online["params"])}

    @cached_property
    def _epsilon(self) -> Piecewise:
        return Piecewise((0, self.epsilon_start), (self.exploration_fraction, self.epsilon_final))

    def hyperparameters(self, progress: float, updates: int) -> dict[str, float]:
        hyper = super().hyperparameters(progress, updates)
        hyper["epsilon"] = self._epsilon(progress)
        hyper["target_rate"] = 0.0 if (updates + 1) % self.target_every_updates else self.target_rate
        return hyper

    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        scores = self.q_values(state["online"], observations, masks, noise)
        if noise:
            explores = noise.uniform(len(scores), 1) < hyper["epsilon"]
            scores = torch.where(explores, noise.uniform(*scores.shape), scores)
        return only_legal(scores, masks).argmax(1)

    def update(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        network = self.q.trainable(state["online"])
        losses, priorities, metrics = self.losses(network, state, batch, noise, hyper)
        loss = weighted_mean(losses, batch.weights)
        online, moments, norm = minimize(loss, network, state["optimizer"], hyper, epsilon=self.adam_epsilon)
        target = blend(state["target"], online, hyper["target_rate"])
        metrics |= {"loss/q": loss, "agent/grad_norm": norm, "agent/epsilon": hyper["epsilon"]}
        return state | {"online": online, "target": target, "optimizer": moments}, priorities, metrics

    def next_actions(self, state: State, batch: TransitionBatch, target_values: Tensor, noise: Noise) -> Tensor:
        """The greedy legal actions, [B, 1]. Double Q selects them with the online network (van Hasselt et al. 2016)."""
        if self.double:
            target_values = self.q_values(state["online"], batch.next_states, batch.next_masks, noise)
        return only_legal(target_values, batch.next_masks).argmax(1, keepdim=True)
