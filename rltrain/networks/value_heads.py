"""Networks that value discrete actions."""

import math

import torch
from torch import Tensor, nn

from rltrain.networks.encoders import EncoderFactory, feature_size
from rltrain.networks.layers import NoisyLinear
from rltrain.networks.noise import Noise
from rltrain.specs.spaces import Space
from rltrain.utils.trees import Tree

_COSINES = 64


class QNetwork(nn.Module):
    """Gives [batch, actions, k]: one value, k atoms' logits, or the values at k given quantiles."""

    def __init__(
        self,
        encoder: EncoderFactory,
        observation_space: Space,
        actions: int,
        *,
        dueling: bool,
        atoms: int = 1,
        hidden: int = 0,
        sigma: float = 0.0,
        implicit: bool = False,
    ) -> None:
        super().__init__()
        self.encoder = encoder(observation_space)
        features = feature_size(self.encoder, observation_space)
        self.embedding = nn.Linear(_COSINES, features) if implicit else None
        self.advantage = _Stream(features, hidden, actions * atoms, sigma)
        self.value = _Stream(features, hidden, atoms, sigma) if dueling else None
        self._actions = actions

    def forward(
        self, observations: Tree, masks: Tensor | None, noise: Noise | None = None, quantiles: Tensor | None = None
    ) -> Tensor:
        features = self.encoder(observations)
        if self.embedding is not None and quantiles is not None:
            frequencies = math.pi * torch.arange(1, _COSINES + 1, device=quantiles.device)
            features = features[:, None] * self.embedding((quantiles[..., None] * frequencies).cos()).relu()

        def by_action(output: Tensor, actions: int) -> Tensor:
            return output.mT if output.ndim == 3 else output.view(output.shape[0], actions, -1)

        advantages = by_action(self.advantage(features, noise), self._actions)
        if self.value is None:
            return advantages
        if masks is None:
            baseline = advantages.mean(1, keepdim=True)
        else:
            legal = masks[..., None].float()
            baseline = (advantages * legal).sum(1, keepdim=True) / legal.sum(1, keepdim=True).clamp(min=1)
        return advantages + (by_action(self.value(features, noise), 1) - baseline)


class _Stream(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, sigma: float) -> None:
        super().__init__()
        self.hidden = NoisyLinear(inputs, hidden, sigma) if hidden else None
        self.output = NoisyLinear(hidden or inputs, outputs, sigma)

    def forward(self, features: Tensor, noise: Noise | None) -> Tensor:
        if self.hidden is not None:
            features = self.hidden(features, noise).relu()
        output: Tensor = self.output(features, noise)
        return output
