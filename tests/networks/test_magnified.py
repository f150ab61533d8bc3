"""The extra inputs of `auto`'s networks, and the pruning of useless ones."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import tensor

from rltrain import Encoder
from rltrain.learning.relevance import InputLayers
from rltrain.networks.control_heads import FactoredCritics
from rltrain.networks.functional import Network
from rltrain.networks.magnified import ActionRange, Components
from rltrain.networks.noise import Noise
from rltrain.networks.outliers import WILD
from rltrain.specs.actions import ActionLayout

ONE_HOT = spaces.Box(0, 1, (3,))


class Own(Encoder):
    pass


def measurements(size):
    return spaces.Box(-np.inf, np.inf, (size,))


def test_only_the_built_in_encoder_gets_components_and_only_of_a_few_measurements():
    mixed = spaces.Tuple([measurements(2), ONE_HOT, measurements(4)])
    cases = [(Encoder, mixed), (Own, mixed), (Encoder, ONE_HOT), (Encoder, measurements(500))]
    assert [Components(encoder, space, is_wanted=True).size for encoder, space in cases] == [6, 0, 0, 0]


def test_a_wild_reading_becomes_its_regression_on_the_others_and_leaves_its_sign():
    components = Components(Encoder, spaces.Tuple([measurements(1), ONE_HOT, measurements(1)]), is_wanted=True)
    # About the centre, the components are 2a - b and b. So the likeliest a is b / 2.
    statistics = {"centre": tensor([10.0, 1]), "unmixing": tensor([[2.0, 0], [-1, 1]])}
    inputs = components(statistics, (tensor([[-WILD], [10]]), torch.eye(3)[:2], tensor([[5.0], [5]])))
    assert [part.tolist() for part in inputs.observations] == [[[12], [10]], [[1, 0, 0], [0, 1, 0]], [[5], [5]]]
    expected = [[0, math.log(5), -1, 0], [-math.log(5), math.log(5), 0, 0]]
    assert inputs.extra[0].numpy() == pytest.approx(np.array(expected))


def test_components_magnify_the_small_error_between_a_level_and_its_set_point():
    components, random = Components(Encoder, measurements(2), is_wanted=True), torch.Generator().manual_seed(0)
    statistics = components.initial()
    for _ in range(300):
        set_point, error = torch.randn(2, 64, generator=random)
        statistics = components.updated(statistics, torch.stack([set_point + error / 50, set_point], 1), tensor(0.05))
    # One deviation of the error is then about as large as one of the set point.
    sizes = (tensor([[1 / 50, 0], [1, 1]]) @ statistics["unmixing"]).norm(dim=1)
    assert sizes.tolist() == pytest.approx([1, 1], abs=0.4)


def test_the_action_range_closes_in_on_the_actors_actions():
    actions, found = tensor([[-0.99], [-0.97]]), ActionRange(tensor([0.0]), tensor([0.5]))
    for _ in range(400):
        found = found.updated(actions, tensor(0.1))
    assert (found.centre.item(), found.spread.item()) == pytest.approx((-0.98, 0.01), abs=1e-3)
    assert found.magnified(actions)[:, 0].tolist() == pytest.approx([-math.log(2), math.log(2)], abs=0.05)


def test_wide_noise_replaces_each_dimension_on_its_own_and_stays_within_the_bounds():
    noise = Noise({"normal": tensor([1.0, 1, 9]), "uniform": tensor([0.1, 0.9, 0.1])})
    found = ActionRange(torch.full((3,), 0.25), torch.full((3,), 0.125))
    assert found.sometimes_in_place_of(torch.zeros(1, 3), noise, tensor(0.3)).tolist() == [[0.5, 0, 1]]


def pruned_columns(space, columns):
    """A critic's first layer after one step. It reads `space`, an action and its magnified copy, and two components."""
    critics = Network(FactoredCritics(lambda s: Encoder(s, hidden=[4]), space, ActionLayout((), 1), 1, True, 3))
    weights, name = critics.initial_weights(), "critics.0.layers.0.weight"
    critics.unflatten(weights["params"])[name][:] = tensor(columns)
    pruned = InputLayers(critics, space, actions=2, components=2).pruned(weights, lr=tensor(0.1))
    return critics.unflatten(pruned["params"])[name][0].tolist()


def test_weak_inputs_are_pruned_and_strong_ones_and_actions_are_not():
    # A full step is 0.015. It falls to 0 at half the weight of the largest input of the same kind.
    found = pruned_columns(measurements(48), [2, -1, -0.5, *[0.01] * 45, 0.001, 0.001, 0.1, 0.025])
    assert found == pytest.approx([2, -1, -0.4925, *[0] * 45, 0.001, 0.001, 0.1, 0.0175])


def test_categories_are_not_pruned():
    columns = [2, 0.001, 0.001, 1, 1, 1, 1]
    assert pruned_columns(ONE_HOT, columns) == pytest.approx(columns)
