import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces

import rltrain
from benchmarks.cliffwalk import PROPORTIONAL, updates_to_learn
from rltrain import PerConfig, ReplayBuffer, WeightNormalizer
from rltrain.replay import device as replay_ops
from rltrain.utils.errors import DivergedError


def add(buffer, count):
    for _ in range(count):
        buffer.add([[0]], [0], [0], [[0]], [False], [False])


def holding(priorities, capacity=None, **settings):
    per = PerConfig(**{"alpha": 1, "epsilon": 1e-12, "beta_0": 0.4, "beta_final": 0.4} | settings)
    buffer = ReplayBuffer(spaces.Box(0, 1, (1,)), spaces.Discrete(2), capacity or len(priorities), per)
    add(buffer, len(priorities))
    buffer.update_priorities(np.arange(len(priorities)), np.array(priorities))
    return buffer


def frequencies(buffer):
    return np.bincount(buffer.sample(100_000).indices) / 100_000


def total(buffer):
    return buffer.sampler.sums[0] if type(buffer) is rltrain.ReplayBuffer else buffer.state_views()["leaves"].sum()


def weights(buffer):
    batch = buffer.sample(5000)
    return [batch.weights[batch.indices == index][0].item() for index in batch.indices.unique()]


def test_probabilities_and_weights(every_replay):
    buffer = holding([1, -2, 3, 4], capacity=8, alpha=0.6)
    assert frequencies(buffer) == pytest.approx([0.1482, 0.2247, 0.2866, 0.3405], abs=0.005)
    assert weights(buffer) == pytest.approx([1, 0.8467, 0.7682, 0.7170], abs=1e-4)


def test_a_capacity_that_is_no_power_of_two(every_replay):
    assert frequencies(holding([1, 2, 7])) == pytest.approx([0.1, 0.2, 0.7], abs=0.005)


@pytest.mark.parametrize("capacity", [1, 16, 17, 257])
def test_the_last_slot_is_drawn_like_any_other(every_replay, capacity):
    assert frequencies(holding([1] * capacity)) == pytest.approx([1 / capacity] * capacity, rel=0.35)


def test_sums_do_not_drift(every_replay):
    buffer, random = holding([1] * 600, capacity=1000), np.random.default_rng(0)
    assert buffer.sample(50_000).indices.max() == 599
    for _ in range(300):
        buffer.update_priorities(random.integers(600, size=100), 10 ** random.uniform(-6, 6, 100))
    # So small that any rounding left over from the large ones would move evenly spaced draws off their slots.
    buffer.update_priorities(np.arange(600), np.full(600, 1e-9))
    buffer.sampler.random = SimpleNamespace(random=lambda out: np.divide(np.arange(600) + 0.5, 600, out=out))
    batch = buffer.sample(600)
    assert batch.indices.tolist() == list(range(600))
    assert (batch.weights == 1).all()


def test_extreme_draws_never_land_on_an_empty_slot():
    tree = holding([1e-9, 1e9, 0.1, 0.3] * 70, capacity=5000).sampler
    slots, tree.random = np.zeros(3, np.int64), SimpleNamespace(random=lambda out: out)
    tree.draw(np.array([0, np.nextafter(1, 0), 1]), slots, np.zeros((3, 1), np.float32))
    assert (tree.leaves[slots] > 0).all()
    leaves = torch.from_numpy(tree.leaves[:4900].reshape(70, 70))
    assert (leaves.view(-1)[replay_ops.draw(leaves, torch.tensor([0, np.nextafter(1, 0), 1]))] > 0).all()


@pytest.mark.parametrize("errors", [[5, 2], [2, 5]])
def test_the_larger_of_two_updates_wins(every_replay, errors):
    buffer = holding([1, 1, 1, 1])
    buffer.update_priorities([2, 2], errors)
    assert total(buffer) == pytest.approx(8)


def test_a_late_priority_for_an_overwritten_transition_is_dropped(every_replay):
    buffer = holding([1, 1, 1, 1])
    old = buffer.sample(32).indices
    add(buffer, 4)
    buffer.update_priorities(old, torch.full((32, 1), 100.0, requires_grad=True))
    add(buffer, 1)
    assert total(buffer) == pytest.approx(4)


