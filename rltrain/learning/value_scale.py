"""Maps a critic's output x to a value: centre + spread * sinh(x + x^3 / 4), as pure functions of tensors.

The map is linear near the best values and logarithmic far from them, so one network resolves both a small error in
control and a penalty a million times as large. Centre and spread follow the targets, whatever their offset and units.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rltrain.learning.rules import recent_weights
from rltrain.specs.batch import TransitionBatch

_LARGEST_OUTPUT = 4.5
# Targets above the centre pull nine times as hard as those below, which puts it near their 90th percentile.
_UPWARD_BIAS = 0.8
# A fifth of the targets lie within an eighth of a spread of the centre. Where values are spread evenly the map is
# then nearly linear, and where a good policy's values crowd together it magnifies those.
_CORE_SHARE, _CORE_WIDTH = 0.2, 1 / 8
# Discrete actions need less resolution, and their advantages add up only where the map is linear. Their spread is
# this many times as wide, up to the scale of the normalised returns, unless a penalty of this many spreads sets that.
_WIDENING, _WIDENING_OF_SUMS, _HUGE_PENALTY = 16, 128, 100
_MOST_SPREADS_ABOVE = 4
_FAR_SHARE, _FAR_SPREADS = 0.1, 5
_INITIAL_SPREAD, _LEAST_SPREAD = 0.1, 1e-8
_MEDIAN_ROWS = 32


class ValueScale(NamedTuple):
    centre: Tensor
    spread: Tensor
    """It is 0 until the first update."""

    def values(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Values relative to the centre, and their slopes. The cubic term keeps the outputs of huge penalties small."""
        outputs = outputs.clamp(-_LARGEST_OUTPUT, _LARGEST_OUTPUT)
        rising = (outputs + outputs * outputs.square() / 4).exp()
        slopes = (rising + 1 / rising) / 2 * (1 + 3 / 4 * outputs.square())
        return self.spread * (rising - 1 / rising) / 2, self.spread * slopes

    def or_else(self, other: "ValueScale") -> "ValueScale":
        return ValueScale(*(own.where(self.spread > 0, given) for own, given in zip(self, other, strict=True)))

    def towards(self, other: "ValueScale", rate: Tensor) -> "ValueScale":
        return ValueScale(*(own.lerp(given, rate) for own, given in zip(self, other, strict=True)))

    def centred_rewards(self, batch: TransitionBatch, next_centre: Tensor) -> Tensor:
        """The rewards of a Bellman equation whose values are relative to their centres, which keeps float32's precision."""
        return batch.rewards - self.centre * (1 - batch.discounts) + batch.discounts * (next_centre - self.centre)

    def updated(
        self,
        targets: Tensor,
        batch: TransitionBatch,
        centre_rate: Tensor,
        spread_rate: Tensor,
        discrete_dims: int = 0,
    ) -> "ValueScale":
        """A step of stochastic approximation, on `targets` relative to the centre. No outlier can make it a large one.

        `discrete_dims` is 0 if any dimension is continuous.
        """
        importance, unit = batch.weights / batch.weights.sum(), self.spread * _CORE_WIDTH
        core = unit
        if discrete_dims:
            has_huge_penalties = targets.amin() < -_HUGE_PENALTY * self.spread
            core = unit.where(has_huge_penalties | (self.spread > 1), unit / _widening(discrete_dims))
        deviations = (targets / (2 * unit)).clamp(-1, 1)
        shift = 2 * unit * (importance * deviations * (1 + _UPWARD_BIAS * deviations.sign())).sum()
        growth = (1 - (importance * (targets.abs() < core)).sum() / _CORE_SHARE).clamp(min=-1)
        if not discrete_dims:
            # Far states that the present policy still visits often, as in a swing-up, need resolution too.
            recent = recent_weights(batch)
            far = (recent * (targets.abs() > _FAR_SPREADS * self.spread)).sum() / recent.sum().clamp(min=1e-30)
            growth = growth.maximum((far / targets.shape[1] / _FAR_SHARE - 1).clamp(max=1))
        # Rare high values, as near a goal, are the ones to reach, so they must not be compressed as penalties are.
        growth = growth.where(targets.amax() < _MOST_SPREADS_ABOVE * self.spread, 3.0)
        # Under a sparse reward most targets are equal, so the typical difference between two rewards is a floor.
        log_gaps, is_gap = self.reward_gaps(batch)
        to_floor = (is_gap * (log_gaps - self.spread.log()).clamp(-1, 1)).sum() / is_gap.sum().clamp(min=1)
        spread = self.spread * (spread_rate * torch.maximum(growth, to_floor)).exp()
        return ValueScale(self.centre + centre_rate * shift, spread.clamp(min=_LEAST_SPREAD))

    def reward_gaps(self, batch: TransitionBatch) -> tuple[Tensor, Tensor]:
        """The log of the difference between neighbouring rewards, or 0 where it is mere rounding; and where it is not."""
        rewards = self.centred_rewards(batch, self.centre)
        gaps = (rewards - torch.cat([rewards[1:], rewards[:1]])).abs()
        is_gap = gaps > 1e-6 * (batch.rewards.abs() + self.centre.abs())
        return gaps.where(is_gap, 1.0).log(), is_gap


def initial_scale() -> dict[str, Tensor]:
    return ValueScale(torch.zeros(()), torch.zeros(()))._asdict()


def first_scale(batch: TransitionBatch, discrete_dims: int = 0) -> ValueScale:
    """The centre starts at the value of earning the median reward for ever.

    Bootstrapping alone would take thousands of updates to add up a large constant in the reward.
    """
    perpetual = (batch.rewards / (1 - batch.discounts).clamp(min=1e-3))[:_MEDIAN_ROWS]
    ranks = (perpetual > perpetual.T).float().sum(1, keepdim=True)
    median = perpetual.where(ranks <= len(ranks) / 2, -torch.inf).amax()
    # The median moves towards 0 by the mean deviation, so that only a constant which stands out of the noise counts.
    median = median.sign() * (median.abs() - (perpetual - median).abs().mean()).clamp(min=0)
    log_gaps, is_gap = ValueScale(median, median).reward_gaps(batch)
    typical_gap = (log_gaps.sum() / is_gap.sum().clamp(min=1)).exp()
    spread = typical_gap.where(is_gap.any(), _INITIAL_SPREAD)
    # A spread that had to grow would rescale all values during the first updates, when epsilon is still high.
    return ValueScale(median, spread.maximum((spread * _widening(discrete_dims)).clamp(max=1)))


def _widening(discrete_dims: int) -> int:
    return (1, _WIDENING, _WIDENING_OF_SUMS)[min(discrete_dims, 2)]
