"""Behaviour cloning: the policy under which the data's actions are most likely."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from rltrain.learning.agent import Agent, Hyper, State, Update
from rltrain.learning.distributions import ActionDistribution, join_actions, split_actions
from rltrain.learning.losses import weighted_mean
from rltrain.learning.optimizers import initial_state, optimize
from rltrain.networks.control_heads import StochasticPolicy
from rltrain.networks.functional import Network
from rltrain.networks.noise import Noise
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.trees import Tree


@dataclass(kw_only=True, eq=False)
class BC(Agent):
    action_kinds = ("discrete", "multi_discrete", "bounded", "hybrid")
    suits_offline, learns_from_rewards = True, False
    memory_losses: ClassVar[tuple[str, ...]] = ("actor",)
    # At a progress of 1, the learning rate is 0.
    progress_when_extended = 0.9

    def build(self) -> State:
        self.actor = Network(StochasticPolicy(self.network, self.observation_space, self.layout))
        return initial_state(actor=self.actor)

    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        output, log_std = self.actor(state["actor"], observations)
        actions = ActionDistribution(self.layout, output, log_std, masks).sample(noise)
        if not self.layout.continuous_dims:
            return actions
        discrete, continuous = split_actions(self.layout, actions)
        return join_actions(self.layout, discrete if self.layout.discrete_sizes else None, continuous.clamp(-1, 1))

    def update(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        return self.imitate(state, batch, batch.weights, hyper)

    def imitate(self, state: State, batch: TransitionBatch, weights: Tensor, hyper: Hyper) -> Update:
        """A step on the weighted log likelihood. Each action's distance from the mode stands in for a TD error."""
        actor = self.actor.trainable(state["actor"])
        output, log_std = actor(batch.states)
        distribution = ActionDistribution(self.layout, output, log_std, batch.masks)
        loss = -weighted_mean(distribution.log_prob_and_entropy(batch.actions)[0], weights)
        state, _ = optimize("actor", loss, actor, state, hyper)
        discrete, continuous = split_actions(self.layout, batch.actions)
        modes, means = split_actions(self.layout, distribution.sample(None).detach().reshape(len(weights), -1))
        errors = torch.cat([(discrete != modes).float(), (continuous - means.clamp(-1, 1)).abs()], dim=1)
        return state, errors.mean(1, keepdim=True), {"loss/actor": loss, "agent/action_error": errors.mean()}
