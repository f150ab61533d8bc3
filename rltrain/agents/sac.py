"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018). CrossQ and Auto share its actor."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from gymnasium.spaces import flatdim
from torch import Tensor

from rltrain.agents.actor_critic import ActorCritic
from rltrain.learning.agent import Hyper, Metrics, State, Update
from rltrain.learning.losses import squashed_gaussian
from rltrain.learning.optimizers import adam, initial_moments, optimize
from rltrain.networks.functional import Network, TrainableNetwork, blend
from rltrain.networks.noise import Noise
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.settings import Positive, Rate
from rltrain.utils.trees import Tree


@dataclass(kw_only=True, eq=False)
class SoftActorCritic(ActorCritic):
    outputs_per_action = 2

    initial_temperature: Positive
    entropy_per_action: float

    def build(self) -> State:
        return super().build() | temperature_state(self.initial_temperature)

    def hyperparameters(self, progress: float, updates: int) -> dict[str, float]:
        entropy = self.entropy_per_action * flatdim(self.action_space)
        return super().hyperparameters(progress, updates) | {"target_entropy": entropy}

    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        return soft_action(self.actor(state["actor"], observations), noise)

    def update_actor(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> tuple[State, Metrics]:
        def loss_of(actions: Tensor, entropy_costs: Tensor) -> Tensor:
            return entropy_costs - torch.minimum(*self.critics(state["critics"], batch.states, actions).chunk(2, dim=1))

        state, _, entropy, metrics = actor_step(
            self.actor, state, batch.states, loss_of, noise, hyper, self.adam_beta_1
        )
        return temperature_step(state, entropy - hyper["target_entropy"], hyper["lr"]), metrics


@dataclass(kw_only=True, eq=False)
class SAC(SoftActorCritic):
    traced_settings = ("target_rate",)

    target_rate: Rate

    def build(self) -> State:
        return super().build() | {"target_critics": self.critics.initial_weights()}

    def values_and_targets(
        self, critics: TrainableNetwork, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> tuple[Tensor, Tensor]:
        next_actions, bonus = actions_and_bonus(self.actor, state, batch.next_states, noise)
        next_values = self.critics(state["target_critics"], batch.next_states, next_actions).amin(1, keepdim=True)
        return critics(batch.states, batch.actions), batch.rewards + batch.discounts * (next_values + bonus)

    def update_critics(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        state, td_errors, metrics = super().update_critics(state, batch, noise, hyper)
        target = blend(state["target_critics"], state["critics"], hyper["target_rate"])
        return state | {"target_critics": target}, td_errors, metrics


def temperature_state(temperature: float) -> State:
    log_temperature = torch.tensor(math.log(temperature))
    return {"log_temperature": log_temperature, "temperature_optimizer": initial_moments(log_temperature)}


def soft_action(output: Tensor, noise: Noise | None) -> Tensor:
    return _sample(output, noise)[0] if noise else output.chunk(2, dim=1)[0].tanh()


def actions_and_bonus(network: Network, state: State, observations: Tree, noise: Noise) -> tuple[Tensor, Tensor]:
    """The actor's actions, and the entropy bonus that each earns."""
    actions, log_density = _sample(network(state["actor"], observations), noise)
    return actions, -state["log_temperature"].exp() * log_density


def actor_step(
    network: Network,
    state: State,
    observations: Tree,
    loss_of: Callable[[Tensor, Tensor], Tensor],
    noise: Noise,
    hyper: Hyper,
    beta_1: float = 0.9,
) -> tuple[State, Tensor, Tensor, Metrics]:
    """One step towards actions of a higher value. Also returns the actions that it drew, and their mean entropy.

    `loss_of` takes those actions, and their log densities times the temperature.
    """
    actor = network.trainable(state["actor"])
    output = actor(observations)
    actions, log_density = _sample(output, noise)
    temperature = state["log_temperature"].exp()
    loss = loss_of(actions, temperature * log_density).mean()
    state, _ = optimize("actor", loss, actor, state, hyper, beta_1=beta_1)
    entropy = -log_density.detach().mean()
    metrics = {"loss/actor": loss, "agent/entropy": entropy, "agent/temperature": temperature}
    metrics["agent/action_noise"] = (actions - soft_action(output, None)).abs().mean()
    return state, actions.detach(), entropy, metrics


def temperature_step(state: State, excess: Tensor, lr: Tensor) -> State:
    """Lowers the temperature if `excess` is positive, and raises it otherwise."""
    log_temperature, moments = adam(state["log_temperature"], excess, state["temperature_optimizer"], lr)
    return state | {"log_temperature": log_temperature, "temperature_optimizer": moments}


def _sample(output: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
    return squashed_gaussian(output, noise.normal(len(output), output.shape[1] // 2))
