"""Implicit Q-learning (Kostrikov et al. 2022), which values no action that its data does not show."""

from dataclasses import dataclass

from torch import Tensor

from rltrain.agents.bc import BC
from rltrain.learning.adam import initial_moments, minimize
from rltrain.learning.agent import Hyper, State, Update
from rltrain.learning.distributions import factored_q, split_actions
from rltrain.learning.losses import expectile_loss, weighted_mean
from rltrain.networks.control_heads import actor_network
from rltrain.networks.factored import OUTPUT_GAIN, FactoredCritics
from rltrain.networks.functional import Network, blend
from rltrain.networks.noise import Noise
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.settings import NonNegative, Rate

_LARGEST_WEIGHT, _SHARPEST = 100.0, 10.0


@dataclass(kw_only=True, eq=False)
class IQL(BC):
    learns_from_rewards = True

    expectile: Rate
    beta: NonNegative
    target_rate: Rate

    def build(self) -> State:
        state = super().build()
        self.critics = Network(FactoredCritics(self.network, self.observation_space, self.layout, count=2))
        self.value = Network(actor_network(self.network, self.observation_space, 1, renorm=False))
        own = {"critics": self.critics.initial_weights(), "value": self.value.initial_weights()}
        moments = {f"{name}_optimizer": initial_moments(weights["params"]) for name, weights in own.items()}
        return state | own | moments | {"target_critics": self.critics.initial_weights()}

    def hyperparameters(self, progress: float, updates: int) -> dict[str, float]:
        own = {name: getattr(self, name) for name in ("expectile", "beta", "target_rate")}
        return super().hyperparameters(progress, updates) | own

    def update(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        discrete, continuous = split_actions(self.layout, batch.actions)
        inputs = batch.states, continuous if self.layout.continuous_dims else None
        critics, value = self.critics.trainable(state["critics"]), self.value.trainable(state["value"])

        judged = factored_q(self.layout, self.critics(state["target_critics"], *inputs), discrete)
        advantages = judged.amin(1, keepdim=True) - _state_values(value(batch.states), state)
        value_loss = weighted_mean(expectile_loss(advantages, hyper["expectile"]), batch.weights)
        value_weights, value_moments, _ = minimize(value_loss, value, state["value_optimizer"], hyper)

        targets = batch.rewards + batch.discounts * _state_values(self.value(state["value"], batch.next_states), state)
        values = factored_q(self.layout, critics(*inputs), discrete)
        critic_loss = weighted_mean((values - targets).square(), batch.weights)
        weights, moments, norm = minimize(critic_loss, critics, state["critics_optimizer"], hyper)
        weights["buffers"]["centre"] = critics.buffers["centre"].lerp(targets.mean(), hyper["target_rate"])

        sharpness = _sharpness(advantages.detach(), judged[:, :1] - judged[:, 1:])
        standardised = advantages.detach() / _size(advantages.detach())
        emphasis = (hyper["beta"] * sharpness * standardised).exp().clamp(max=_LARGEST_WEIGHT)
        state, _, metrics = self.imitate(state, batch, batch.weights * emphasis / emphasis.mean(), hyper)

        state |= {
            "critics": weights,
            "critics_optimizer": moments,
            "value": value_weights,
            "value_optimizer": value_moments,
        }
        state["target_critics"] = blend(state["target_critics"], weights, hyper["target_rate"])
        metrics |= {"loss/critic": critic_loss, "loss/value": value_loss, "agent/q_mean": values.mean()}
        metrics["agent/sharpness"] = sharpness
        return state, (values - targets).abs().amax(1, keepdim=True), metrics | {"agent/grad_norm": norm}


def _sharpness(advantages: Tensor, disagreements: Tensor) -> Tensor:
    """How far the advantages stand out from the critics' own noise. Following noise only thins out the data."""
    return (_size(advantages) / _size(disagreements)).clamp(max=_SHARPEST)


def _size(values: Tensor) -> Tensor:
    return values.square().mean().sqrt() + 1e-12


def _state_values(output: Tensor, state: State) -> Tensor:
    """Offsets from the same centre as the critics' are, and on their scale."""
    centre: Tensor = state["target_critics"]["buffers"]["centre"]
    return centre + OUTPUT_GAIN * output