def test_a_new_transition_gets_the_largest_priority_with_alpha_applied_once(every_replay):
    buffer = holding([9], capacity=4, alpha=0.5)
    add(buffer, 1)
    assert frequencies(buffer) == pytest.approx([0.5, 0.5], abs=0.005)


def test_alpha_zero_is_uniform(every_replay):
    buffer = holding([0, 2, 700], capacity=10, alpha=0)
    assert frequencies(buffer) == pytest.approx([1 / 3] * 3, abs=0.005)
    assert weights(buffer) == [1, 1, 1]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_error_is_refused_and_changes_nothing(every_replay, bad):
    buffer = holding([1, 2, 3])
    with pytest.raises(DivergedError, match="NaN or infinite"):
        buffer.update_priorities([0, 1], [50, bad])
    assert buffer.state_views()["leaves"][:3] == pytest.approx([1, 2, 3])


def test_the_two_normalizers(every_replay):
    assert weights(holding([1e-9, 1, 4], beta_0=1, beta_final=1, normalize="batch")) == pytest.approx([1, 0.25])
    assert weights(holding([1e-9, 1, 4], beta_0=1, beta_final=1)) == pytest.approx([1e-9, 0.25e-9], rel=0.01)


def test_beta_follows_priority_updates(every_replay):
    buffer, betas = holding([1], beta_final=1, n_opts_final=3), []
    for _ in range(4):
        betas.append(buffer.beta)
        buffer.update_priorities([0], [1])
    assert betas == pytest.approx([0.6, 0.8, 1, 1])


def test_beta_is_saved(every_replay):
    buffer, restored = (holding([1], beta_final=1, n_opts_final=3) for _ in range(2))
    buffer.update_priorities([0], [1])
    restored.load_state_dict(buffer.state_dict())
    assert restored.beta == pytest.approx(0.8)


def test_lap_has_a_floor_and_no_weights(every_replay):
    per = PerConfig(alpha=0.4, beta_0=0, beta_final=0)
    buffer = ReplayBuffer(spaces.Box(0, 1, (1,)), spaces.Discrete(2), 3, per, min_priority=1)
    add(buffer, 3)
    buffer.update_priorities([0, 1, 2], [0.01, 0.5, 32])
    assert frequencies(buffer) == pytest.approx([1 / 6, 1 / 6, 4 / 6], abs=0.005)
    assert weights(buffer) == [1, 1, 1]


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_a_relative_floor_raises_only_errors_that_stand_out(every_replay, unit):
    buffer = holding([unit * error for error in (0, 1, -2, 0, 1, 0, 0, -12)], relative_floor=2)
    assert frequencies(buffer) == pytest.approx([0.1] * 7 + [0.3], abs=0.01)


def test_per_config_is_frozen_comparable_and_survives_yaml():
    per = PerConfig(n_opts_final=1e6, normalize="Batch")
    assert per == PerConfig(**yaml.safe_load(yaml.safe_dump(per.to_dict()))) != PerConfig()
    assert per.normalize is WeightNormalizer.BATCH
    with pytest.raises(dataclasses.FrozenInstanceError):
        per.alpha = 1


@pytest.mark.parametrize(
    "bad", [{"alpha": -1}, {"beta_0": np.nan}, {"epsilon": 0}, {"n_opts_final": 0.5}, {"normalize": 1}]
)
def test_per_config_names_a_bad_value(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        PerConfig(**bad)


def test_blind_cliffwalk_gains_grow_with_the_chain():
    def gain(length):
        uniform, prioritized = (
            np.median([updates_to_learn(length, per, seed) for seed in range(3)]) for per in (None, PROPORTIONAL)
        )
        return uniform / prioritized

    assert gain(8) > max(4, 1.5 * gain(3))


def test_the_exponent_of_a_live_buffer_cannot_change():
    buffer = ReplayBuffer(spaces.Discrete(2), spaces.Discrete(2), 4, PerConfig(alpha=0.5))
    with pytest.raises(AttributeError, match="per cannot change"):
        buffer.per = PerConfig(alpha=1)
    assert buffer.per.alpha == 0.5
