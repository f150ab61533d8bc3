"""One off-policy agent for every action space.

Its critic is factored over the heads of a discrete part (Seyde et al. 2023), and takes any amounts as input. Those
come from a maximum-entropy actor (Haarnoja et al. 2018), and each head then picks its best choice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rltrain.agents.adam import initial_moments, minimize
from rltrain.agents.base import Agent, Hyper, State, Update, UpdateFunction
from rltrain.agents.distributions import best_choices, by_head, chosen, join_actions, split_actions
from rltrain.agents.losses import td_loss, weighted_mean
from rltrain.agents.soft import actions_and_bonus, improve_actor, soft_action, temperature_state
from rltrain.base.settings import Count, Fraction, Positive, Rate
from rltrain.base.trees import Tree
from rltrain.data.actions import ActionLayout
from rltrain.data.batch import TransitionBatch
from rltrain.data.spaces import EnvSpec
from rltrain.networks.control_heads import actor_network
from rltrain.networks.factored import FactoredCritics
from rltrain.networks.functional import Network, blend
from rltrain.networks.noise import Noise

# The temperature may have to cross several powers of ten within a short run.
_TEMPERATURE_LR_FACTOR = 10


@dataclass(kw_only=True, eq=False)
class Auto(Agent):
    action_kinds = ("discrete", "multi_discrete", "bounded", "unbounded", "hybrid")
    auto_keys = ("trainer.updates_per_step", "trainer.learning_starts", "buffer.n_step")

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
        layout = spec.actions.layout
        return {
            "trainer.updates_per_step": min(0.5 if layout.amounts else 0.25, 100_000 / total_steps),
            "trainer.learning_starts": min(total_steps // 20, 5000),
            "buffer.n_step": 3 if layout.is_discrete else 1,
        }

    def longest_hold(self) -> int:
        return self.hold_steps

    def build(self) -> State:
        self.layout = layout = ActionLayout.of(self.action_space)
        space = self.observation_space
        self.critics = Network(FactoredCritics(self.network, space, layout, count=2 if layout.amounts else 1))
        state: State = {name: self.critics.initial_weights() for name in ("critics", "target_critics")}
        state["critics_optimizer"] = initial_moments(state["critics"]["params"])
        if not layout.amounts:
            return state
        self.actor = Network(actor_network(self.network, space, 2 * layout.amounts, renorm=False))
        actor = self.actor.initial_weights()
        state |= {"actor": actor, "actor_optimizer": initial_moments(actor["params"])}
        return state | temperature_state(self.initial_temperature)

    def hyperparameters(self, progress: float, updates: int) -> dict[str, float]:
        hyper = super().hyperparameters(progress, updates)
        if self.layout.choices:
            explored = progress / self.explore_fraction if progress < self.explore_fraction else 1.0
            hyper["epsilon"] = self.explore_start + (self.explore_final - self.explore_start) * explored
        return hyper | {"polyak": self.polyak, "target_entropy": self.entropy_per_action * self.layout.amounts}

    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        layout, amounts, choices = self.layout, None, None
        if layout.amounts:
            amounts = soft_action(self.actor(state["actor"], observations), noise)
        if layout.choices:
            scores = self.critics(state["critics"], observations, amounts).mean(1)[:, 1:]
            choices = best_choices(layout, scores, masks)
            if noise:
                at_random = best_choices(layout, noise.uniform(*scores.shape), masks)
                choices = torch.where(noise.uniform(*choices.shape) < hyper["epsilon"], at_random, choices)
        return join_actions(layout, choices, amounts)

    def update_cycle(self) -> Sequence[UpdateFunction]:
        if not self.layout.amounts:
            return [self.update_critics]
        return [self.update_critics] * (self.actor_every_updates - 1) + [self.update]

    def update(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        state, td_errors, metrics = self.update_critics(state, batch, noise, hyper)
        if not self.layout.amounts:
            return state, td_errors, metrics

        def value_of(amounts: Tensor) -> Tensor:
            output = self.critics(state["critics"], batch.states, amounts)
            return torch.minimum(*self._best_values(output, output.detach(), batch.masks).chunk(2, dim=1))

        temperature_lr = hyper["lr"] * _TEMPERATURE_LR_FACTOR
        improved, actor_metrics = improve_actor(self.actor, state, batch.states, value_of, noise, hyper, temperature_lr)
        return improved, td_errors, metrics | actor_metrics

    def update_critics(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        critics = self.critics.trainable(state["critics"])
        choices, amounts = split_actions(self.layout, batch.actions)
        values = self._values(critics(batch.states, amounts if self.layout.amounts else None), choices)
        targets = batch.rewards + batch.discounts * self._next_values(state, batch, noise)
        loss = weighted_mean(td_loss(values, targets, huber=False), batch.weights / batch.weights.mean())
        weights, moments, norm = minimize(loss, critics, state["critics_optimizer"], hyper)
        target = blend(state["target_critics"], weights, hyper["polyak"])
        state = state | {"critics": weights, "critics_optimizer": moments, "target_critics": target}
        metrics = {"loss/critic": loss, "agent/q_mean": values.mean(), "agent/grad_norm": norm}
        return state, (targets - values).abs().amax(1, keepdim=True), metrics

    def _next_values(self, state: State, batch: TransitionBatch, noise: Noise) -> Tensor:
        amounts, bonus = None, None
        if self.layout.amounts:
            amounts, bonus = actions_and_bonus(self.actor, state, batch.next_states, noise)
        judge = self.critics(state["target_critics"], batch.next_states, amounts)
        picker = self.critics(state["critics"], batch.next_states, amounts) if self.layout.choices else judge
        values = self._best_values(judge, picker, batch.next_masks).amin(1, keepdim=True)
        return values if bonus is None else values + bonus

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
