"""One off-policy agent for every action space.

Its critic is factored over the heads of a discrete part (Seyde et al. 2023), and takes any continuous as input. Those
come from a maximum-entropy actor (Haarnoja et al. 2018), and each head then picks its best choice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from rltrain.agents.soft import actions_and_bonus, improve_actor, soft_action, temperature_state
from rltrain.learning.adam import initial_moments, minimize
from rltrain.learning.agent import Agent, Hyper, State, Update, UpdateFunction
from rltrain.learning.distributions import factored_q, greedy_discrete, join_actions, split_actions
from rltrain.networks.control_heads import actor_network
from rltrain.networks.factored import Estimates, FactoredCritics
from rltrain.networks.functional import Network, Weights, blend
from rltrain.networks.noise import Noise
from rltrain.specs.actions import ActionLayout
from rltrain.specs.batch import TransitionBatch
from rltrain.specs.spaces import EnvSpec, space_bytes
from rltrain.utils.settings import Count, Fraction, NonNegative, Positive, Rate
from rltrain.utils.trees import Tree

# The temperature may have to cross several powers of ten within a short run.
_TEMPERATURE_LR_FACTOR = 10
# In scaled returns, as errors are. The floor keeps a state that is fitted exactly from taking all the weight.
_FIRST_SPREAD, _LEAST_SPREAD = 0.1, 1e-3
_SPREAD_LOSS_WEIGHT = 0.03
_MOST_REPLAY_BYTES = 4 * 10**9
_MANY_AMOUNTS = 3
_AMOUNTS_OF_A_BODY = 6


@dataclass(kw_only=True, eq=False)
class Auto(Agent):
    action_kinds = ("discrete", "multi_discrete", "bounded", "unbounded", "hybrid")
    auto_keys = (
        *("agent.shrink", "agent.hold_steps", "agent.explore_start", "agent.explore_middle", "agent.imitation"),
        *("agent.gamma", "agent.lr", "agent.pessimistic_fraction", "agent.actor_every_updates"),
        *("network.hidden", "network.activation", "network.layer_norm"),
        *("buffer.capacity", "buffer.n_step", "buffer.hindsight", "buffer.per.alpha"),
        *("trainer.learning_starts", "trainer.updates_per_step"),
    )
    memory_teacher, memory_lr_factor = "critics", 0.5
    # At their very end it would neither learn nor explore.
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
    pessimistic_fraction: Fraction = 1.0
    follows_time_limit: bool = False

    @classmethod
    def derived_settings(cls, settings: Mapping[str, Any], has_priority_floor: bool) -> dict[str, Any]:
        return {"gamma": "auto", "follows_time_limit": True} if settings.get("gamma", 0) in (None, "auto") else {}

    @classmethod
    def auto_settings(cls, spec: EnvSpec, total_steps: int, has_data: bool = False) -> dict[str, Any]:
        continuous = spec.actions.layout.continuous_dims
        updates, fewest, most = (10_000 * continuous, 1 / 4, 1.0) if continuous else (60_000, 1 / 16, 1 / 4)
        most_that_fit = _MOST_REPLAY_BYTES // space_bytes(spec.observation_space)
        settings = {
            "agent.gamma": 0.99,
            "agent.lr": 2e-3,
            "agent.shrink": 0.3 / max(continuous, 1),
            "agent.pessimistic_fraction": 0.0,
            "agent.actor_every_updates": 2,
            "network.hidden": [128, 128],
            "network.activation": None,
            "network.layer_norm": True,
            # Many motors that are all held throw a body over, and it then learns to crawl.
            "agent.hold_steps": max(32 // max(continuous, 1) ** 2, 1),
            "agent.explore_start": 1.0,
            "agent.explore_middle": 0.05,
            "agent.imitation": 0.0,
            # The first, worst steps are forgotten by the end.
            "buffer.capacity": min(max(total_steps * 3 // 4, 10_000), 1_000_000, most_that_fit),
            # With several heads, most steps have one that explores, which a longer window would take in.
            "buffer.n_step": 1 if len(spec.actions.layout.discrete_sizes) > 1 else 3 if continuous == 2 else 2,
            "buffer.per.alpha": 0.5,
            "buffer.hindsight": 0.8 if spec.has_goals else None,
            "trainer.learning_starts": min(total_steps // 20, 5000),
            "trainer.updates_per_step": min(max(updates / total_steps, fewest), most),
        }
        if continuous >= _MANY_AMOUNTS:
            # Their effects on one another take a larger network, and more updates with less noise, to learn.
            # A longer window takes in the noise of them all. HalfCheetah then mostly learns to run on its head.
            settings |= {"buffer.n_step": 1, "agent.lr": 1e-3, "agent.pessimistic_fraction": 0.25}
            settings |= {"network.hidden": [128, 128, 128], "buffer.per.alpha": 0.2}
            settings["trainer.updates_per_step"] = min(max(2 * updates / total_steps, fewest), most)
        if continuous >= _AMOUNTS_OF_A_BODY and not has_data:
            # A steadier learner keeps the first gait that it finds. With fewer motors, this one collapses late.
            settings |= {"network.layer_norm": False, "network.activation": "silu", "agent.shrink": 0.01}
            settings |= {"agent.lr": 2e-3, "agent.actor_every_updates": 1}
        if has_data:
            # The data shows the way, so what is left to find lies near it.
            settings |= {"agent.hold_steps": 1, "agent.explore_start": 0.1, "agent.explore_middle": 0.3}
            # Updates on data alone meet no step that would correct a hopeful value.
            settings |= {"agent.imitation": 0.4, "agent.pessimistic_fraction": 1.0}
        if spec.is_game:
            # Self-play meets other lines of play only by exploring, and a longer window would take in those moves.
            settings |= {"agent.hold_steps": 1, "agent.explore_middle": 0.5, "buffer.n_step": 1}
        return settings

    def longest_hold(self) -> int:
        return self.hold_steps

    def build(self) -> State:
        self.layout = layout = ActionLayout.of(self.action_space)
        space = self.observation_space
        self.critics = Network(FactoredCritics(self.network, space, layout, count=2 if layout.continuous_dims else 1))
        state: State = {name: self.critics.initial_weights() for name in ("critics", "target_critics")}
        state["critics_optimizer"] = initial_moments(state["critics"]["params"])
        if not layout.continuous_dims:
            return state
        self.actor = Network(actor_network(self.network, space, 2 * layout.continuous_dims, renorm=False))
        actor = self.actor.initial_weights()
        state |= {"actor": actor, "actor_optimizer": initial_moments(actor["params"])}
        state["has_terminated"] = torch.zeros(())
        return state | temperature_state(self.initial_temperature)

    def hyperparameters(self, progress: float, updates: int) -> dict[str, float]:
        hyper = super().hyperparameters(progress, updates)
        if self.layout.discrete_sizes:
            hyper |= {"epsilon": self._epsilon(progress), "gap_gain": self.gap_gain, "imitation": self.imitation}
        if self.layout.continuous_dims:
            hyper["target_entropy"] = self.entropy_per_action * self.layout.continuous_dims
            hyper["is_pessimistic"] = float(progress < self.pessimistic_fraction or self.pessimistic_fraction == 1)
        return hyper | {"polyak": self.polyak, "shrink": self.shrink}

    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        layout, continuous, discrete = self.layout, None, None
        if layout.continuous_dims:
            continuous = soft_action(self.actor(state["actor"], observations), noise)
        if layout.discrete_sizes:
            scores = self.critics(state["critics"], observations, continuous).advantages.mean(1)
            discrete = greedy_discrete(layout, scores, masks)
            if noise:
                at_random = greedy_discrete(layout, noise.uniform(*scores.shape), masks)
                discrete = torch.where(noise.uniform(*discrete.shape) < hyper["epsilon"], at_random, discrete)
        return join_actions(layout, discrete, continuous)

    def update_cycle(self) -> Sequence[UpdateFunction]:
        if not self.layout.continuous_dims:
            return [self.update]
        return [self.update_critics] * (self.actor_every_updates - 1) + [self.update]

    def update(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        state, td_errors, metrics = self.update_critics(state, batch, noise, hyper)
        if not self.layout.continuous_dims:
            return state, td_errors, metrics

        def value_of(continuous: Tensor) -> Tensor:
            estimates = self.critics(state["critics"], batch.states, continuous)
            return self._agreed(self._best_values(estimates, estimates, batch.masks), state, hyper)

        temperature_lr = hyper["lr"] * _TEMPERATURE_LR_FACTOR
        improved, actor_metrics = improve_actor(self.actor, state, batch.states, value_of, noise, hyper, temperature_lr)
        return improved | {"actor": _shrunk(improved["actor"], hyper)}, td_errors, metrics | actor_metrics

    def update_critics(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        if self.layout.continuous_dims:
            state = state | {"has_terminated": torch.maximum(state["has_terminated"], batch.dones.float().amax())}
        critics = self.critics.trainable(state["critics"])
        discrete, continuous = split_actions(self.layout, batch.actions)
        estimates = critics(batch.states, continuous if self.layout.continuous_dims else None)
        values = factored_q(self.layout, estimates, discrete)
        targets = batch.rewards + batch.discounts * self._next_values(state, batch, noise, hyper)
        importance = batch.weights / batch.weights.sum()
        centre = critics.buffers["centre"].lerp((importance * targets).sum(), hyper["polyak"])
        if self.layout.discrete_sizes:
            # Advantage learning (Bellemare et al. 2016) widens each choice's gap to the best one.
            gaps = self._best_values(estimates, estimates, batch.masks) - values
            targets = targets - hyper["gap_gain"] * gaps.detach()
        errors = values - targets
        loss, side_loss = _losses(errors, estimates.log_spread, importance)
        if self.layout.discrete_sizes and self.imitation:
            # A few logged steps cannot rank the choices that they never made. So until the errors say otherwise, the
            # logged choice is taken for the best, as in DQfD (Hester et al. 2018).
            logged_gaps = (importance * batch.is_logged * gaps).sum()
            side_loss = side_loss + hyper["imitation"] * errors.detach().abs().mean() * logged_gaps
        weights, moments, norm = minimize(loss + side_loss, critics, state["critics_optimizer"], hyper)
        weights = _shrunk(weights, hyper) | {"buffers": weights["buffers"] | {"centre": centre}}
        target = blend(state["target_critics"], weights, hyper["polyak"])
        state = state | {"critics": weights, "critics_optimizer": moments, "target_critics": target}
        metrics = {"loss/critic": loss, "agent/q_mean": values.mean(), "agent/grad_norm": norm}
        if self.layout.discrete_sizes:
            metrics["agent/epsilon"] = hyper["epsilon"]
        return state, errors.abs().amax(1, keepdim=True), metrics

    def _epsilon(self, progress: float) -> float:
        if progress < self.explore_fraction:
            return self.explore_start + (self.explore_middle - self.explore_start) * progress / self.explore_fraction
        return self.explore_middle * (1 - progress) / (1 - self.explore_fraction or 1)

    def _next_values(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Tensor:
        continuous, bonus = None, None
        if self.layout.continuous_dims:
            continuous, bonus = actions_and_bonus(self.actor, state, batch.next_states, noise)
        judge = self.critics(state["target_critics"], batch.next_states, continuous)
        picker = self.critics(state["critics"], batch.next_states, continuous) if self.layout.discrete_sizes else judge
        values = self._agreed(self._best_values(judge, picker, batch.next_masks), state, hyper)
        return values if bonus is None else values + bonus

    def _agreed(self, values: Tensor, state: State, hyper: Hyper) -> Tensor:
        """One value from the critics': the lower at first, or once a termination has been seen, and else their mean.

        A hopeful value leads to a fall, or to a first habit that lasts. Otherwise the lower one only slows learning.
        """
        if not self.layout.continuous_dims:
            return values
        first, second = values.chunk(2, dim=1)
        is_pessimistic = hyper["is_pessimistic"] + state["has_terminated"] > 0
        return torch.minimum(first, second).where(is_pessimistic, (first + second) / 2)

    def _best_values(self, judge: Estimates, picker: Estimates, masks: Tensor | None) -> Tensor:
        if not self.layout.discrete_sizes:
            return judge.value
        return factored_q(self.layout, judge, greedy_discrete(self.layout, picker.advantages.detach().mean(1), masks))


def _losses(errors: Tensor, log_spread: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """The values' loss, and that of the spreads, which follow the size of the errors.

    Each squared error counts in inverse proportion to its spread (Seitzer et al. 2022), so that the large errors of
    states that a good policy avoids do not hide the small ones of states that it lives in.
    """
    spread, sizes = _FIRST_SPREAD * log_spread.detach().clamp(-20, 20).exp(), errors.detach().abs()
    weights = importance / (spread + _LEAST_SPREAD)
    loss = (weights / weights.sum(0) * errors.square()).sum() / 2
    # A bounded slope, so that one outlier cannot throw the layers that the values share.
    slopes = (spread - sizes - _LEAST_SPREAD / 10) / (spread + sizes + _LEAST_SPREAD / 10)
    return loss, _SPREAD_LOSS_WEIGHT * sizes.mean() * (importance * slopes * log_spread).sum()


def _shrunk(weights: Weights, hyper: Hyper) -> Weights:
    """Decoupled weight decay. A weight with no gradient would end up as a denormal number, which is slow."""
    return weights | {"params": hardshrink(weights["params"] * (1 - hyper["lr"] * hyper["shrink"]), 1e-15)}
