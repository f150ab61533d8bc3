"""A critic for any action: amounts go in, and a value for each choice of each head comes out."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rltrain.networks.encoders import EncoderFactory, can_be_split, feature_size
from rltrain.networks.layers import dense
from rltrain.specs.actions import ActionLayout
from rltrain.specs.spaces import Space
from rltrain.utils.trees import Tree

_HIDDEN_AFTER_OWN_ENCODER = [256]
# Adam moves each weight by about its learning rate, which at a gain of 1 drowns the small gaps between actions.
OUTPUT_GAIN = 0.1


class Estimates(NamedTuple):
    """Each begins with [batch, critics]."""

    value: Tensor
    log_spread: Tensor
    """The log of how large a TD error to expect here."""
    advantages: Tensor
    """One for each choice, head after head."""


class FactoredCritics(nn.Module):
    """Values are offsets from `centre`, which is set and not learned.

    The layers would otherwise spend their precision on a constant that may be hundreds of times what an action changes.
    """

    centre: Tensor

    def __init__(self, encoder: EncoderFactory, space: Space, layout: ActionLayout, count: int) -> None:
        super().__init__()
        self.critics = nn.ModuleList(_Critic(encoder(space), space, layout) for _ in range(count))
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, observations: Tree, continuous: Tensor | None) -> Estimates:
        output = torch.stack([critic(observations, continuous) for critic in self.critics], dim=1)
        return Estimates(self.centre + output[..., 0] * OUTPUT_GAIN, output[..., 1], output[..., 2:] * OUTPUT_GAIN)


class _Critic(nn.Module):
    def __init__(self, encoder: nn.Module, space: Space, layout: ActionLayout) -> None:
        super().__init__()
        if can_be_split(encoder):
            self.body: nn.Module = encoder.body
            widths, activation, norm = encoder.hidden, encoder.activation, encoder.norm
        else:
            self.body, widths, activation, norm = encoder, _HIDDEN_AFTER_OWN_ENCODER, "relu", nn.LayerNorm
        inputs = feature_size(self.body, space) + layout.continuous_dims
        self.layers = dense(inputs, widths, activation, norm)
        self.output = nn.Linear([inputs, *widths][-1], 2 + layout.mask_size)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, observations: Tree, continuous: Tensor | None) -> Tensor:
        features = self.body(observations)
        output: Tensor = self.output(
            self.layers(features if continuous is None else torch.cat([features, continuous], 1))
        )
        return output
