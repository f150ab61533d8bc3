"""One off-policy agent for every action space.

The critic takes the continuous action dimensions as input, and its value is factored over the discrete ones (Seyde et
al. 2023). A maximum-entropy actor picks the continuous part (Haarnoja et al. 2018), and each discrete dimension then
takes its greedy value. With no continuous dimensions there is one critic and no actor, and otherwise two critics.
The critics' outputs become values through `value_scale`, and targets hold no entropy bonus.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rltrain.agents import auto_defaults
from rltrain.agents.sac import actor_step, soft_action, temperature_state, temperature_step
from rltrain.learning import horizons, rules
from rltrain.learning.agent import Agent, Hyper, State, Update, UpdateFunction
from rltrain.learning.distributions import join_actions, split_actions
from rltrain.learning.optimizers import initial_state, optimize
from rltrain.learning.relevance import InputLayers
from rltrain.learning.value_fit import SCALE_LR_FACTOR, fit_values
from rltrain.learning.value_scale import ValueScale, first_scale, initial_scale
from rltrain.networks.control_heads import FactoredCritics, FactoredQ, actor_network
from rltrain.networks.encoders import Encoder, is_first_revision
from rltrain.networks.functional import Network, Weights, blend
from rltrain.networks.magnified import ActionRange, Components, MagnifiedObservations, initial_action_range
from rltrain.networks.noise import Noise
from rltrain.networks.slopes import SlopedActor
from rltrain.networks.team import TeamNetworks
from rltrain.specs.batch import TransitionBatch
from rltrain.specs.limits import OFFSETS
from rltrain.utils.schedules import Piecewise
from rltrain.utils.settings import Count, Fraction, NonNegative, Positive, Rate
from rltrain.utils.trees import Tree

# The temperature may have to cross several powers of ten within a short run.
_TEMPERATURE_LR_FACTOR = 10
_COMPONENTS_LR_FACTOR = 2
# Bounds on each dimension's entropy, relative to the setting. The floor keeps a poor early policy from being locked in.
_MOST_ENTROPY, _LEAST_ENTROPY = Piecewise((0, 0.5), (1, -0.5)), Piecewise((0, 0), (1, -30))
# The long horizon finds the strategy, and shows any delayed effects, before the short one helps to refine it.
_LEAST_LONG_SHARE = Piecewise((0, 1), (0.3, 1), (0.5, 0.3))
_DELAYED_EFFECT_STEP = 0.005
# The best action is often a bound, such as a closed valve, which a squashed Gaussian would never quite reach.
_OVERSHOOT = 1.01
# Over a long horizon, the policy's own noise changes a value too little to be measured.
_LONG_HORIZON_GAMMA, _WIDE_NOISE = 0.995, Piecewise((0, 0.3), (0.75, 0))


@dataclass(kw_only=True, eq=False)
class Auto(Agent):
    action_kinds = ("discrete", "multi_discrete", "bounded", "unbounded", "hybrid")
    auto_keys, auto_settings = auto_defaults.KEYS, staticmethod(auto_defaults.settings_for)
    traced_settings = ("polyak", "shrink", "gap_gain", "imitation")
    memory_losses, memory_lr_factor = ("critics",), 0.5
    # At a progress of 1, both the learning rate and epsilon are 0.
    progress_when_extended = 0.9
    scales_values = keeps_limits = trains_teams = True
    revision = 2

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
        team = self.team and TeamNetworks(self.team, self.network, space, dims > 0, len(self.limits))
        self._components = components = team or Components(self.network, space, is_wanted=dims > 0)
        self.reads_wild_marks, self._refines_actions = components.size > 0, not is_first_revision()
        extra = 2 * components.size + self._refines_actions * dims
        count, limits = 2 if dims else 1, len(self.limits)
        critics = (
            team.critics(count)
            if team
            else FactoredCritics(self.network, space, self.layout, count, True, extra, limits)
        )
        self.critics, self._scales = Network(critics), ["value_scale", "short_value_scale"][: critics.horizons]
        self._input_layers = {"critics": InputLayers(self.critics, space, 2 * dims, components.size)}
        state = initial_state(critics=self.critics) | {"target_critics": self.critics.initial_weights()}
        state |= {name: initial_scale() for scale in self._scales for name in (scale, f"target_{scale}")}
        if components.size:
            state["components"] = components.initial()
        if self.limits:
            state[OFFSETS] = torch.zeros(len(self.limits))
        if dims:
            actor = team.actor() if team else actor_network(self.network, components.space, 2 * dims)
            if isinstance(body := next(actor.children()), Encoder) and not is_first_revision():
                # Layer norm keeps a critic's extrapolation bounded. An actor has no need of it, and is quicker without.
                body.drop_norm()
            self.actor = Network(SlopedActor(actor, len(self.limits)) if limits and not team else actor)
            self._input_layers["actor"] = InputLayers(self.actor, space, 0, components.size)
            state |= initial_state(actor=self.actor) | {
                "has_terminated": torch.zeros(()),
                "termination_rate": torch.zeros(()),
            }
            state["delayed_effects"] = torch.zeros(dims)
            state |= temperature_state(self.initial_temperature) | {"action_range": initial_action_range(dims)}
        return state

    @cached_property
    def _epsilon(self) -> Piecewise:
        return Piecewise((0, self.explore_start), (self.explore_fraction, self.explore_middle), (1, 0))

    def hyperparameters(self, progress: float, updates: int) -> dict[str, float]:
        hyper = super().hyperparameters(progress, updates)
        if self.limits:
            # Training sets these: it measures costs with no exploration, and otherwise tries a range of multipliers.
            hyper |= {"explores": 1.0, "offset_noise": 0.0}
        if self.layout.discrete_sizes:
            hyper["epsilon"] = self._epsilon(progress)
        if dims := self.layout.continuous_dims:
            hyper["most_entropy"] = (self.entropy_per_action + _MOST_ENTROPY(progress)) * dims
            hyper["least_entropy"] = (self.entropy_per_action + _LEAST_ENTROPY(progress)) * dims
            hyper["is_pessimistic"] = float(progress < self.pessimistic_fraction or self.pessimistic_fraction == 1)
            hyper["long_share"] = (
                _LEAST_LONG_SHARE(progress) if self.chooses_horizon and self.gamma <= _LONG_HORIZON_GAMMA else 1.0
            )
            hyper["wide_noise"] = _WIDE_NOISE(progress) if self.gamma > _LONG_HORIZON_GAMMA else 0.0
        return hyper

    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        layout, continuous, discrete = self.layout, None, None
        inputs = self._inputs(state, observations)
        if self.limits:
            offsets = state[OFFSETS][None]
            if noise:
                offsets = offsets.lerp(2 * noise.uniform(*offsets.shape) - 1, hyper["offset_noise"])
            inputs = inputs._replace(offsets=(offsets,))
        if layout.continuous_dims:
            continuous = soft_action(output := self.actor(state["actor"], inputs.tree), noise)
            if noise and self._refines_actions:
                continuous = ActionRange(**state["action_range"]).sometimes_in_place_of(
                    continuous, noise, hyper["wide_noise"]
                )
            if noise and self.limits:
                continuous = continuous.where(hyper["explores"] > 0, soft_action(output, None))
            continuous = self._to_bounds(continuous)
        if layout.discrete_sizes:
            q = self.critics(state["critics"], *self._for_critics(state, inputs, continuous))
            epsilon = hyper["epsilon"] * hyper["explores"] if self.limits else hyper["epsilon"]
            discrete = rules.epsilon_greedy(layout, q, masks, noise, epsilon)
        return join_actions(layout, discrete, continuous)

    def update_cycle(self) -> Sequence[UpdateFunction]:
        critics_alone = self.actor_every_updates - 1 if self.layout.continuous_dims else 0
        return [self.update_critics] * critics_alone + [self.update]

    def update(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        inputs = self._inputs(state, batch.states, batch)
        state, td_errors, metrics = self._update_critics(state, inputs, batch, noise, hyper)
        if not self.layout.continuous_dims:
            return state, td_errors, metrics
        action_range = ActionRange(**state["action_range"])
        delayed_slopes: list[Tensor] = []

        def loss_of(continuous: Tensor, entropy_costs: Tensor) -> Tensor:
            q = self.critics(state["critics"], *self._for_critics(state, inputs, self._to_bounds(continuous)))
            outputs = self._greedy_outputs(q, q, batch.masks, state, hyper)
            slopes = [
                ValueScale(**state[name]).values(part.detach())[1]
                for name, part in zip(self._scales, outputs, strict=True)
            ]
            if (share := self._long_share(state, hyper)) is not None:
                # Far from the best values the plant is not being regulated, and may need a detour such as a swing-up.
                share = share.maximum(outputs[0].detach().square().clamp(max=1))
            mixed, slope = horizons.mix_horizons(outputs, slopes, share)
            if q.short and self.chooses_horizon:
                delayed = (outputs[0] * slopes[0] - outputs[1] * slopes[1]) / slope
                delayed_slopes.extend(torch.autograd.grad(delayed.sum(), continuous, retain_graph=True))
            # Values would weigh the worst states alone, and outputs would neglect transients. This is halfway between.
            weights = slope.sqrt() / slope.sqrt().mean()
            return entropy_costs * rules.relative_temperatures(q.log_error_scale, weights) - weights * mixed

        # A step for the actor, and one for its temperature.
        state, actions, entropy, logged = actor_step(self.actor, state, inputs.tree, loss_of, noise, hyper)
        state["actor"] = self._regularised("actor", state["actor"], hyper)
        bounds = hyper["least_entropy"], hyper["most_entropy"]
        excess = rules.excess_temperature(state["log_temperature"], td_errors, entropy, *bounds)
        state = temperature_step(state, excess, hyper["lr"] * _TEMPERATURE_LR_FACTOR)

        if delayed_slopes:
            effects = delayed_slopes[0].mean(0) * logged["agent/action_noise"].detach() / logged["agent/temperature"]
            state["delayed_effects"] = state["delayed_effects"].lerp(effects, _DELAYED_EFFECT_STEP)
        if (long_share := self._long_share(state, hyper)) is not None:
            logged["agent/long_horizon_share"] = long_share

        # The statistics behind the magnified inputs.
        state["action_range"] = action_range.updated(actions * _OVERSHOOT, hyper["lr"] * SCALE_LR_FACTOR)._asdict()
        if self._components.size:
            rate = hyper["lr"] * _COMPONENTS_LR_FACTOR
            state["components"] = self._components.updated(state["components"], inputs.observations, rate)
        return state, td_errors, metrics | logged

    def update_critics(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        return self._update_critics(state, self._inputs(state, batch.states, batch), batch, noise, hyper)

    def _update_critics(
        self, state: State, inputs: MagnifiedObservations, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> Update:
        layout = self.layout
        if layout.continuous_dims:
            # A termination that pays more than the best states are worth is a goal, and no failure.
            has_failed = (batch.dones * (batch.rewards <= state["value_scale"]["centre"].clamp(min=0))).float().amax()
            state = state | {"has_terminated": torch.maximum(state["has_terminated"], has_failed)}
            state["termination_rate"] = horizons.recent_termination_rate(state["termination_rate"], batch)
        critics = self.critics.trainable(state["critics"])
        q = critics(*self._for_critics(state, inputs, split_actions(layout, batch.actions)[1]))
        batches = [batch]
        if q.short:
            long_scale = ValueScale(**state["value_scale"]).or_else(first_scale(batch))
            batches.append(horizons.with_short_horizon(batch, long_scale))
        heads = zip(self._scales, q.horizons, self._next_outputs(state, batch, noise, hyper), batches, strict=True)
        fits = [fit_values(layout, state, *head, hyper, imitates=self.imitation > 0) for head in heads]

        # A gradient step with weight decay, and a Polyak update of the target critics.
        state, norm = optimize(
            "critics", sum((fit.surrogate for fit in fits[1:]), fits[0].surrogate), critics, state, hyper
        )
        state["critics"] = self._regularised("critics", state["critics"], hyper)
        state["target_critics"] = blend(state["target_critics"], state["critics"], hyper["polyak"])
        for fit in fits:
            state |= fit.scales

        metrics = fits[0].metrics | {"agent/grad_norm": norm}
        if layout.discrete_sizes:
            metrics["agent/epsilon"] = hyper["epsilon"]
        td_errors, _ = horizons.mix_horizons(
            [fit.td_errors for fit in fits], [fit.slopes for fit in fits], self._long_share(state, hyper)
        )
        return state, td_errors.abs().amax(1, keepdim=True).clamp(max=rules.LARGEST_ERROR), metrics

    def _next_outputs(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> list[Tensor]:
        """The double-Q value of each next state, as the target critics output it."""
        layout, inputs, continuous = self.layout, self._inputs(state, batch.next_states, batch), None
        if layout.continuous_dims:
            continuous = self._to_bounds(soft_action(self.actor(state["actor"], inputs.tree), noise))
        given = self._for_critics(state, inputs, continuous)
        q_target = self.critics(state["target_critics"], *given)
        q_online = self.critics(state["critics"], *given) if layout.discrete_sizes else q_target
        return self._greedy_outputs(q_target, q_online, batch.next_masks, state, hyper)

    def _greedy_outputs(
        self, q: FactoredQ, q_selector: FactoredQ, masks: Tensor | None, state: State, hyper: Hyper
    ) -> list[Tensor]:
        """For each horizon. Clipped double Q slows learning, so it is used only where overestimation does harm.

        That is in tasks whose episodes can end in failure, and with logged data.
        """
        outputs = [rules.double_q_value(self.layout, head, q_selector, masks) for head in q.horizons]
        if not self.layout.continuous_dims:
            return outputs
        is_clipped = hyper["is_pessimistic"] + state["has_terminated"] > 0
        return [rules.clipped_double_q(both, is_clipped) for both in outputs]

    def _long_share(self, state: State, hyper: Hyper) -> Tensor | None:
        if len(self._scales) == 1:
            return None
        return horizons.long_horizon_share(hyper["long_share"], state["termination_rate"], state["delayed_effects"])

    def _inputs(self, state: State, observations: Tree, batch: TransitionBatch | None = None) -> MagnifiedObservations:
        inputs = MagnifiedObservations(observations, [])
        if self._components.size:
            inputs = self._components(state["components"], observations)
        return inputs._replace(offsets=(batch.extras[OFFSETS],)) if batch and self.limits else inputs

    def _for_critics(self, state: State, inputs: MagnifiedObservations, continuous: Tensor | None) -> tuple[Tree, ...]:
        if continuous is None or not self.layout.continuous_dims:
            return inputs.observations, None, *inputs.offsets
        magnified = [ActionRange(**state["action_range"]).magnified(continuous)] if self._refines_actions else []
        return inputs.observations, torch.cat([continuous, *magnified, *inputs.extra], dim=1), *inputs.offsets

    def _to_bounds(self, squashed: Tensor) -> Tensor:
        return (squashed * _OVERSHOOT).clamp(-1, 1) if self._refines_actions else squashed

    def _regularised(self, name: str, weights: Weights, hyper: Hyper) -> Weights:
        lr = hyper["lr"]
        # An input may matter to one action dimension alone, so more dimensions call for gentler pruning.
        pruning_lr = lr / (self.layout.continuous_dims + len(self.layout.discrete_sizes))
        return self._input_layers[name].pruned(rules.weight_decay(weights, lr * hyper["shrink"]), pruning_lr)
