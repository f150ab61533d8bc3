"""A view turns drawn slots into a batch: of n-step transitions, or of sequences for a recurrent policy."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rltrain.replay import kernels
from rltrain.replay.compiling import DIRECTLY, Run
from rltrain.specs.batch import MEMORIES, TransitionBatch, aligned_zeros, as_bytes, new_sequences
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.trees import Array, leaves, tree_map

if TYPE_CHECKING:
    from rltrain.replay.buffer import ReplayBuffer
LENGTH = 64
_TRANSITIONS_PER_SEQUENCE = 16
_WEIGHT_OF_LARGEST_ERROR = 0.9


class Transitions:
    def __init__(self, extras: Mapping[str, Array] | None = None) -> None:
        """`extras` has an example row of each column that `batch.extras` is to hold for a transition's first step."""
        self._extras = extras or {}

    @property
    def can_be_recorded(self) -> bool:
        """Whether `draw` does all of its work through `run`."""
        return not self._extras

    def extend(self, replay: "ReplayBuffer", batch: TransitionBatch) -> None:
        """Gives a new batch the fields that this view adds."""
        if self._extras:
            shapes = {name: ((len(batch.indices), *row.shape), row.dtype) for name, row in self._extras.items()}
            batch.attach(extras={name: torch.from_numpy(aligned_zeros(*shape)) for name, shape in shapes.items()})

    def logged_extras(self, block: TrajectoryBlock) -> dict[str, Array]:
        """The columns that this view needs, and that logged steps lack."""
        return {}

    def fill(self, replay: "ReplayBuffer", out: TransitionBatch) -> Array:
        """Returns the address of each state's frame, which is the transition's slot, and then of each next state's."""
        return self.draw(replay, replay.sampler.refill(np.empty(len(out.arrays.indices) + 1)), out, DIRECTLY)

    def draw(self, replay: "ReplayBuffer", feed: Array, out: TransitionBatch, run: Run) -> Array:
        """As `fill`, from a `feed` that the sampler has refilled."""
        frames = np.empty(2 * (n := len(out.arrays.indices)), np.int64)
        replay.sampler.draw(feed, slots := frames[:n], out.arrays.weights, run)
        self.read(replay, slots, frames, out, run)
        return frames

    def read(self, replay: "ReplayBuffer", slots: Array, frames: Array, out: TransitionBatch, run: Run) -> None:
        """Gathers the n-step transitions that begin at `slots`, which are the first half of `frames`."""
        ring, arrays = replay.ring, out.arrays
        run(
            kernels.n_step_returns, ring.steps, frames, ring.num_envs, replay.n_step, replay.gamma, replay.reward_clip,
            arrays.indices, arrays.rewards, arrays.dones, arrays.discounts,
        )  # fmt: skip
        ring.frames.read(frames, arrays.frame_bytes, run)
        ring.actions.sample_into(slots, arrays.action_bytes, run)
        for name in self._extras:
            out.extras[name].numpy()[:] = ring.extra(name, self._extras[name]).sample(slots)

    def share_errors(self, indices: Array, errors: Array) -> tuple[Array, Array]:
        """The transitions whose priorities follow from the last batch's errors, and the error of each."""
        return indices, errors


