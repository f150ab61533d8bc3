"""Turns an observation and the episode so far into the features that an agent acts on.

The carry, which the manual calls a memory, is one row: the GRU's state, the previous action, and the step's number in
its episode. It is all zeros at an episode's start.
"""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rltrain.networks.encoders import can_be_split, feature_size
from rltrain.networks.layers import dense
from rltrain.specs.actions import ActionLayout
from rltrain.specs.spaces import Space
from rltrain.utils.trees import Tree, tree_map

STATE_SIZE = 64
_EMBEDDING = 64


class FeatureSpace(spaces.Box):
    """A memory's features, whose meaning changes as it learns."""


class Memory(nn.Module):
    def __init__(self, encoder: nn.Module, space: Space, layout: ActionLayout) -> None:
        """The built-in encoder is used without its dense layers, which go into the agent's networks instead."""
        super().__init__()
        self._layout, self.size = layout, STATE_SIZE + len(layout.discrete_sizes) + layout.continuous_dims + 1
        self.body = encoder.body if can_be_split(encoder) else encoder
        inputs = feature_size(self.body, space) + layout.mask_size + layout.continuous_dims
        self.embedding = dense(inputs, [_EMBEDDING], "relu", nn.LayerNorm)
        self.gru = Gru(_EMBEDDING, STATE_SIZE)
        self.feature_space = FeatureSpace(-torch.inf, torch.inf, (_EMBEDDING + STATE_SIZE,))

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


class Gru(nn.Module):
    """A gated recurrent unit (Cho et al. 2014), for one step and for whole sequences."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.from_input, self.from_state = nn.Linear(inputs, 3 * size), nn.Linear(size, 3 * size)
        for block in self.from_state.weight.detach().chunk(3):
            nn.init.orthogonal_(block)
        # Units start out keeping their state for 2 to 64 steps (Tallec and Ollivier 2018).
        self.from_input.bias.detach()[size : 2 * size] = torch.linspace(0, 4.1, size)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        return _step(self.from_input(inputs), self.from_state(state), state)[0]

    def unroll(self, inputs: Tensor, first: Tensor, keeps: Tensor) -> Tensor:
        """The state after each of [steps, batch] inputs. Where `keeps` is 0, the state before that step is cleared."""
        states: Tensor = _Unroll.apply(  # type: ignore[no-untyped-call]
            self.from_input(inputs), first, keeps, self.from_state.weight, self.from_state.bias
        )
        return states


def _step(from_input: Tensor, from_state: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The new state, the reset and update gates, and the candidate."""
    sizes = [2 * state.shape[-1], state.shape[-1]]
    input_gates, input_candidate = from_input.split(sizes, -1)
    state_gates, state_candidate = from_state.split(sizes, -1)
    gates = (input_gates + state_gates).sigmoid()
    reset, update = gates.chunk(2, -1)
    candidate = torch.addcmul(input_candidate, reset, state_candidate).tanh()
    return candidate.lerp(state, update), gates, candidate


class _Unroll(torch.autograd.Function):
    """Backpropagation through time with four sequential operations a step, where autograd would take about 25."""

    @staticmethod
    def forward(
        context: Any, from_inputs: Tensor, first: Tensor, keeps: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        state, states, transposed = first, [], weight.t()
        for from_input, keep in zip(from_inputs.unbind(), keeps.unbind(), strict=True):
            state = state * keep
            state = _step(from_input, torch.addmm(bias, state, transposed), state)[0]
            states.append(state)
        after = torch.stack(states)
        context.save_for_backward(from_inputs, torch.cat([first[None], after[:-1]]) * keeps, keeps, weight, bias)
        return after

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        from_inputs, before, keeps, weight, bias = context.saved_tensors
        from_states = nn.functional.linear(before, weight, bias)
        _, gates, candidate = _step(from_inputs, from_states, before)
        reset, update = gates.chunk(2, -1)
        # The derivatives of the new state with respect to the three pre-activations.
        by_candidate = (1 - update) * (1 - candidate.square())
        by_reset = by_candidate * from_states.chunk(3, -1)[2] * reset * (1 - reset)
        by_update = (before - candidate) * update * (1 - update)
        slopes = torch.stack([by_reset, by_update, by_candidate * reset], dim=2)
        later, totals = torch.zeros_like(before[0]), []
        steps = list(zip(gradients[0].unbind(), slopes.unbind(), update.unbind(), keeps.unbind(), strict=True))
        for own, slope, kept, keep in reversed(steps):
            totals.append(total := own + later)
            later = torch.addmm(total * kept, (total[:, None] * slope).flatten(1), weight) * keep
        total = torch.stack(totals[::-1])[:, :, None]
        to_states = (total * slopes).flatten(2).flatten(0, 1)
        to_inputs = (total * torch.stack([by_reset, by_update, by_candidate], dim=2)).flatten(2)
        return to_inputs, None, None, to_states.t() @ before.flatten(0, 1), to_states.sum(0)
