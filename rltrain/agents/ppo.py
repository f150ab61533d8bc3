"""Proximal policy optimization (Schulman et al. 2017), for discrete and continuous actions."""

import math
from dataclasses import dataclass

import torch
from gymnasium import spaces
from torch import Tensor

from rltrain.agents.adam import initial_moments, minimize
from rltrain.agents.base import Agent, Hyper, State, Update
from rltrain.agents.losses import gaussian_log_density, only_legal
from rltrain.base.settings import NonNegative, Positive
from rltrain.base.trees import Tree
from rltrain.data.batch import RolloutBatch
from rltrain.migrations.saved import Columns
from rltrain.networks.control_heads import PolicyAndValue
from rltrain.networks.functional import Network
from rltrain.networks.noise import Noise


@dataclass(kw_only=True, eq=False)
class PPO(Agent):
    action_kinds = ("discrete", "bounded", "unbounded")
    is_on_policy = True

    clip_range: Positive
    value_weight: NonNegative
    entropy_weight: NonNegative
    initial_std: Positive

    def build(self) -> State:
        log_std = None if isinstance(self.action_space, spaces.Discrete) else math.log(self.initial_std)
        actions = spaces.flatdim(self.action_space)
        self.model = Network(PolicyAndValue(self.network, self.observation_space, actions, log_std))
        weights = self.model.initial_weights()
        return {"model": weights, "optimizer": initial_moments(weights["params"])}

    def hyperparameters(self, progress: float, updates: int) -> dict[str, float]:
        names = ("clip_range", "value_weight", "entropy_weight")
        return super().hyperparameters(progress, updates) | {name: getattr(self, name) for name in names}

    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        output: Tensor
        output, log_std, _ = self.model(state["model"], observations)
        if log_std is not None:
            return torch.addcmul(output, log_std.exp(), noise.normal(*output.shape)) if noise else output
        if noise:
            # The largest logit after adding Gumbel noise is a draw from the softmax.
            output = output - (-noise.uniform(*output.shape).clamp(min=1e-30).log()).log()
        return only_legal(output, masks).argmax(1)

    def assess(self, state: State, batch: RolloutBatch) -> dict[str, Tensor]:
        """What the rollout needs to know of fresh transitions in order to compute advantages."""
        output, log_std, values = self.model(state["model"], batch.states)
        targets = batch.rewards + batch.discounts * self.model(state["model"], batch.next_states)[2]
        log_probs, _ = _log_prob_and_entropy(output, log_std, batch)
        return Columns(log_probs=log_probs, values=values, td_errors=targets - values)

    def update(self, state: State, batch: RolloutBatch, noise: Noise, hyper: Hyper) -> Update:
        def mean(values: Tensor) -> Tensor:
            # Rows that only fill up an epoch's last batch have weight 0.
            return (values * batch.weights).sum() / batch.weights.sum()

        # Dropout or batch statistics would move the ratios away from 1 before any step was taken.
        network = self.model.trainable(state["model"], training_mode=False)
        output, log_std, values = network(batch.states)
        log_probs, entropies = _log_prob_and_entropy(output, log_std, batch)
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
        if weights["buffers"]:
            statistics = self.model.trainable(state["model"])
            statistics(batch.states)
            weights["buffers"] = statistics.buffers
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


def _log_prob_and_entropy(output: Tensor, log_std: Tensor | None, batch: RolloutBatch) -> tuple[Tensor, Tensor]:
    """The log probability of each action taken, and the policy's entropy."""
    if log_std is None:
        log_policy = only_legal(output, batch.masks).log_softmax(1)
        finite = log_policy.clamp(min=-1e4)
        return log_policy.gather(1, batch.actions), -(finite.exp() * finite).sum(1, keepdim=True)
    entropy = (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()
    return gaussian_log_density((batch.actions - output) * (-log_std).exp(), log_std), entropy
