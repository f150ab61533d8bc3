"""Proximal policy optimization (Schulman et al. 2017), for any action space."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rltrain.learning.agent import Agent, Hyper, State, Update
from rltrain.learning.distributions import ActionDistribution
from rltrain.learning.optimizers import initial_moments, minimize
from rltrain.networks.control_heads import PolicyAndValue
from rltrain.networks.functional import Network
from rltrain.networks.noise import Noise
from rltrain.specs.batch import RolloutBatch
from rltrain.utils.settings import NonNegative, Positive
from rltrain.utils.trees import Tree


@dataclass(kw_only=True, eq=False)
class PPO(Agent):
    action_kinds = ("discrete", "multi_discrete", "bounded", "unbounded", "hybrid")
    is_on_policy = True
    traced_settings = ("clip_range", "value_weight", "entropy_weight")
    memory_losses, memory_lr_factor = ("model",), 3.0

    clip_range: Positive
    value_weight: NonNegative
    entropy_weight: NonNegative
    initial_std: Positive

    def build(self) -> State:
        log_std = math.log(self.initial_std)
        self.model = Network(PolicyAndValue(self.network, self.observation_space, self.layout, log_std))
        weights = self.model.initial_weights()
        return {"model": weights, "optimizer": initial_moments(weights["params"])}

    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        output, log_std, _ = self.model(state["model"], observations)
        return ActionDistribution(self.layout, output, log_std, masks).sample(noise)

    def assess(self, state: State, batch: RolloutBatch) -> dict[str, Tensor]:
        """The columns from which the rollout buffer computes advantages."""
        output, log_std, values = self.model(state["model"], batch.states)
        targets = batch.rewards + batch.discounts * self.model(state["model"], batch.next_states)[2]
        log_probs, _ = ActionDistribution(self.layout, output, log_std, batch.masks).log_prob_and_entropy(batch.actions)
        return {"log_probs": log_probs, "values": values, "td_errors": targets - values}

    def update(self, state: State, batch: RolloutBatch, noise: Noise, hyper: Hyper) -> Update:
        def mean(values: Tensor) -> Tensor:
            # Rows that pad an epoch's last batch have weight 0.
            return (values * batch.weights).sum() / batch.weights.sum()

        # Dropout or batch statistics would move the ratios away from 1 before any step was taken.
        network = self.model.trainable(state["model"], training_mode=False)
        output, log_std, values = network(batch.states)
        policy = ActionDistribution(self.layout, output, log_std, batch.masks)
        log_probs, entropies = policy.log_prob_and_entropy(batch.actions)
        centred = batch.advantages - mean(batch.advantages)
        advantages = centred / (mean(centred.square()).sqrt() + 1e-8)
        log_ratios = log_probs - batch.log_probs
        ratios = log_ratios.exp()
        clipped = ratios.detach().clamp(1 - hyper["clip_range"], 1 + hyper["clip_range"])
        gains, clipped_gains = ratios * advantages, clipped * advantages
        policy_loss = -mean(torch.where(gains <= clipped_gains, gains, clipped_gains))
        td_errors = batch.returns - values
        value_loss, entropy = mean(td_errors.square()), mean(entropies)
        loss = policy_loss + hyper["value_weight"] * value_loss - hyper["entropy_weight"] * entropy
        weights, moments, norm = minimize(loss, network, state["optimizer"], hyper, epsilon=1e-5)
        weights["buffers"] = self.model.updated_buffers(state["model"], batch.states)
        metrics = {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "agent/entropy": entropy,
            "agent/value_mean": mean(values),
            "agent/kl": mean(ratios - 1 - log_ratios),
            "agent/clipped_share": mean((clipped != ratios).float()),
            "agent/grad_norm": norm,
        }
        return state | {"model": weights, "optimizer": moments}, td_errors, metrics
