"""The maximum-entropy actor of SAC and CrossQ, with a learned temperature (Haarnoja et al. 2018)."""

import math
from dataclasses import dataclass

import torch
from gymnasium.spaces import flatdim
from torch import Tensor

from rltrain.agents.actor_critic import ActorCritic
from rltrain.agents.adam import adam, initial_moments
from rltrain.agents.base import Hyper, Metrics, State
from rltrain.agents.losses import squashed_gaussian
from rltrain.base.settings import Positive
from rltrain.base.trees import Tree
from rltrain.data.batch import TransitionBatch
from rltrain.networks.noise import Noise


@dataclass(kw_only=True, eq=False)
class SoftActorCritic(ActorCritic):
    outputs_per_action = 2

    initial_temperature: Positive
    entropy_per_action: float

    def build(self) -> State:
        log_temperature = torch.tensor(math.log(self.initial_temperature))
        extra = {"log_temperature": log_temperature, "temperature_optimizer": initial_moments(log_temperature)}
        return super().build() | extra

    def hyperparameters(self, progress: float, updates: int) -> dict[str, float]:
        entropy = self.entropy_per_action * flatdim(self.action_space)
        return super().hyperparameters(progress, updates) | {"target_entropy": entropy}

    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        output: Tensor = self.actor(state["actor"], observations)
        return _sample(output, noise)[0] if noise else output.chunk(2, dim=1)[0].tanh()

    def next_actions(self, state: State, batch: TransitionBatch, noise: Noise) -> tuple[Tensor, Tensor]:
        """Actions for the next states, and the entropy bonus that each earns."""
        actions, log_density = _sample(self.actor(state["actor"], batch.next_states), noise)
        return actions, -state["log_temperature"].exp() * log_density

    def update_actor(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> tuple[State, Metrics]:
        actor = self.actor.trainable(state["actor"])
        actions, log_density = _sample(actor(batch.states), noise)
        temperature = state["log_temperature"].exp()
        values = torch.minimum(*self.critics(state["critics"], batch.states, actions).chunk(2, dim=1))
        loss = (temperature * log_density - values).mean()
        state, _ = self.step("actor", loss, actor, state, hyper)
        entropy = -log_density.detach().mean()
        log_temperature, moments = adam(
            state["log_temperature"], entropy - hyper["target_entropy"], state["temperature_optimizer"], hyper["lr"]
        )
        metrics = {"loss/actor": loss, "agent/entropy": entropy, "agent/temperature": temperature}
        return state | {"log_temperature": log_temperature, "temperature_optimizer": moments}, metrics


def _sample(output: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
    return squashed_gaussian(output, noise.normal(len(output), output.shape[1] // 2))
