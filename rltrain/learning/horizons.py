"""Values over a long and a short horizon, and how much each of them counts."""

from dataclasses import replace

from torch import Tensor

from rltrain.learning.rules import recent_weights
from rltrain.learning.value_scale import ValueScale
from rltrain.specs.batch import TransitionBatch

# For a whole n-step return.
_SHORT_DISCOUNT = 0.9
_TERMINATION_STEP, _RARE_TERMINATIONS = 0.003, 1e-4
_CLEAR_DELAYED_EFFECT = 0.8


def with_short_horizon(batch: TransitionBatch, long_scale: ValueScale) -> TransitionBatch:
    """Returns differ in length and yet get one discount, so any constant is first taken out of the rewards."""
    rewards = long_scale.centred_rewards(batch, long_scale.centre)
    return replace(batch, rewards=rewards, discounts=batch.discounts.clamp(-_SHORT_DISCOUNT, _SHORT_DISCOUNT))


def recent_termination_rate(rate: Tensor, batch: TransitionBatch) -> Tensor:
    """A running mean of the recent steps' `dones`."""
    weights = recent_weights(batch)
    return rate.lerp((weights * batch.dones).sum() / weights.sum().clamp(min=1e-30), _TERMINATION_STEP)


def long_horizon_share(least: Tensor, termination_rate: Tensor, delayed_effects: Tensor) -> Tensor:
    """The long horizon counts fully wherever a short one would be myopic.

    That is while episodes still terminate, since a distant goal or failure then decides the score. It is also where an
    action's effect beyond the short horizon has a consistent sign, as that of an investment does. `delayed_effects` is
    the mean of that effect for each dimension, over a step as large as the policy's noise, in units of the temperature.
    Near 1, it would move the best action by about as much as that noise.
    """
    is_myopic = (2 * (delayed_effects.abs().amax() - _CLEAR_DELAYED_EFFECT)).clamp(0, 1)
    return 1 - (1 - least) * (1 - is_myopic) * (-termination_rate / _RARE_TERMINATIONS).exp()


def mix_horizons(parts: list[Tensor], slopes: list[Tensor], long_share: Tensor | None) -> tuple[Tensor, Tensor]:
    """Outputs or errors of a long and a short horizon, as those of their values' weighted mean; and that mean's slope.

    A mean of exponential discounts is a discount with a heavy tail (Fedus et al. 2019). It still counts the distant
    future, but lets in only that share of a long horizon's noise.
    """
    if long_share is None or len(parts) == 1:
        return parts[0], slopes[0]
    long, short = long_share * slopes[0], (1 - long_share) * slopes[1]
    return (long * parts[0] + short * parts[1]) / (long + short), long + short
