"""Makes a network's outputs linear in the offsets of the limits' Lagrange multipliers.

For a fixed policy the Lagrangian's value is exactly linear in them. So one network learns the policies for a range of
multipliers, and the policy moves smoothly and in one direction as an offset changes.
"""

import torch
from torch import Tensor, nn

from rltrain.utils.trees import Tree

NAME = "limit_slopes"
"""Each attribute that holds a `Slopes` ends in this, by which its weights are told from the others."""


class Slopes(nn.Module):
    """What the offsets, [batch, limits], add to the output of a linear layer on the same features."""

    def __init__(self, features: int, outputs: int, limits: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(limits * outputs, features))
        self.bias = nn.Parameter(torch.zeros(limits * outputs))
        self._shape = (limits, outputs)

    def forward(self, features: Tensor, offsets: Tensor) -> Tensor:
        slopes: Tensor = nn.functional.linear(features, self.weight, self.bias).unflatten(-1, self._shape)
        return (slopes * offsets[..., None]).sum(-2)


class SlopedActor(nn.Sequential):
    """An `actor_network` that takes the pair (observations, offsets)."""

    def __init__(self, actor: nn.Module, limits: int) -> None:
        super().__init__(*actor.children())
        outputs, features = self.get_parameter("1.weight").shape
        self.limit_slopes = Slopes(features, outputs, limits)

    def forward(self, inputs: Tree) -> Tensor:
        body, head, slopes = self.children()
        features = body(inputs[0])
        output: Tensor = head(features) + slopes(features, inputs[1])
        return output
