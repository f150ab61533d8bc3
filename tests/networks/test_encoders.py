import pytest
import toys
from torch import nn

from rltrain.data.actions import ActionLayout
from rltrain.networks.control_heads import PolicyAndValue
from rltrain.networks.encoders import Encoder
from rltrain.networks.inputs import ImageSpace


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


@pytest.mark.parametrize(
    ("agent", "network", "warns"),
    [("sac", "edits.Doubled", True), ("auto", "edits.Doubled", False), ("sac", "rltrain.Encoder", False)],
)
def test_critics_that_skip_a_subclasss_forward_say_so(train, agent, network, warns):
    result = train(f"env.id=Pendulum-v1 agent={agent} network._target_={network}")
    assert (result.status, "skip its forward" in result.err) == (0, warns)
