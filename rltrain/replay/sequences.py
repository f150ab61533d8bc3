"""Replay for an agent with a memory: the same ring, with each step's memory as one more column."""

from typing import Any

import numpy as np

from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.columns import BatchBase
from rltrain.specs.batch import TransitionBatch, as_bytes, new_sequences
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.system.resources import check_memory
from rltrain.utils.trees import Array, leaves, tree_map

LENGTH = 64
_TRANSITIONS_OF_A_SEQUENCE = 16
# As in R2D2 (Kapturowski et al. 2019).
_SHARE_OF_THE_LARGEST = 0.9


class SequenceReplay(ReplayBuffer):
    """Each episode is cut into sequences of `LENGTH` steps, whose transitions share one priority.

    A draw picks a transition as ever, and so its sequence. That is unrolled from the memory which was stored with its
    first step, or with its oldest if the ring has overwritten that. The batch takes some of its transitions at random.
    """

    def __init__(self, *arguments: Any, memory_size: int, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        check_memory("capacity", "the memories in this replay", 4 * memory_size * self._size)
        self._memories = BatchBase(self._size, (memory_size,), np.float32)
        self._counts = self._memories.buf.view(np.float32)[:, -1]
        """How many steps of its episode came before each step."""
        # The last transition's window reaches further.
        self._length = LENGTH + self.n_step - 1

    def empty_batch(self, n: int, has_masks: bool = False) -> TransitionBatch:
        batch = super().empty_batch(n, has_masks)
        count = -(-n // _TRANSITIONS_OF_A_SEQUENCE)
        batch.sequences = new_sequences(self.observation_space, batch, self._length, count, self._memories.m // 4)
        batch.arrays.tensors["sequences"] = batch.sequences
        self._owners = np.arange(n) % count
        """Which sequence each of the batch's transitions is from."""
        return batch

    def sample(self, n: int, out: TransitionBatch | None = None) -> TransitionBatch:
        out = out or self.empty_batch(n, bool(self._frames.mask_size))
        arrays, sequences, owners = out.reclaim(), tree_map(lambda tensor: tensor.numpy(), out.sequences), self._owners
        count = sequences["memories"].shape[1]
        drawn, weights = np.zeros(count, np.int64), np.zeros((count, 1), np.float32)
        self._tree.draw(self._random.random(count), drawn, self.beta, self._weigh_in_batch, weights)
        indices, lengths, usable = self._sequences_of(drawn)
        slots = indices % self._size
        self._frames.read(slots.ravel(), [as_bytes(part) for part in leaves(sequences["states"])])
        self._memories.sample_into(slots.ravel(), as_bytes(sequences["memories"]))
        steps = (self._random.random(n) * usable[owners]).astype(np.int64)
        last_steps = np.minimum(steps + self.n_step, lengths[owners]) - 1
        sequences["steps"][:], sequences["last_steps"][:] = steps * count + owners, last_steps * count + owners
        self._actions.sample_into(slots[last_steps, owners], as_bytes(sequences["last_actions"]))
        self._read_transitions(np.concatenate([slots[steps, owners], steps]), out)
        arrays.weights[:] = weights[owners]
        self._drawn = indices, usable
        return out

    def state_views(self) -> dict[str, Any]:
        return super().state_views() | {"memories": self._memories.buf[: self._filled()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._memories.load(state["memories"])

    def _before_step(self, envs: Array, block: TrajectoryBlock, rows: Any) -> None:
        self._memories.push(self._heads[envs] % self._size, block.extras["memories"][rows])

    def _sequences_of(self, slots: Array) -> tuple[Array, Array, Array]:
        """Each one's indices as [steps, sequences], how many steps it has, and how many of those can be learned from.

        Past its end, a sequence begins again, so that a batch norm sees each of its steps about as often.
        """
        drawn, stride = self._steps["index"][slots], self.num_envs
        heads, into = self._heads[drawn % stride], self._counts[slots].astype(np.int64) % LENGTH
        first = np.maximum(drawn - into * stride, heads - self.capacity)
        first_counts = self._counts[first % self._size].astype(np.int64)
        ahead = np.arange(self._length)[:, None]
        indices = first + ahead * stride
        goes_on = np.logical_and.accumulate(
            (indices < heads) & (self._counts[indices % self._size] == first_counts + ahead)
        )
        is_usable = goes_on & (ahead < LENGTH - first_counts % LENGTH) & (self._tree.leaves[indices % self._size] > 0)
        lengths = goes_on.sum(axis=0)
        return first + ahead % lengths * stride, lengths, is_usable.sum(axis=0)

    def _write_priorities(self, indices: Array, sizes: Array, epsilon: float, floor: float) -> None:
        """A sequence's is 0.9 of its largest size in the batch, and 0.1 of their mean."""
        (sequences, usable), sizes = self._drawn, np.abs(sizes)
        largest = np.zeros(len(usable))
        np.maximum.at(largest, self._owners, sizes)
        mean = np.bincount(self._owners, sizes) / np.bincount(self._owners)
        priorities = _SHARE_OF_THE_LARGEST * largest + (1 - _SHARE_OF_THE_LARGEST) * mean
        # Always as many, so that the scratch arrays can be kept.
        steps = np.minimum(np.arange(LENGTH)[:, None], usable - 1)
        super()._write_priorities(
            np.take_along_axis(sequences, steps, 0).ravel(), np.tile(priorities, LENGTH), epsilon, floor
        )
