"""The on-policy buffer for an agent with a memory."""

from typing import Any

import numpy as np
from torch import Tensor

from rltrain.replay.rollout import RolloutBuffer
from rltrain.specs.batch import RolloutBatch, new_sequences
from rltrain.specs.spaces import Space
from rltrain.utils.trees import Array, assign, tree_map

LENGTH = 32


class SequenceRollout(RolloutBuffer):
    """Batches are whole stretches of `LENGTH` steps of one env, each unrolled from the memory that its first step had.

    Where an episode begins inside one, the memory is cleared as it was in acting.
    """

    def __init__(self, observation_space: Space, *arguments: Any, memory_size: int, **settings: Any) -> None:
        super().__init__(observation_space, *arguments, **settings)
        self._observation_space, self._memory_size = observation_space, memory_size

    def empty_batch(self, n: int, has_masks: bool = False) -> RolloutBatch:
        """Of `n` rounded up to whole stretches."""
        self._count = -(-n // LENGTH)
        batch = super().empty_batch(LENGTH * self._count, has_masks)
        batch.sequences = new_sequences(self._observation_space, batch, LENGTH, self._count, self._memory_size)
        self._sequences = tree_map(Tensor.numpy, batch.sequences)
        self._sequences["steps"][:] = self._sequences["last_steps"][:] = np.arange(self._size)
        self._batch["memories"] = self._sequences["memories"].reshape(self._size, -1)
        return batch

    def _note_rows(self, steps: dict[str, Any], kept: Array) -> None:
        self._rows["memories"] = steps["memories"][kept]
        rows = np.cumsum(kept).reshape(kept.shape) - 1
        # -1 fills up an env's last stretch.
        by_env = [own[is_kept] for own, is_kept in zip(rows.T, kept.T, strict=True)]
        self._stretches = np.concatenate(
            [np.pad(own, (0, -len(own) % LENGTH), constant_values=-1) for own in by_env]
        ).reshape(-1, LENGTH)

    def _in_order(self, count: int) -> Array:
        return self._as_batches(self._stretches)

    def _shuffled(self, count: int) -> Array:
        return self._as_batches(self._random.permutation(self._stretches))

    def _as_batches(self, stretches: Array) -> Array:
        padded = np.pad(stretches, ((0, -len(stretches) % self._count), (0, 0)), constant_values=-1)
        # Other rows fill up, from the last one back, so that a batch norm does not see one of them over and over.
        filling = padded < 0
        padded[filling] -= np.arange(filling.sum()) % (padded.max() + 1)
        return padded.reshape(-1, self._count, LENGTH).swapaxes(1, 2).reshape(-1, self._size)

    def _fill(self, rows: Array) -> None:
        super()._fill(rows)
        states = tree_map(lambda part: part.reshape(LENGTH, self._count, *part.shape[1:]), self._batch["states"])
        assign((self._sequences["states"], self._sequences["last_actions"]), (states, self._batch["actions"]))