class Sequences(Transitions):
    """As in R2D2 (Kapturowski et al. 2019), episodes are cut into sequences of `LENGTH` steps, each with one priority.

    The sampler draws a transition, and thereby its sequence. Row i of the batch is a random transition of sequence
    i modulo their count. A sequence starts from the memory of its first step that is still in the ring.

    A memory ends in the previous action and the number of the step. Logs hold no more of it than that, so their
    sequences start from a zero state, and overlap: in mid-episode, the first half of each is only a burn-in.
    """

    def __init__(self, memory_size: int, is_logged: bool = False) -> None:
        super().__init__()
        self._memory_size, self._burn_in = memory_size, LENGTH // 2 if is_logged else 0
        self._logged_steps = 0
        """How many steps of the open logged episode have been stored."""
        self._logged_action: Array | float = 0.0

    @property
    def can_be_recorded(self) -> bool:
        return False

    def extend(self, replay: "ReplayBuffer", batch: TransitionBatch) -> None:
        count = math.ceil(len(batch.indices) / _TRANSITIONS_PER_SEQUENCE)
        # The last transition's n-step return reaches beyond the sequence.
        shape = (LENGTH + replay.n_step - 1, count, self._memory_size)
        batch.attach(sequences=new_sequences(replay.observation_space, batch, *shape))

    def logged_extras(self, block: TrajectoryBlock) -> dict[str, Array]:
        actions, ends = block.actions.reshape(block.length, -1), (block.terminated | block.truncated)[:, 0]
        rows = np.arange(block.length)
        starts = np.maximum.accumulate(np.where(np.r_[False, ends[:-1]], rows, -self._logged_steps))
        memories = np.column_stack([np.roll(actions, 1, axis=0), rows - starts]).astype(np.float32)
        memories[0, :-1] = self._logged_action
        memories[rows == starts] = 0
        self._logged_steps, self._logged_action = 0 if ends[-1] else block.length - starts[-1], actions[-1].copy()
        return {MEMORIES: memories}

    def fill(self, replay: "ReplayBuffer", out: TransitionBatch) -> Array:
        ring, sequences = replay.ring, tree_map(Tensor.numpy, out.sequences)
        length, count, _ = sequences[MEMORIES].shape
        drawn, weights = np.zeros(count, np.int64), np.zeros((count, 1), np.float32)
        replay.sampler.draw(replay.sampler.refill(np.empty(count + 1)), drawn, weights)
        indices, lengths, skipped, usable = self._sequences_of(replay, drawn, length)
        slots = indices % ring.size
        ring.frames.read(slots.ravel(), [as_bytes(part) for part in leaves(sequences["states"])])
        memories = ring.extras[MEMORIES].sample(slots).reshape(length, count, -1)
        sequences[MEMORIES][..., -memories.shape[2] :] = memories
        owners = np.arange(len(out.indices)) % count
        steps = skipped[owners] + (replay.sampler.random.random(len(owners)) * usable[owners]).astype(np.int64)
        last_steps = np.minimum(steps + replay.n_step, lengths[owners]) - 1
        sequences["steps"][:], sequences["last_steps"][:] = steps * count + owners, last_steps * count + owners
        ring.actions.sample_into(slots[last_steps, owners], as_bytes(sequences["last_actions"]))
        frames = np.tile(slots[steps, owners], 2)
        self.read(replay, frames[: len(owners)], frames, out, DIRECTLY)
        out.arrays.weights[:] = weights[owners]
        members = skipped + np.minimum(np.arange(LENGTH)[:, None], usable - 1)
        self._owners, self._members = owners, np.take_along_axis(indices, members, 0)
        return frames

    def share_errors(self, indices: Array, errors: Array) -> tuple[Array, Array]:
        """A sequence's error is a mix of the largest and the mean of those that the batch had from it."""
        errors, largest = np.abs(errors), np.zeros(self._members.shape[1])
        np.maximum.at(largest, self._owners, errors)
        mean = np.bincount(self._owners, errors) / np.bincount(self._owners)
        mixed = _WEIGHT_OF_LARGEST_ERROR * largest + (1 - _WEIGHT_OF_LARGEST_ERROR) * mean
        return self._members.ravel(), np.tile(mixed, LENGTH)

    def _sequences_of(self, replay: "ReplayBuffer", slots: Array, length: int) -> tuple[Array, Array, Array, Array]:
        """The indices as [steps, sequences], and each sequence's numbers of steps, burn-in steps and transitions.

        Past its end, a sequence begins again, so that a batch norm sees each of its steps about as often.
        """
        ring, stride, period = replay.ring, replay.num_envs, LENGTH - self._burn_in
        step_numbers = ring.extras[MEMORIES].buf.view(np.float32)[:, -1]
        drawn, numbers = ring.steps["index"][slots], step_numbers[slots].astype(np.int64)
        starts, heads = np.maximum(numbers - self._burn_in, 0) // period * period, ring.heads[drawn % stride]
        first = np.maximum(drawn - (numbers - starts) * stride, heads - ring.capacity)
        ahead, skipped = np.arange(length)[:, None], np.where(starts > 0, self._burn_in, 0)
        indices, expected = first + ahead * stride, step_numbers[first % ring.size].astype(np.int64) + ahead
        goes_on = np.logical_and.accumulate((indices < heads) & (step_numbers[indices % ring.size] == expected))
        is_own = (ahead >= skipped) & (expected < starts + LENGTH)
        is_usable, lengths = goes_on & is_own & (replay.sampler.leaves[indices % ring.size] > 0), goes_on.sum(axis=0)
        return first + ahead % lengths * stride, lengths, skipped, is_usable.sum(axis=0)
