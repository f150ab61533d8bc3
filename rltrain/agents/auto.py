"""One off-policy agent for every action space.

The critic takes the continuous action dimensions as input, and its value is factored over the discrete ones (Seyde et
al. 2023). A maximum-entropy actor picks the continuous part (Haarnoja et al. 2018), and each discrete dimension then
takes its greedy value. With no continuous dimensions there is one critic and no actor, and otherwise two critics.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rltrain.agents import auto_defaults
from rltrain.agents.sac import actions_and_bonus, improve_actor, soft_action, temperature_state
from rltrain.learning import rules
from rltrain.learning.agent import Agent, Hyper, State, Update, UpdateFunction
from rltrain.learning.distributions import join_actions, split_actions
from rltrain.learning.optimizers import initial_state, optimize
from rltrain.networks.control_heads import FactoredCritics, actor_network
from rltrain.networks.functional import Network, blend
from rltrain.networks.noise import Noise
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.schedules import Piecewise
from rltrain.utils.settings import Count, Fraction, NonNegative, Positive, Rate
from rltrain.utils.trees import Tree

# The temperature may have to cross several powers of ten within a short run.
_TEMPERATURE_LR_FACTOR = 10


@dataclass(kw_only=True, eq=False)
class Auto(Agent):
    action_kinds = ("discrete", "multi_discrete", "bounded", "unbounded", "hybrid")
    auto_keys, auto_settings = auto_defaults.KEYS, staticmethod(auto_defaults.settings_for)
    traced_settings = ("polyak", "shrink", "gap_gain", "imitation")
    memory_losses, memory_lr_factor = ("critics",), 0.5
    # At a progress of 1, both the learning rate and epsilon are 0.
    progress_when_extended = 0.9

    polyak: Rate
    shrink: Fraction
    gap_gain: Fraction
    explore_start: Fraction
    explore_middle: Fraction
    explore_fraction: Fraction
    hold_steps: Count
    actor_every_updates: Count
    initial_temperature: Positive
    entropy_per_action: float
    imitation: NonNegative = 0.0
    novelty: NonNegative = 0.0
    pessimistic_fraction: Fraction = 1.0

    @classmethod
    def derived_settings(cls, settings: Mapping[str, Any], has_priority_floor: bool) -> dict[str, Any]:
        return {"gamma": "auto"} if settings.get("gamma", 0) is None else {}

    def longest_hold(self) -> int:
        return self.hold_steps

    def novelty_strength(self) -> float:
        return self.novelty

    def build(self) -> State:
        space, dims = self.observation_space, self.layout.continuous_dims
        self.critics = Network(FactoredCritics(self.network, space, self.layout, 2 if dims else 1, pick_actions=True))
        state = initial_state(critics=self.critics) | {"target_critics": self.critics.initial_weights()}
        if dims:
            self.actor = Network(actor_network(self.network, space, 2 * dims))
            state |= initial_state(actor=self.actor) | {"has_terminated": torch.zeros(())}
            state |= temperature_state(self.initial_temperature)
        return state

    @cached_property
    def _epsilon(self) -> Piecewise:
        return Piecewise((0, self.explore_start), (self.explore_fraction, self.explore_middle), (1, 0))

    def hyperparameters(self, progress: float, updates: int) -> dict[str, float]:
        hyper = super().hyperparameters(progress, updates)
        if self.layout.discrete_sizes:
            hyper["epsilon"] = self._epsilon(progress)
        if self.layout.continuous_dims:
            hyper["target_entropy"] = self.entropy_per_action * self.layout.continuous_dims
            hyper["is_pessimistic"] = float(progress < self.pessimistic_fraction or self.pessimistic_fraction == 1)
        return hyper

    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        layout, continuous, discrete = self.layout, None, None
        if layout.continuous_dims:
            continuous = soft_action(self.actor(state["actor"], observations), noise)
        if layout.discrete_sizes:
            q = self.critics(state["critics"], observations, continuous)
            discrete = rules.epsilon_greedy(layout, q, masks, noise, hyper["epsilon"])
        return join_actions(layout, discrete, continuous)

    def update_cycle(self) -> Sequence[UpdateFunction]:
        critics_alone = self.actor_every_updates - 1 if self.layout.continuous_dims else 0
        return [self.update_critics] * critics_alone + [self.update]

    def update(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        state, td_errors, metrics = self.update_critics(state, batch, noise, hyper)
        if not self.layout.continuous_dims:
            return state, td_errors, metrics

        def value_of(continuous: Tensor) -> Tensor:
            q = self.critics(state["critics"], batch.states, continuous)
            return self._combine_critics(rules.double_q_value(self.layout, q, q, batch.masks), state, hyper)

        temperature_lr = hyper["lr"] * _TEMPERATURE_LR_FACTOR
        state, actor_metrics = improve_actor(self.actor, state, batch.states, value_of, noise, hyper, temperature_lr)
        state["actor"] = rules.weight_decay(state["actor"], hyper["lr"] * hyper["shrink"])
        return state, td_errors, metrics | actor_metrics

    def update_critics(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        layout, importance = self.layout, batch.weights / batch.weights.sum()
        if layout.continuous_dims:
            state = state | {"has_terminated": torch.maximum(state["has_terminated"], batch.dones.float().amax())}

        # The values of the replayed actions.
        critics = self.critics.trainable(state["critics"])
        discrete, continuous = split_actions(layout, batch.actions)
        q = critics(batch.states, continuous if layout.continuous_dims else None)
        values = rules.factored_q(layout, q, discrete, batch.masks)

        # Their n-step targets, whose running mean is the centre of the critics' outputs.
        targets = batch.rewards + batch.discounts * self._next_values(state, batch, noise, hyper)
        centre = critics.buffers["centre"].lerp((importance * targets).sum(), hyper["polyak"])
        if layout.discrete_sizes:
            action_gaps = rules.double_q_value(layout, q, q, batch.masks) - values
            targets = rules.advantage_learning(targets, action_gaps, hyper["gap_gain"])

        # The losses.
        td_errors = values - targets
        loss, auxiliary_loss = rules.heteroscedastic_losses(td_errors, q.log_error_scale, importance)
        if layout.discrete_sizes and self.imitation:
            logged = importance * batch.is_logged
            auxiliary_loss = auxiliary_loss + rules.imitation_loss(action_gaps, logged, td_errors, hyper["imitation"])

        # A gradient step with weight decay, and a Polyak update of the target critics.
        state, norm = optimize("critics", loss + auxiliary_loss, critics, state, hyper)
        state["critics"] = rules.weight_decay(state["critics"], hyper["lr"] * hyper["shrink"])
        state["critics"]["buffers"]["centre"] = centre
        state["target_critics"] = blend(state["target_critics"], state["critics"], hyper["polyak"])

        metrics = {"loss/critic": loss, "agent/q_mean": values.mean(), "agent/grad_norm": norm}
        if layout.discrete_sizes:
            metrics["agent/epsilon"] = hyper["epsilon"]
        return state, td_errors.abs().amax(1, keepdim=True), metrics

    def _next_values(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Tensor:
        """The soft double-Q value of each next state."""
        layout, continuous, entropy_bonus = self.layout, None, None
        if layout.continuous_dims:
            continuous, entropy_bonus = actions_and_bonus(self.actor, state, batch.next_states, noise)
        q_target = self.critics(state["target_critics"], batch.next_states, continuous)
        q_online = self.critics(state["critics"], batch.next_states, continuous) if layout.discrete_sizes else q_target
        values = rules.double_q_value(layout, q_target, q_selector=q_online, masks=batch.next_masks)
        return values if entropy_bonus is None else self._combine_critics(values, state, hyper) + entropy_bonus

    def _combine_critics(self, values: Tensor, state: State, hyper: Hyper) -> Tensor:
        """Clipped double Q slows learning, so it is used only where overestimation does harm.

        That is early in a run, when it can lock in a poor policy, and in tasks whose episodes can terminate.
        """
        return rules.clipped_double_q(values, is_clipped=hyper["is_pessimistic"] + state["has_terminated"] > 0)
