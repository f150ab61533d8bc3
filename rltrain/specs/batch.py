"""What a buffer hands to an agent."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, from_numpy

from rltrain.specs.actions import ActionLayout
from rltrain.specs.spaces import Space, allocate, space_tree
from rltrain.utils.trees import Array, Tree, leaves, tree_map

MEMORIES = "memories"
"""The column with what a recurrent policy remembered before each step."""
NEXT_MEMORIES = "next_memories"
FIRST_LOGGED_INDEX = -2
"""A data set's transitions count down from here. On a GPU, -1 stands for no transition."""


@dataclass(slots=True)
class BatchArrays:
    """A batch's own memory, in the form that the replay fills."""

    frame_bytes: list[Array]
    """For each leaf of the observation and then any masks: the states, followed by the next states."""
    action_bytes: Array
    rewards: Array
    dones: Array
    discounts: Array
    weights: Array
    indices: Array
    owner: int
    """The id of the batch that these belong to, which tells it from a copy."""
    tensors: dict[str, Tree]


@dataclass(eq=False)
class TransitionBatch:
    """B transitions. The target of each is `rewards + discounts * value(next_states)`."""

    states: Tree
    next_states: Tree
    actions: Tree
    """int64 [B, 1] for `Discrete`, else [B, *shape]; a dict or tuple for `Dict` and `Tuple`."""
    rewards: Tensor
    """[B, 1]: the discounted sum of up to n rewards."""
    dones: Tensor
    """[B, 1]: 1 if those steps end in a termination. A truncation gives 0."""
    discounts: Tensor
    """[B, 1]: gamma ** k for k steps, 0 after a termination, negative if the opponent moves next."""
    weights: Tensor
    """[B, 1]: importance weights."""
    indices: Tensor
    """[B]: names transitions, not slots, so a late priority for an overwritten one is dropped."""
    masks: Tensor | None = None
    next_masks: Tensor | None = None
    sequences: Tree = None
    """For a recurrent policy: the sequences that these transitions are from. See `new_sequences`."""
    extras: Tree = None
    """Any extra columns that the replay's view was asked for, by name."""
    arrays: BatchArrays = field(init=False, repr=False)

    @property
    def is_logged(self) -> Tensor:
        """[B, 1]: whether a transition is from `data.source`."""
        return self.indices[:, None] <= FIRST_LOGGED_INDEX

    def attach(self, **tensors: Tree) -> None:
        """Sets fields permanently, so that `reclaim` keeps them."""
        self.arrays.tensors |= tensors
        self.reclaim()

    def reclaim(self) -> BatchArrays:
        """The memory to refill. Any field that a user has since replaced points at it again."""
        arrays: BatchArrays | None = getattr(self, "arrays", None)
        if arrays is None or arrays.owner != id(self):
            raise ValueError("out must be a batch that sample() returned, and not a copy of one.")
        self.__dict__.update(arrays.tensors)
        return arrays


@dataclass(eq=False, kw_only=True)
class RolloutBatch(TransitionBatch):
    """Adds the collecting policy's log-probabilities, and the advantages and returns from GAE."""

    log_probs: Tensor
    advantages: Tensor
    returns: Tensor


def as_bytes(contiguous: Array) -> Array:
    return np.frombuffer(contiguous, np.uint8)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Memory from torch, whose fixed alignment keeps BLAS results the same from run to run."""
    array: Array = torch.from_numpy(np.zeros(shape, dtype)).clone().numpy()
    return array


def new_actions(space: Space, size: int, new: Callable[..., Array] = np.empty) -> Array:
    """A row for each action. That of a `Dict` or `Tuple` is a record, which `action_tree` takes apart."""
    if isinstance(space, spaces.Discrete):
        return new((size, 1), np.int64)
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return new((size, *(space.shape or ())), space.dtype)
    parts = [(f"f{number}", part.dtype, part.shape) for number, part in enumerate(leaves(space_tree(space)))]
    return np.zeros(size, np.dtype(parts, align=True))


def action_tree(space: Space, rows: Array) -> Tree:
    if not rows.dtype.names:
        return rows
    names = iter(rows.dtype.names)
    return tree_map(lambda _: rows[next(names)], space_tree(space))


class BatchLayout:
    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self._observations = space_tree(observation_space)
        self._action_space, self.mask_size = action_space, ActionLayout.of(action_space).mask_size

    def allocate(self, size: int, mask_size: int, new: Callable[..., Array] = np.empty) -> TransitionBatch:
        frame_bytes = []

        def pair(shape: tuple[int, ...], dtype: Any) -> Array:
            both = new((2, size, *shape), dtype)
            frame_bytes.append(as_bytes(both))
            return both

        frames = tree_map(lambda leaf: pair(leaf.shape, leaf.dtype), self._observations)
        actions, indices = new_actions(self._action_space, size, new), new((size,), np.int64)
        scalars = [new((size, 1), np.float32) for _ in range(4)]
        batch = TransitionBatch(
            tree_map(lambda both: from_numpy(both[0]), frames),
            tree_map(lambda both: from_numpy(both[1]), frames),
            tree_map(from_numpy, action_tree(self._action_space, actions)),
            *map(from_numpy, (*scalars, indices)),
        )
        if mask_size:
            batch.masks, batch.next_masks = map(from_numpy, pair((mask_size,), np.bool_))
        rewards, dones, discounts, weights = scalars
        batch.arrays = BatchArrays(
            frame_bytes, as_bytes(actions), rewards, dones, discounts, weights, indices, id(batch), dict(vars(batch))
        )
        return batch


def new_sequences(observation_space: Space, batch: TransitionBatch, length: int, count: int, memory_size: int) -> Tree:
    """`states` and `memories` are [length, count]. The rest has a row for each transition.

    `steps` is where in those, flattened, its state is. `last_steps` and `last_actions` are of the step that leads to
    its next state.
    """
    return {
        "states": tree_map(from_numpy, allocate(observation_space, length, count, zeros=aligned_zeros)),
        MEMORIES: from_numpy(aligned_zeros((length, count, memory_size), np.float32)),
        "steps": torch.zeros_like(batch.indices),
        "last_steps": torch.zeros_like(batch.indices),
        "last_actions": torch.zeros_like(batch.actions),
    }


def fields_of(batch: TransitionBatch) -> dict[str, Tree]:
    return {entry.name: getattr(batch, entry.name) for entry in fields(batch) if entry.init}
