"""Rainbow (Hessel et al. 2018). Its n-step returns and priorities are settings of the buffer."""

from dataclasses import dataclass
from typing import Annotated

import torch
from gymnasium.spaces import flatdim
from torch import Tensor

from rltrain.agents.base import Hyper, Metrics, State
from rltrain.agents.dqn import DQN
from rltrain.agents.losses import pick, project
from rltrain.errors import SettingError
from rltrain.networks.functional import TrainableNetwork, Weights
from rltrain.networks.noise import Noise
from rltrain.networks.value_heads import QNetwork
from rltrain.replay.batch import TransitionBatch
from rltrain.settings import Natural, Positive, Range
from rltrain.trees import Tree


@dataclass(kw_only=True, eq=False)
class Rainbow(DQN):
    categorical: bool
    atoms: Annotated[int, Range(2)]
    v_min: float
    v_max: float
    noisy: bool
    noisy_sigma: Positive
    head_hidden: Natural

    def q_network(self) -> QNetwork:
        if self.v_min >= self.v_max:
            raise SettingError("v_min", f"must be below v_max, which is {self.v_max}.")
        return QNetwork(
            self.network,
            self.observation_space,
            flatdim(self.action_space),
            dueling=self.dueling,
            atoms=self.atoms if self.categorical else 1,
            hidden=self.head_hidden,
            sigma=self.noisy_sigma if self.noisy else 0.0,
        )

    def q_values(self, weights: Weights, observations: Tree, masks: Tensor | None, noise: Noise | None) -> Tensor:
        if not self.categorical:
            return super().q_values(weights, observations, masks, noise)
        return self._mean(self.q(weights, observations, masks, noise).softmax(2))

    def losses(
        self, online: TrainableNetwork, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> tuple[Tensor, Tensor, Metrics]:
        if not self.categorical:
            return super().losses(online, state, batch, noise, hyper)
        next_chances = self.q(state["target"], batch.next_states, batch.next_masks, noise).softmax(2)
        next_chances = pick(next_chances, self.next_actions(state, batch, self._mean(next_chances), noise))
        moved_atoms = batch.rewards + batch.discounts * self._support(next_chances)
        targets = project(next_chances, moved_atoms, self.v_min, self.v_max)
        log_chances = pick(online(batch.states, batch.masks, noise), batch.actions).log_softmax(1)
        divergence = (targets * (targets.clamp(min=1e-12).log() - log_chances)).sum(1, keepdim=True)
        outside = (moved_atoms < self.v_min) | (moved_atoms > self.v_max)
        metrics = {
            "agent/q_mean": self._mean(log_chances.exp()).mean(),
            "agent/mass_outside_support": (next_chances * outside).sum(1).mean(),
        }
        return divergence, divergence, metrics

    def _support(self, like: Tensor) -> Tensor:
        return torch.linspace(self.v_min, self.v_max, self.atoms, device=like.device)

    def _mean(self, chances: Tensor) -> Tensor:
        return (chances * self._support(chances)).sum(-1)
