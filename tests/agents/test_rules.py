"""The rules of `auto`, and of its defaults, as functions."""

import math
from types import SimpleNamespace

import pytest
import torch
from gymnasium import spaces
from torch import tensor

from rltrain.agents import auto_defaults
from rltrain.learning import horizons, rules
from rltrain.networks.control_heads import FactoredQ
from rltrain.networks.noise import Noise
from rltrain.specs.actions import ActionLayout
from rltrain.specs.spaces import EnvSpec

TWO_DIMS = ActionLayout((2, 3), 0)


def q_of(value, *advantages):
    """One critic's estimate of one state."""
    return FactoredQ(tensor([[value]]), tensor([[0.0]]), tensor([[advantages]]).float())


def spec_of(actions, seats=1):
    return EnvSpec(
        spaces.Box(-5, 5, (3,)), spaces.Box(-1, 1, (actions,)) if isinstance(actions, int) else actions, seats
    )


def test_a_factored_value_adds_the_mean_of_centred_advantages_and_ignores_their_offset():
    for q in (q_of(1.0, -2, 2, 3, 0, -3), q_of(1.0, 8, 12, 4, 1, -2)):
        assert rules.factored_q(TWO_DIMS, q, tensor([[1, 0]])).item() == 1 + (2 + 3) / 2


def test_double_q_selects_with_one_critic_among_legal_actions_and_evaluates_with_the_other():
    q, selector = q_of(0.0, 1, -1, 6, -2, -4), q_of(0.0, 0, 1, 0, 1, 2)
    assert rules.double_q_value(TWO_DIMS, q, selector, None).item() == (-1 - 4) / 2
    assert rules.double_q_value(TWO_DIMS, q, selector, tensor([[1, 0, 1, 1, 0]]).bool()).item() == (1 - 2) / 2


def test_clipped_double_q_is_the_minimum_or_the_mean():
    values = tensor([[1.0, 3], [8, 2]])
    assert [rules.clipped_double_q(values, tensor(flag))[:, 0].tolist() for flag in (True, False)] == [[1, 2], [2, 5]]


def test_each_discrete_dimension_explores_on_its_own_and_only_among_legal_values():
    q, masks = q_of(0.0, 1, 0, 1, 0, 0), tensor([[1, 1, 1, 1, 0]]).bool()
    # Five random scores, and then a coin for each dimension.
    noise = Noise({"uniform": tensor([0.1, 0.9, 0.1, 0.5, 0.9, 0.8, 0.2])})
    assert rules.epsilon_greedy(TWO_DIMS, q, masks, noise, tensor(0.5)).tolist() == [[0, 1]]
    assert rules.epsilon_greedy(TWO_DIMS, q, masks, None, tensor(1.0)).tolist() == [[0, 0]]


def test_advantage_learning_lowers_all_targets_but_the_greedy_actions():
    targets = rules.advantage_learning(tensor([5.0, 5]), tensor([0.0, 4], requires_grad=True), tensor(0.5))
    assert (targets.tolist(), targets.requires_grad) == ([5, 3], False)


def test_an_error_counts_for_less_where_large_ones_are_expected_and_the_scale_follows_the_errors():
    # With the floor, the predicted scales are 0.1 and 0.4, so the weights are 0.8 and 0.2.
    outputs, log_scale = torch.zeros(2, 1, requires_grad=True), tensor([[0.099], [0.399]]).log().requires_grad_()
    loss, surrogate = rules.heteroscedastic_losses(outputs, tensor([[0.3], [0.2]]), log_scale, torch.full((2, 1), 0.5))
    assert loss.item() == pytest.approx((0.8 * 0.3**2 + 0.2 * 0.2**2) / 2)
    by_outputs, by_scale = torch.autograd.grad(surrogate, [outputs, log_scale])
    assert by_outputs[:, 0].tolist() == pytest.approx([0.8 * 0.3, 0.2 * 0.2])
    assert by_scale[:, 0].sign().tolist() == [-1, 1]


def test_imitation_weighs_only_logged_rows_and_fades_with_the_td_errors():
    gaps, logged = tensor([2.0, 9]), tensor([0.5, 0])
    losses = [
        rules.imitation_loss(gaps, logged, size * tensor([1.0, -3]), tensor(0.25)).item() for size in (9, 0.25, 0)
    ]
    assert losses == [0.25, 0.25 * 0.5, 0]


def test_weight_decay_takes_tiny_weights_to_exactly_zero():
    assert rules.weight_decay({"params": tensor([2, 1.1e-15])}, tensor(0.25))["params"].tolist() == [1.5, 0]


