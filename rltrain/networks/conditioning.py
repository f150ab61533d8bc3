"""Advantages that depend on the values of earlier discrete dimensions, as in sequential DQN (Metz et al. 2017)."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rltrain.specs.actions import ActionLayout

_WIDTH = 32
# Dimensions are decoded one at a time, so a program's length grows with their number.
_MOST_DIMS = 32


class Conditioning(NamedTuple):
    """One hidden layer, over the state's `context` plus the `embeddings` of the values that are already chosen."""

    context: Tensor
    """[batch, width]"""
    embeddings: Tensor
    """[discrete values, width]"""
    weights: Tensor
    """[discrete values, width], from the hidden layer to each value's advantage."""


def is_conditioned(layout: ActionLayout) -> bool:
    return 1 < len(layout.discrete_sizes) <= _MOST_DIMS


class Conditioner(nn.Module):
    """Its output weights start at 0, so the dimensions are independent until the data shows otherwise."""

    def __init__(self, layout: ActionLayout, context_size: int, gain: float) -> None:
        super().__init__()
        self._gain, self.context = gain, nn.Linear(context_size, _WIDTH)
        self.embeddings = nn.Parameter(torch.randn(layout.mask_size, _WIDTH) / math.sqrt(len(layout.discrete_sizes)))
        self.weights = nn.Parameter(torch.zeros(layout.mask_size, _WIDTH))

    def forward(self, features: Tensor) -> Conditioning:
        return Conditioning(self.context(features), self.embeddings, self.weights * self._gain)


def mean_conditioning(critics: Sequence[Conditioning]) -> Conditioning:
    """The mean of several critics' hidden layers is one wider layer."""
    if len(critics) == 1:
        return critics[0]
    context, embeddings, weights = (torch.cat(parts, dim=1) for parts in zip(*critics, strict=True))
    return Conditioning(context, embeddings, weights / len(critics))


def decode(
    layout: ActionLayout, advantages: Tensor, conditioning: Conditioning, choose: Callable[[int, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Takes the dimensions in order. `choose(dimension, advantages)` gives each one's value, as [batch, 1].

    Returns the values, and every dimension's advantages given the values before it.
    """
    sizes, hidden = list(layout.discrete_sizes), conditioning.context
    parts = advantages.split(sizes, dim=1), conditioning.embeddings.split(sizes), conditioning.weights.split(sizes)
    values, conditioned = [], []
    for dimension, (own, embeddings, weights) in enumerate(zip(*parts, strict=True)):
        conditioned.append(own + hidden.relu().mm(weights.t()))
        values.append(choose(dimension, conditioned[-1]))
        one_hot = values[-1] == torch.arange(sizes[dimension], device=own.device)
        hidden = hidden + one_hot.float().mm(embeddings)
    return torch.cat(values, dim=1), torch.cat(conditioned, dim=1)
