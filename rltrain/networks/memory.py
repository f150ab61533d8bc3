"""Turns an observation and the episode so far into the features that an agent acts on.

The carry, which the manual calls a memory, is one row: the GRU's state, the previous action, and the step's number in
its episode. It is all zeros at an episode's start.
"""

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rltrain.networks.encoders import can_be_split, feature_size
from rltrain.networks.gru import Gru
from rltrain.networks.layers import dense
from rltrain.specs.actions import ActionLayout
from rltrain.specs.spaces import Space
from rltrain.utils.trees import Tree, tree_map

STATE_SIZE = 64
_EMBEDDING = 64


class Memory(nn.Module):
    def __init__(self, encoder: nn.Module, space: Space, layout: ActionLayout) -> None:
        """The built-in encoder is used without its dense layers, which go into the agent's networks instead."""
        super().__init__()
        self._layout, self.size = layout, STATE_SIZE + len(layout.discrete_sizes) + layout.continuous_dims + 1
        self.body = encoder.body if can_be_split(encoder) else encoder
        inputs = feature_size(self.body, space) + layout.mask_size + layout.continuous_dims
        self.embedding = dense(inputs, [_EMBEDDING], "relu", nn.LayerNorm)
        self.gru = Gru(_EMBEDDING, STATE_SIZE)
        self.feature_space = spaces.Box(-torch.inf, torch.inf, (_EMBEDDING + STATE_SIZE,))

    def forward(self, observations: Tree, memories: Tensor, is_sequence: bool = False) -> Tensor:
        """Features, which end in the new GRU state. Of sequences, [steps, batch], only the first GRU state is read."""
        if not is_sequence:
            embedded = self._embed(observations, memories)
            return torch.cat([embedded, self.gru(embedded, memories[:, :STATE_SIZE])], dim=1)
        flat = tree_map(lambda part: part.flatten(0, 1), (observations, memories))
        embedded = self._embed(*flat).unflatten(0, memories.shape[:2])
        states = self.gru.unroll(embedded, memories[0, :, :STATE_SIZE], memories[..., -1:].sign())
        return torch.cat([embedded, states], dim=2)

    def _embed(self, observations: Tree, memories: Tensor) -> Tensor:
        sizes = self._layout.discrete_sizes
        one_hots = [
            (memories[:, STATE_SIZE + dim, None] == torch.arange(n, device=memories.device)).float()
            for dim, n in enumerate(sizes)
        ]
        action = torch.cat([*one_hots, memories[:, STATE_SIZE + len(sizes) : -1]], dim=1)
        embedded: Tensor = self.embedding(torch.cat([self.body(observations), action * memories[:, -1:].sign()], dim=1))
        return embedded


def next_memories(features: Tensor, actions: Tensor, memories: Tensor) -> Tensor:
    rows = actions[:, None] if actions.ndim == 1 else actions
    return torch.cat([features[:, -STATE_SIZE:], rows.float(), memories[:, -1:] + 1], dim=1)