@pytest.mark.parametrize("dims", [0, 1, 2, 6])
def test_a_longer_run_makes_as_many_updates_until_the_replay_ratio_meets_its_bounds(dims):
    budgets = [2**power for power in range(10, 25)]
    ratios = [auto_defaults.updates_per_step(steps, dims) for steps in budgets]
    assert ratios == sorted(ratios, reverse=True)
    assert ratios[0] == 4 * ratios[-1] <= 1
    between = {ratio * steps for ratio, steps in zip(ratios, budgets, strict=True) if ratios[-1] < ratio < ratios[0]}
    assert len(between) == 1


def test_replay_forgets_the_start_of_a_run_and_fits_in_memory():
    assert 50_000 < auto_defaults.replay_capacity(100_000, observation_bytes=16) < 100_000
    assert auto_defaults.replay_capacity(10**7, observation_bytes=10**6) * 10**6 <= 4 * 10**9


def test_returns_have_one_step_wherever_most_steps_explore():
    noisy = [spec_of(spaces.MultiDiscrete([2, 2])), spec_of(spaces.Discrete(9), seats=2)]
    assert {auto_defaults.n_step(spec) for spec in (*noisy, spec_of(1), spec_of(6))} == {1}
    assert auto_defaults.n_step(spec_of(spaces.Discrete(9))) == 2


def test_every_key_gets_a_default_and_data_keeps_the_learner_imitating_and_pessimistic():
    online, with_data = (auto_defaults.settings_for(spec_of(6), 10**5, has_data) for has_data in (False, True))
    assert online.keys() == with_data.keys() == set(auto_defaults.KEYS)
    assert online["agent.pessimistic_fraction"] < with_data["agent.pessimistic_fraction"] == 1
    assert online["agent.imitation"] == 0 < with_data["agent.imitation"]


def test_a_batch_with_a_huge_error_is_scaled_down_whole_so_that_the_error_keeps_its_weight():
    outputs, errors = torch.zeros(2, 1, requires_grad=True), tensor([[1.0], [-700]])
    _, surrogate = rules.heteroscedastic_losses(outputs, errors, torch.zeros(2, 1), torch.full((2, 1), 0.5))
    (gradients,) = torch.autograd.grad(surrogate, outputs)
    assert gradients[:, 0].tolist() == pytest.approx([0.5**0.5 / 700, -(0.5**0.5)], rel=1e-4)


def test_horizons_mix_as_their_values_do():
    # In the values' units the errors are 4 * 2 and 1 * -4, and a quarter and three quarters of them add up to -1.
    mixed, slope = horizons.mix_horizons([tensor(2.0), tensor(-4.0)], [tensor(4.0), tensor(1.0)], tensor(0.25))
    assert (slope.item(), (mixed * slope).item()) == pytest.approx((1.75, -1))


def test_the_long_horizon_counts_fully_while_the_newest_episodes_terminate():
    def share(dones, indices=(0, 70, 80, 100)):
        batch = SimpleNamespace(indices=tensor(indices), weights=torch.ones(4, 1), dones=tensor(dones)[:, None])
        rate = horizons.recent_termination_rate(tensor(0.0), batch)
        return horizons.long_horizon_share(tensor(0.3), rate, torch.zeros(1)).item()

    assert [share([True, True, False, False]), share([False, False, True, False])] == pytest.approx([0.3, 1])
    assert share([True, False, False, False], indices=(-9, -5, -3, -2)) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("effects", "share"), [([0.7, -0.7], 0.3), ([0.0, -1.05], 0.65), ([1.3, 0.0], 1)])
def test_the_long_horizon_counts_for_more_as_any_action_shows_a_delayed_effect(effects, share):
    assert horizons.long_horizon_share(tensor(0.3), tensor(0.0), tensor(effects)).item() == pytest.approx(share)


@pytest.mark.parametrize(
    ("error", "entropy", "excess"),
    [(0.09, -5, 0), (0.99, -5, -math.log(10)), (0, -5, math.log(10)), (0.99, 1, 2), (0, -12, -2)],
    ids=["settled", "large errors", "the floor", "too much entropy", "too little entropy"],
)
def test_the_temperature_follows_the_td_errors_within_the_bounds_on_entropy(error, entropy, excess):
    """It settles at a tenth of the error, plus 0.001."""
    found = rules.excess_temperature(*map(tensor, (math.log(0.01), [float(error)], float(entropy), -10.0, -1.0)))
    assert found.item() == pytest.approx(excess, abs=1e-5)


def test_a_state_is_hotter_where_the_critics_predict_a_larger_error():
    errors = tensor([[0.1, 0.1], [0.1, 1.6], [1.6, 1.6]])
    found = rules.relative_temperatures(errors.log(), tensor([[1.0], [1.0], [1.0]]))
    assert found[:, 0].tolist() == pytest.approx([1 / 4, 1, 4], rel=0.01)
    # A state's weight scales its whole loss, and so leaves its balance of value and entropy as it is.
    found = rules.relative_temperatures(errors[:1].log().expand(2, 2), tensor([[0.5], [2.0]]))
    assert found[:, 0].tolist() == pytest.approx([0.5, 2])
