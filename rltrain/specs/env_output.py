"""The record that one step of N envs writes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rltrain.specs.spaces import EnvSpec, Space, allocate
from rltrain.utils.trees import Array, Tree, tree_map


@dataclass(frozen=True, eq=False)
class BatchOutMinimalBuffers:
    """One row for each env, allocated once and rewritten in place at every step."""

    obs: Tree
    """What the player to move sees, in the space's own dtype. A tree of arrays for Dict and Tuple."""
    masks: Array
    """uint8, 1 for each legal value of each discrete dimension. It has no columns for continuous actions."""
    rewards: Array
    """float32, for the player who just moved."""
    terminated: Array
    truncated: Array
    actor: Array
    """int8: the seat to move next, which is 0 in a single-agent env, and -1 once a game is over."""
    decision_id: Array
    """uint32: how many decisions this episode has had."""
    engine_status: Array
    """uint8: 0, or an `EngineStatus` code."""
    spec_hash: Array
    """uint64: a hash of the layout of observations and actions."""

    @classmethod
    def allocate(
        cls, num_envs: int, observation_space: Space, action_space: Space, zeros: Callable[..., Array] = np.zeros
    ) -> "BatchOutMinimalBuffers":
        spec = EnvSpec(observation_space, action_space)
        return cls(
            obs=allocate(observation_space, num_envs, zeros=zeros),
            masks=zeros((num_envs, spec.mask_size), np.uint8),
            rewards=zeros((num_envs,), np.float32),
            terminated=zeros((num_envs,), np.bool_),
            truncated=zeros((num_envs,), np.bool_),
            actor=zeros((num_envs,), np.int8),
            decision_id=zeros((num_envs,), np.uint32),
            engine_status=zeros((num_envs,), np.uint8),
            spec_hash=zeros((num_envs,), np.uint64),
        )

    def view_mut(self, rows: slice | range = slice(None)) -> "BatchOutMinimalBuffers":
        """Writable views of all rows or of a range of them, with no copy."""
        part = slice(rows.start, rows.stop, rows.step)
        return BatchOutMinimalBuffers(**tree_map(lambda array: array[part], vars(self)))
