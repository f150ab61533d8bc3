"""Behaviour cloning: the policy under which the data's actions are most likely."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rltrain.learning.adam import initial_moments, minimize
from rltrain.learning.agent import Agent, Hyper, State, Update
from rltrain.learning.distributions import ActionDistribution, join_actions, split_actions
from rltrain.learning.losses import weighted_mean
from rltrain.networks.control_heads import StochasticPolicy
from rltrain.networks.functional import Network
from rltrain.networks.noise import Noise
from rltrain.specs.actions import ActionLayout
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.trees import Tree


@dataclass(kw_only=True, eq=False)
class BC(Agent):
    action_kinds = ("discrete", "multi_discrete", "bounded", "hybrid")
    suits_offline, learns_from_rewards = True, False
    # At their very end it would learn no more.
    progress_when_extended = 0.9

    def build(self) -> State:
        self.layout = ActionLayout.of(self.action_space)
        self.actor = Network(StochasticPolicy(self.network, self.observation_space, self.layout))
        actor = self.actor.initial_weights()
        return {"actor": actor, "actor_optimizer": initial_moments(actor["params"])}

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
        """One step on the weighted log likelihood. In place of TD errors it gives how far each action is from the mode."""
        actor = self.actor.trainable(state["actor"])
        output, log_std = actor(batch.states)
        distribution = ActionDistribution(self.layout, output, log_std, batch.masks)
        loss = -weighted_mean(distribution.log_prob_and_entropy(batch.actions)[0], weights)
        improved, moments, _ = minimize(loss, actor, state["actor_optimizer"], hyper)
        modes = distribution.sample(None).detach().reshape(len(weights), -1)
        (discrete, continuous), (own_discrete, own_continuous) = (
            split_actions(self.layout, a) for a in (batch.actions, modes)
        )
        errors = torch.cat(
            [(discrete != own_discrete).float(), (continuous - own_continuous.clamp(-1, 1)).abs()], dim=1
        )
        metrics = {"loss/actor": loss, "agent/action_error": errors.mean()}
        return state | {"actor": improved, "actor_optimizer": moments}, errors.mean(1, keepdim=True), metrics
