"""Implicit Q-learning (Kostrikov et al. 2022), which evaluates only the actions in its data."""

from dataclasses import dataclass

from torch import Tensor

from rltrain.agents.bc import BC
from rltrain.learning.agent import Hyper, State, Update
from rltrain.learning.distributions import split_actions
from rltrain.learning.losses import expectile_loss, weighted_mean
from rltrain.learning.optimizers import initial_state, optimize
from rltrain.learning.rules import factored_q
from rltrain.networks.control_heads import OUTPUT_GAIN, FactoredCritics, actor_network
from rltrain.networks.functional import Network, blend
from rltrain.networks.noise import Noise
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.settings import NonNegative, Rate

_LARGEST_WEIGHT, _LARGEST_INVERSE_TEMPERATURE = 100.0, 10.0


@dataclass(kw_only=True, eq=False)
class IQL(BC):
    learns_from_rewards = True
    traced_settings = ("expectile", "beta", "target_rate")
    # An expert's actions may depend on history that its returns do not, and random play the other way round.
    memory_losses = ("actor", "critics")

    expectile: Rate
    beta: NonNegative
    target_rate: Rate

    def build(self) -> State:
        state = super().build()
        self.critics = Network(FactoredCritics(self.network, self.observation_space, self.layout, count=2))
        self.value = Network(actor_network(self.network, self.observation_space, 1))
        state |= initial_state(critics=self.critics, value=self.value)
        return state | {"target_critics": self.critics.initial_weights()}

    def update(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        discrete, continuous = split_actions(self.layout, batch.actions)
        inputs = batch.states, continuous if self.layout.continuous_dims else None
        critics, value = self.critics.trainable(state["critics"]), self.value.trainable(state["value"])

        # V is an upper expectile of the target critics' values.
        q_target = factored_q(self.layout, self.critics(state["target_critics"], *inputs), discrete)
        advantages = q_target.amin(1, keepdim=True) - _state_values(value(batch.states), state)
        value_loss = weighted_mean(expectile_loss(advantages, hyper["expectile"]), batch.weights)
        new, _ = optimize("value", value_loss, value, state, hyper)

        # Q bootstraps from V, so it needs no action in the next state.
        targets = batch.rewards + batch.discounts * _state_values(self.value(state["value"], batch.next_states), state)
        values = factored_q(self.layout, critics(*inputs), discrete)
        critic_loss = weighted_mean((values - targets).square(), batch.weights)
        new, norm = optimize("critics", critic_loss, critics, new, hyper)
        new["critics"]["buffers"]["centre"] = critics.buffers["centre"].lerp(targets.mean(), hyper["target_rate"])

        # The policy is extracted by advantage-weighted regression (Peng et al. 2019).
        advantages, disagreements = advantages.detach(), (q_target[:, :1] - q_target[:, 1:]).detach()
        factor = inverse_temperature(advantages, disagreements)
        weights = (hyper["beta"] * factor * (advantages / _rms(advantages))).exp().clamp(max=_LARGEST_WEIGHT)
        new, _, metrics = self.imitate(new, batch, batch.weights * weights / weights.mean(), hyper)

        new["target_critics"] = blend(state["target_critics"], new["critics"], hyper["target_rate"])
        metrics |= {"loss/critic": critic_loss, "loss/value": value_loss, "agent/q_mean": values.mean()}
        metrics |= {"agent/sharpness": factor, "agent/grad_norm": norm}
        return new, (values - targets).abs().amax(1, keepdim=True), metrics


def inverse_temperature(advantages: Tensor, disagreements: Tensor) -> Tensor:
    """The advantages' signal-to-noise ratio. Weighting by noise would only reduce the effective size of the data."""
    return (_rms(advantages) / _rms(disagreements)).clamp(max=_LARGEST_INVERSE_TEMPERATURE)


def _rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt() + 1e-12


def _state_values(output: Tensor, state: State) -> Tensor:
    """V has the same centre and scale as the critics."""
    centre: Tensor = state["target_critics"]["buffers"]["centre"]
    return centre + OUTPUT_GAIN * output
