"""The loss of one value head whose outputs pass through a `ValueScale`."""

from typing import NamedTuple

from torch import Tensor

from rltrain.learning import rules
from rltrain.learning.agent import Hyper, Metrics, State
from rltrain.learning.distributions import split_actions
from rltrain.learning.value_scale import ValueScale, first_scale
from rltrain.networks.control_heads import FactoredQ
from rltrain.specs.actions import ActionLayout
from rltrain.specs.batch import TransitionBatch

# Statistics follow the learning rate, so that they stop moving when the networks do.
SCALE_LR_FACTOR = 5


class ValueFit(NamedTuple):
    surrogate: Tensor
    """Its gradient is that of the loss."""
    td_errors: Tensor
    slopes: Tensor
    scales: State
    metrics: Metrics


def fit_values(
    layout: ActionLayout,
    state: State,
    name: str,
    q: FactoredQ,
    next_outputs: Tensor,
    batch: TransitionBatch,
    hyper: Hyper,
    imitates: bool = False,
) -> ValueFit:
    """The head's scale is `state[name]`. All values here are relative to that scale's centre."""
    importance = batch.weights / batch.weights.sum()
    discrete_dims = 0 if layout.continuous_dims else len(layout.discrete_sizes)
    first = first_scale(batch, discrete_dims)
    scale, target_scale = (ValueScale(**state[key]).or_else(first) for key in (name, f"target_{name}"))

    # The values of the replayed actions, and their n-step targets.
    outputs = rules.factored_q(layout, q, split_actions(layout, batch.actions)[0], batch.masks)
    values, slopes = scale.values(outputs.detach())
    targets = scale.centred_rewards(batch, target_scale.centre) + batch.discounts * target_scale.values(next_outputs)[0]
    new_scale = scale.updated(targets, batch, hyper["polyak"], hyper["lr"] * SCALE_LR_FACTOR, discrete_dims)
    if layout.discrete_sizes:
        greedy_outputs = rules.double_q_value(layout, q, q, batch.masks)
        action_gaps = scale.values(greedy_outputs.detach())[0] - values
        targets = rules.advantage_learning(targets, action_gaps, hyper["gap_gain"])

    # The errors are those of the values, and not of the outputs, so that a value remains a mean.
    td_errors = (values - targets) / slopes
    loss, surrogate = rules.heteroscedastic_losses(outputs, td_errors, q.log_error_scale, importance)
    if layout.discrete_sizes and imitates:
        logged, gaps = importance * batch.is_logged, greedy_outputs - outputs
        surrogate = surrogate + rules.imitation_loss(gaps, logged, td_errors, hyper["imitation"])

    scales = {name: new_scale._asdict(), f"target_{name}": target_scale.towards(new_scale, hyper["polyak"])._asdict()}
    metrics = {"loss/critic": loss, "agent/q_mean": scale.centre + values.mean(), "agent/value_spread": scale.spread}
    return ValueFit(surrogate, td_errors, slopes, scales, metrics)
