"""The map from a critic's output to a value, and how its centre and spread follow the targets."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import tensor

from rltrain.learning.value_scale import ValueScale, first_scale

UNIT = ValueScale(tensor(0.0), tensor(1.0))


def column(values):
    return tensor(values).float()[:, None]


def batch_of(rewards, discount=0.5):
    ones = torch.ones(len(rewards), 1)
    return SimpleNamespace(
        indices=torch.zeros(len(rewards)), rewards=column(rewards), discounts=discount * ones, weights=ones
    )


def after(targets, rewards=None):
    """The unit scale's centre and log spread after a step at rates of 1."""
    centre, spread = UNIT.updated(column(targets), batch_of(rewards or [0] * len(targets)), tensor(1.0), tensor(1.0))
    return centre.item(), spread.log().item()


def test_values_are_linear_near_the_centre_and_finite_far_from_it_and_come_with_their_slopes():
    outputs = tensor([0.01, -2, -1e6], requires_grad=True)
    values, slopes = ValueScale(tensor(7.0), tensor(3.0)).values(outputs)
    assert values[:2].tolist() == pytest.approx([0.03, -3 * math.sinh(4)], rel=1e-4)
    assert slopes[:2].tolist() == pytest.approx(torch.autograd.grad(values.sum(), outputs)[0][:2].tolist())
    assert -1e20 < values[2] < -1e9


def test_centred_rewards_keep_the_bellman_equation():
    # A reward of 1 and half of a next value of 30 make 16, which is 6 above the centre.
    assert ValueScale(tensor(10.0), tensor(1.0)).centred_rewards(batch_of([1]), tensor(30.0)).item() == 6


@pytest.mark.parametrize(
    ("rewards", "centre", "spread"),
    [([1000, 1002] * 2, 2002, 2), ([-1, 1] * 2, 0, 2), ([5] * 4, 10, 0.1), ([0] * 4, 0, 0.1)],
    ids=["an offset", "noise alone", "a constant", "no reward"],
)
def test_the_first_centre_holds_an_offset_and_the_first_spread_is_the_gap_between_rewards(rewards, centre, spread):
    assert [part.item() for part in first_scale(batch_of(rewards))] == pytest.approx([centre, spread])


def test_a_huge_penalty_moves_the_scale_no_more_than_a_modest_one():
    assert after([0] * 19 + [-1e9]) == after([0] * 19 + [-1]) == pytest.approx((-0.25 * 0.2 / 20, 0))


def test_the_spread_shrinks_around_crowded_values_but_not_below_the_gaps_between_rewards():
    crowded = [0] * 4
    assert [after(crowded, [0, gap] * 2)[1] for gap in (0.01, 1, 100)] == pytest.approx([-1, 0, 1])
    assert after(crowded)[1] == 0


def test_the_spread_grows_for_scattered_values_and_faster_for_a_rare_high_one():
    assert [after([-9, -5, -1, 1])[1], after([0, 0, 0, 5])[1]] == pytest.approx([1, 3])


def test_the_spread_grows_if_over_a_tenth_of_the_recent_targets_lie_far_away():
    rewards = [0, 0.01] * 10
    assert [after([0] * (20 - far) + [-9] * far, rewards)[1] for far in (1, 3)] == pytest.approx([-0.5, 0.5])
