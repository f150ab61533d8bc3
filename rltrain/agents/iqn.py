"""Implicit quantile networks (Dabney et al. 2018), with Munchausen targets (Vieillard et al. 2020) as a switch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from rltrain.agents.q_learning import QLearning
from rltrain.learning.agent import Hyper, Metrics, State, idle_while
from rltrain.learning.losses import only_legal, pick, quantile_loss
from rltrain.networks.functional import TrainableNetwork, Weights
from rltrain.networks.noise import Noise
from rltrain.networks.value_heads import QNetwork
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.errors import SettingError
from rltrain.utils.settings import Fraction, Positive, Range, Width
from rltrain.utils.trees import Tree, leaves


@dataclass(kw_only=True, eq=False)
class IQN(QLearning):
    revision = 2
    traced_settings = ("munchausen_scale", "munchausen_temperature")

    quantiles: Annotated[int, Range(1, 1024)]
    noisy: bool
    noisy_sigma: Positive
    head_hidden: Width
    munchausen: bool
    munchausen_scale: Fraction
    munchausen_temperature: Positive

    @classmethod
    def idle_keys(cls, settings: Mapping[str, Any]) -> dict[str, str]:
        munchausen = idle_while(settings, "munchausen", False, "munchausen_scale", "munchausen_temperature")
        return munchausen | idle_while(settings, "noisy", False, "noisy_sigma")

    def q_network(self, **options: Any) -> QNetwork:
        if self.munchausen and self.double:
            raise SettingError("double", "has no effect on Munchausen targets, which pick no action. Turn one off.")
        return super().q_network(hidden=self.head_hidden, sigma=self.noisy * self.noisy_sigma, implicit=True, **options)

    def q_values(self, weights: Weights, observations: Tree, masks: Tensor | None, noise: Noise | None) -> Tensor:
        # Evenly spaced quantiles, so that a greedy action repeats.
        example = leaves(observations)[0]
        quantiles = (torch.arange(self.quantiles, device=example.device) + 0.5) / self.quantiles
        values: Tensor = self.q(weights, observations, masks, noise, quantiles[None]).mean(2)
        return values

    def losses(
        self, online: TrainableNetwork, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> tuple[Tensor, Tensor, Metrics]:
        quantiles = noise.uniform(len(batch.rewards), self.quantiles)
        # The next action is chosen with draws of its own, or lucky draws would both pick it and inflate its value.
        # Double Q selects with the online network instead, and so needs no extra draws.
        next_quantiles = noise.uniform(len(batch.rewards), self.quantiles * (1 if self.double else 2))
        drawn = self.q(state["target"], batch.next_states, batch.next_masks, noise, next_quantiles)
        next_values, next_means = drawn[..., : self.quantiles], drawn[..., -self.quantiles :].mean(2)
        if self.munchausen:
            targets = self._munchausen_targets(state, batch, next_values, next_means, noise, hyper)
        else:
            next_actions = self.next_actions(state, batch, next_means, noise)
            targets = batch.rewards + batch.discounts * pick(next_values, next_actions)
        values = pick(online(batch.states, batch.masks, noise, quantiles), batch.actions)
        td_errors = targets.mean(1, keepdim=True) - values.mean(1, keepdim=True)
        return quantile_loss(values, quantiles, targets), td_errors, {"agent/q_mean": values.mean()}

    def _munchausen_targets(
        self, state: State, batch: TransitionBatch, next_values: Tensor, next_means: Tensor, noise: Noise, hyper: Hyper
    ) -> Tensor:
        temperature = hyper["munchausen_temperature"]

        def log_policy(values: Tensor, masks: Tensor | None) -> Tensor:
            return only_legal(values / temperature, masks).log_softmax(1)

        values = self.q_values(state["target"], batch.states, batch.masks, noise)
        bonus = (temperature * log_policy(values, batch.masks).gather(1, batch.actions)).clamp(-1, 0)
        next_log_policy = log_policy(next_means, batch.next_masks)[..., None]
        soft_values = (next_log_policy.exp() * (next_values - temperature * next_log_policy)).sum(1)
        return batch.rewards + hyper["munchausen_scale"] * bonus + batch.discounts * soft_values
