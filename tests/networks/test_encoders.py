import types

import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from support import small_model
from torch import nn

from rltrain.networks.control_heads import FactoredCritics, PolicyAndValue, TwinCritics, actor_network
from rltrain.networks.encoders import Encoder, building, can_be_split, in_bf16
from rltrain.networks.inputs import ImageSpace
from rltrain.networks.value_heads import QNetwork
from rltrain.specs.actions import ActionLayout
from rltrain.utils.errors import SettingError


@pytest.mark.parametrize(
    ("space", "chosen", "expected"),
    [
        (toys.Toy.observation_space, None, nn.Tanh),
        (toys.Toy.observation_space, "relu", nn.ReLU),
        (ImageSpace(0, 1, (3, 8, 8)), None, nn.ReLU),
    ],
)
def test_ppo_takes_tanh_unless_it_has_images_or_is_told_otherwise(space, chosen, expected):
    network = PolicyAndValue(
        lambda space: Encoder(space, hidden=[4], activation=chosen), space, ActionLayout((2,), 0), 0.0
    )
    assert {type(encoder.dense[-1]) for encoder in network.encoders} == {expected}


def unread_pixels(kind, height, width):
    """With positive weights no ReLU is ever off, so each pixel that the layers reach changes the sum."""
    body = Encoder(ImageSpace(0, 1, (1, height, width)), kind, hidden=[]).body.double()
    for tensor in body.parameters():
        nn.init.constant_(tensor, 0.1)
    edges = [(row, width // 2) for row in range(height)] + [(height // 2, column) for column in range(width)]
    images = torch.zeros(1 + len(edges), 1, height, width, dtype=torch.float64)
    for image, pixel in zip(images[1:], edges, strict=True):
        image[0][pixel] = 1e6
    with torch.no_grad():
        sums = body(images).sum(1)
    return int((sums[1:] <= sums[0] * (1 + 1e-9)).sum())


@pytest.mark.parametrize(
    ("kind", "height", "width"),
    [
        *(("auto", side, 79 - side) for side in range(36, 44)),
        ("nature", 64, 36),
        ("auto", 35, 6),
        ("minatar", 7, 10),
        ("impala", 6, 7),
        ("impala", 18, 9),
    ],
)
def test_every_row_and_column_of_an_image_is_read(kind, height, width):
    assert unread_pixels(kind, height, width) == 0


def test_atari_frames_and_stored_runs_keep_their_unpadded_convolutions():
    assert Encoder(ImageSpace(0, 1, (4, 84, 84)), hidden=[]).body.bodies[0][0].padding == (0, 0)
    with building(1):
        assert unread_pixels("nature", 40, 37) == 4 + 1


def blind(features):
    return features * 0


class OwnForward(Encoder):
    def forward(self, observations):
        return super().forward(blind(observations))


class OwnCall(Encoder):
    def __call__(self, observations):
        return super().__call__(blind(observations))


class Hooked(Encoder):
    def __init__(self, space):
        super().__init__(space, hidden=[8])
        self.register_forward_pre_hook(lambda _, inputs: blind(inputs[0]))


class HookedInside(Encoder):
    def __init__(self, space):
        super().__init__(space, hidden=[8])
        self.dense[0].register_forward_pre_hook(lambda _, inputs: blind(inputs[0]))


class ExtraLayer(Encoder):
    def __init__(self, space):
        super().__init__(space, hidden=[8])
        self.dense.append(nn.Threshold(1e9, 1.0))


class OwnWeights(Encoder):
    def __init__(self, space):
        super().__init__(space, hidden=[8])
        nn.init.zeros_(self.dense[0].weight)


HEADS = {
    "critics": lambda network, space: TwinCritics(network, space, 2, None, renorm=False),
    "crossq critics": lambda network, space: TwinCritics(network, space, 2, None, renorm=True),
    "crossq actor": lambda network, space: actor_network(network, space, 4, renorm=True),
    "factored critics": lambda network, space: FactoredCritics(network, space, ActionLayout((2,), 2), 2),
    "ppo": lambda network, space: PolicyAndValue(network, space, ActionLayout((2,), 1), 0.0),
    "q": lambda network, space: QNetwork(network, space, 2, dueling=True),
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("network", [OwnForward, OwnCall, Hooked, HookedInside, ExtraLayer, OwnWeights])
def test_no_head_bypasses_what_a_subclass_of_encoder_adds(head, network):
    """Each subclass hides the observation, so an output that depends on it has bypassed the subclass."""
    space = spaces.Box(-1, 1, (3,))
    first, second = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0))
    module = HEADS[head](network, space).eval()
    for name, tensor in module.named_parameters():
        if name.endswith("output.weight"):
            nn.init.normal_(tensor)
    inputs = [torch.ones(4, 2)] if "critics" in head else [None] if head == "q" else []
    torch.testing.assert_close(module(first, *inputs), module(second, *inputs), rtol=0, atol=0)


def test_a_subclass_that_only_sets_arguments_has_the_same_heads_as_its_base():
    class Narrow(Encoder):
        def __init__(self, space):
            super().__init__(space, hidden=[8])

    assert can_be_split(Narrow(spaces.Box(-1, 1, (3,))))


def test_bf16_leaves_a_forward_that_was_assigned_to_an_encoder_in_place():
    encoder = Encoder(spaces.Box(-1, 1, (3,)))
    encoder.forward = blind
    with in_bf16([encoder], torch.device("cpu")):
        assert encoder.forward is not blind
    assert (encoder.forward, "forward" in vars(encoder.body)) == (blind, False)


class Holder(nn.Module):
    def __init__(self, space, held="constants"):
        super().__init__()
        self.layer = nn.Linear(3, 4)
        self.held = {
            "constants": lambda: (torch.tensor([torch.nan, 1]), np.arange(3), [self.layer], np.random.default_rng()),
            "tensor": lambda: torch.randn(3, 3),
            "array": lambda: {"mix": np.random.default_rng().random(3)},
            "layers": lambda: [nn.Sequential(nn.Linear(3, 3))],
            "object": lambda: types.SimpleNamespace(mix=torch.randn(3)),
        }[held]()

    def forward(self, observations):
        return self.layer(observations)


@pytest.mark.parametrize("held", ["tensor", "array", "layers", "object"])
def test_random_weights_that_no_checkpoint_would_hold_are_refused(held):
    with pytest.raises(SettingError, match=r"Holder\.held\S* holds numbers that are drawn at random"):
        small_model(f"network._target_={__name__}.Holder +network.held={held}")


def test_constants_outside_buffers_are_accepted():
    assert len(small_model(f"network._target_={__name__}.Holder").encoders) == 1
