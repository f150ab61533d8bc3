"""An episode's last actions and the last changes in its observations, as one more input of a feed-forward agent.

The carry is one row: the last actions, the last observations, and how many of those steps the episode has had. The
newest come first, and the row is all zeros at an episode's start.
"""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rltrain.networks.inputs import ImageSpace, Inputs
from rltrain.specs.spaces import EnvSpec, space_tree
from rltrain.utils.trees import Tree, leaves


class History:
    def __init__(self, spec: EnvSpec, actions: int, changes: int) -> None:
        layout, parts = spec.actions.layout, leaves(space_tree(spec.observation_space))
        prepared = leaves(space_tree(Inputs(spec.observation_space, torch.device("cpu")).space))
        self.parts = [
            position
            for position, (part, seen) in enumerate(zip(parts, prepared, strict=True))
            if isinstance(part, spaces.Box) and not isinstance(seen, ImageSpace)
        ]
        """The leaves of the observation whose changes are inputs."""
        self.spec, self.actions, self.changes = spec, actions, changes if self.parts else 0
        self.steps = max(self.actions, self.changes)
        self._action_size = len(layout.discrete_sizes) + layout.continuous_dims
        self._observation_size = sum(math.prod(parts[position].shape) for position in self.parts)
        self.size = actions * self._action_size + self.changes * self._observation_size + 1
        self.action_columns = slice(self._action_size)
        # A discrete action comes both as a number and one-hot, since its values may or may not be ordered.
        self._categories = {dim: count for dim, count in enumerate(layout.discrete_sizes) if count > 2}
        self.inputs_per_action = self._action_size + sum(self._categories.values())
        inputs = actions * self.inputs_per_action + self.changes * self._observation_size + 1
        self.space = spaces.Tuple([spec.observation_space, spaces.Box(-np.inf, np.inf, (inputs,))])
        """That of `extend`'s result."""

    def __str__(self) -> str:
        def last(count: int, noun: str) -> str:
            return f"the last {noun}" if count == 1 else f"the last {count} {noun}s"

        changes = f" and {last(self.changes, 'change')} in the observation" if self.changes else ""
        return last(self.actions, "action") + changes

    def extend(self, observations: Tree, carry: Tensor) -> tuple[Tree, Tensor]:
        """The observations with their history: the actions, the changes, and the number of steps that it lacks."""
        actions, earlier, steps = self._split(carry)
        counting = torch.arange(max([self.steps, *self._categories.values()]), device=carry.device)
        has_happened = (steps > counting[: self.steps])[..., None]
        one_hots = [(actions[..., dim, None] == counting[:n]).float() for dim, n in self._categories.items()]
        inputs = [torch.cat([actions, *one_hots], dim=2) * has_happened[:, : self.actions]]
        if self.changes:
            inputs.append((self._shifted(observations, earlier) - earlier) * has_happened[:, : self.changes])
        return observations, torch.cat([*(part.flatten(1) for part in inputs), self.steps - steps], dim=1)

    def next_carry(self, observations: Tree, actions: Tensor, carry: Tensor) -> Tensor:
        earlier_actions, earlier, steps = self._split(carry)
        parts = [torch.cat([actions.reshape(-1, 1, self._action_size).float(), earlier_actions], dim=1)[:, :-1]]
        if self.changes:
            parts.append(self._shifted(observations, earlier))
        return torch.cat([*(part.flatten(1) for part in parts), (steps + 1).clamp(max=self.steps)], dim=1)

    def _split(self, carry: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The actions and the observations as [batch, steps, size], and the number of steps."""
        end = self.actions * self._action_size
        actions, observations = carry[:, :end].unflatten(1, (self.actions, -1)), carry[:, end:-1]
        return actions, observations.unflatten(1, (self.changes, -1)) if self.changes else observations, carry[:, -1:]

    def _shifted(self, observations: Tree, earlier: Tensor) -> Tensor:
        parts = leaves(observations)
        newest = [parts[position].reshape(earlier.shape[0], 1, -1).float() for position in self.parts]
        return torch.cat([torch.cat(newest, dim=2), earlier], dim=1)[:, :-1]
