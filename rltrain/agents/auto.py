"""One off-policy agent for every action space.

Its critic is factored over the heads of a discrete part (Seyde et al. 2023), and takes any amounts as input. Those
come from a maximum-entropy actor (Haarnoja et al. 2018), and each head then picks its best choice.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rltrain.agents.adam import adam, initial_moments, minimize
from rltrain.agents.base import Agent, Hyper, Metrics, State, Update, UpdateFunction
from rltrain.agents.distributions import best_choices, by_head, chosen, join_actions, split_actions
from rltrain.agents.losses import squashed_gaussian, td_loss, weighted_mean
from rltrain.base.settings import Count, Fraction, Positive, Rate
from rltrain.base.trees import Tree, tree_map
from rltrain.data.actions import ActionLayout
from rltrain.data.batch import TransitionBatch
from rltrain.data.spaces import EnvSpec
from rltrain.networks.control_heads import actor_network
from rltrain.networks.factored import FactoredCritics
from rltrain.networks.functional import Network, blend
from rltrain.networks.noise import Noise


@dataclass(kw_only=True, eq=False)
class Auto(Agent):
    action_kinds = ("discrete", "multi_discrete", "bounded", "unbounded", "hybrid")
    auto_keys = ("trainer.updates_per_step", "trainer.batch_size", "trainer.learning_starts")

    polyak: Rate
    explore_start: Fraction
    explore_final: Fraction
    explore_fraction: Fraction
    hold_steps: Count
    actor_every_updates: Count
    initial_temperature: Positive
    entropy_per_action: float

    @classmethod
    def auto_settings(cls, spec: EnvSpec, total_steps: int) -> dict[str, Any]:
        has_amounts = spec.actions.layout.amounts > 0
        return {
            "trainer.updates_per_step": min(1.0 if has_amounts else 0.25, 100_000 / total_steps),
            "trainer.batch_size": 256 if has_amounts else 128,
            "trainer.learning_starts": min(total_steps // 20, 5000),
        }

    def longest_hold(self) -> int:
        return self.hold_steps

    def build(self) -> State:
        self.layout = layout = ActionLayout.of(self.action_space)
        space, has_amounts = self.observation_space, layout.amounts > 0
        self.critics = Network(FactoredCritics(self.network, space, layout, 1 + has_amounts, renorm=has_amounts))
        critics = self.critics.initial_weights()
        state: State = {"critics": critics, "critics_optimizer": initial_moments(critics["params"])}
        if not has_amounts:
            return state | {"target_critics": self.critics.initial_weights()}
        self.actor = Network(actor_network(self.network, space, 2 * layout.amounts, False))
        actor, log_temperature = self.actor.initial_weights(), torch.tensor(math.log(self.initial_temperature))
        state |= {"actor": actor, "actor_optimizer": initial_moments(actor["params"])}
        return state | {"log_temperature": log_temperature, "temperature_optimizer": initial_moments(log_temperature)}

    def hyperparameters(self, progress: float, updates: int) -> dict[str, float]:
        hyper = super().hyperparameters(progress, updates)
        if self.layout.choices:
            explored = progress / self.explore_fraction if progress < self.explore_fraction else 1.0
            hyper["epsilon"] = self.explore_start + (self.explore_final - self.explore_start) * explored
        return hyper | {"polyak": self.polyak, "target_entropy": self.entropy_per_action * self.layout.amounts}

    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        layout, amounts, choices = self.layout, None, None
        if layout.amounts:
            output = self.actor(state["actor"], observations)
            amounts = self._sample(output, noise)[0] if noise else output.chunk(2, dim=1)[0].tanh()
        if layout.choices:
            scores = self.critics(state["critics"], observations, amounts).mean(1)[:, 1:]
            choices = best_choices(layout, scores, masks)
            if noise:
                at_random = best_choices(layout, noise.uniform(*scores.shape), masks)
                choices = torch.where(noise.uniform(*choices.shape) < hyper["epsilon"], at_random, choices)
        return join_actions(layout, choices, amounts)

    def update_cycle(self) -> Sequence[UpdateFunction]:
        if not self.layout.amounts:
            return [self.update]
        return [self.update_critics] * (self.actor_every_updates - 1) + [self.update]

    def update(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        state, td_errors, metrics = self.update_critics(state, batch, noise, hyper)
        if not self.layout.amounts:
            return state, td_errors, metrics
        state, actor_metrics = self.update_actor(state, batch, noise, hyper)
        return state, td_errors, metrics | actor_metrics

    def update_critics(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        critics = self.critics.trainable(state["critics"])
        choices, amounts = split_actions(self.layout, batch.actions)
        if self.layout.amounts:
            next_amounts, log_density = self._sample(self.actor(state["actor"], batch.next_states), noise)
            both = tree_map(lambda *pair: torch.cat(pair), (batch.states, amounts), (batch.next_states, next_amounts))
            output, next_output = critics(*both).chunk(2)
            next_values = self._best_values(next_output.detach(), next_output.detach(), batch.next_masks)
            next_values = next_values.amin(1, keepdim=True) - state["log_temperature"].exp() * log_density
        else:
            output = critics(batch.states, None)
            picker, judge = (
                self.critics(state[name], batch.next_states, None) for name in ("critics", "target_critics")
            )
            next_values = self._best_values(judge, picker, batch.next_masks)
        values, targets = self._values(output, choices), batch.rewards + batch.discounts * next_values
        loss = 2 * weighted_mean(td_loss(values, targets, huber=False), batch.weights)
        weights, moments, norm = minimize(loss, critics, state["critics_optimizer"], hyper, beta_1=self._beta_1())
        state = state | {"critics": weights, "critics_optimizer": moments}
        if "target_critics" in state:
            state["target_critics"] = blend(state["target_critics"], weights, hyper["polyak"])
        metrics = {"loss/critic": loss, "agent/q_mean": values.mean(), "agent/grad_norm": norm}
        return state, (targets - values).abs().amax(1, keepdim=True), metrics

    def update_actor(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> tuple[State, Metrics]:
        actor = self.actor.trainable(state["actor"])
        amounts, log_density = self._sample(actor(batch.states), noise)
        output, temperature = self.critics(state["critics"], batch.states, amounts), state["log_temperature"].exp()
        values = torch.minimum(*self._best_values(output, output.detach(), batch.masks).chunk(2, dim=1))
        loss = (temperature * log_density - values).mean()
        weights, moments, _ = minimize(loss, actor, state["actor_optimizer"], hyper, beta_1=self._beta_1())
        entropy = -log_density.detach().mean()
        log_temperature, temperature_moments = adam(
            state["log_temperature"], entropy - hyper["target_entropy"], state["temperature_optimizer"], hyper["lr"]
        )
        state = state | {"actor": weights, "actor_optimizer": moments}
        state |= {"log_temperature": log_temperature, "temperature_optimizer": temperature_moments}
        return state, {"loss/actor": loss, "agent/entropy": entropy, "agent/temperature": temperature}

    def _beta_1(self) -> float:
        return 0.5 if self.layout.amounts else 0.9

    def _sample(self, output: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        return squashed_gaussian(output, noise.normal(len(output), self.layout.amounts))

    def _values(self, output: Tensor, choices: Tensor) -> Tensor:
        """[B, critics]: the state's value, plus the mean over heads of the choices' centred advantages."""
        if not self.layout.choices:
            return output[..., 0]
        runs = [run - run.mean(-1, keepdim=True) for run in by_head(self.layout, output[..., 1:])]
        return output[..., 0] + chosen(runs, choices[:, None].expand(-1, output.shape[1], -1)).mean(-1)

    def _best_values(self, judge: Tensor, picker: Tensor, masks: Tensor | None) -> Tensor:
        if not self.layout.choices:
            return judge[..., 0]
        return self._values(judge, best_choices(self.layout, picker.mean(1)[:, 1:], masks))
