"""Rainbow (Hessel et al. 2018). Its n-step returns and priorities are settings of the buffer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from rltrain.agents.dqn import DQN
from rltrain.learning.agent import Hyper, Metrics, State, idle_while
from rltrain.learning.losses import pick, project
from rltrain.networks.functional import TrainableNetwork, Weights
from rltrain.networks.noise import Noise
from rltrain.networks.value_heads import QNetwork
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.errors import SettingError
from rltrain.utils.settings import Positive, Range, Width
from rltrain.utils.trees import Tree


@dataclass(kw_only=True, eq=False)
class Rainbow(DQN):
    categorical: bool
    atoms: Annotated[int, Range(2, 10_000)]
    v_min: float
    v_max: float
    noisy: bool
    noisy_sigma: Positive
    head_hidden: Width

    @classmethod
    def idle_keys(cls, settings: Mapping[str, Any]) -> dict[str, str]:
        return (
            idle_while(settings, "noisy", False, "noisy_sigma")
            | idle_while(settings, "categorical", False, "atoms", "v_min", "v_max")
            | idle_while(settings, "categorical", True, "huber")
        )

    def check_self_play(self) -> None:
        if self.categorical and self.v_min != -self.v_max:
            raise SettingError("agent.v_min", f"must be {-self.v_max} in self-play, where values change sign.")

    def q_network(self, **options: Any) -> QNetwork:
        if self.v_min >= self.v_max:
            raise SettingError("v_min", f"must be below v_max, which is {self.v_max}.")
        atoms = self.atoms if self.categorical else 1
        return super().q_network(atoms=atoms, hidden=self.head_hidden, sigma=self.noisy * self.noisy_sigma, **options)

    def q_values(self, weights: Weights, observations: Tree, masks: Tensor | None, noise: Noise | None) -> Tensor:
        if not self.categorical:
            return super().q_values(weights, observations, masks, noise)
        return self._mean(self.q(weights, observations, masks, noise).softmax(2))

    def losses(
        self, online: TrainableNetwork, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> tuple[Tensor, Tensor, Metrics]:
        if not self.categorical:
            return super().losses(online, state, batch, noise, hyper)
        next_probs = self.q(state["target"], batch.next_states, batch.next_masks, noise).softmax(2)
        next_probs = pick(next_probs, self.next_actions(state, batch, self._mean(next_probs), noise))
        moved_atoms = batch.rewards + batch.discounts * self._support(next_probs)
        targets = project(next_probs, moved_atoms, self.v_min, self.v_max)
        log_probs = pick(online(batch.states, batch.masks, noise), batch.actions).log_softmax(1)
        divergence = (targets * (targets.clamp(min=1e-12).log() - log_probs)).sum(1, keepdim=True)
        outside = (moved_atoms < self.v_min) | (moved_atoms > self.v_max)
        metrics = {
            "agent/q_mean": self._mean(log_probs.exp()).mean(),
            "agent/mass_outside_support": (next_probs * outside).sum(1).mean(),
        }
        return divergence, divergence, metrics

    def _support(self, like: Tensor) -> Tensor:
        return torch.linspace(self.v_min, self.v_max, self.atoms, device=like.device)

    def _mean(self, probs: Tensor) -> Tensor:
        return (probs * self._support(probs)).sum(-1)
