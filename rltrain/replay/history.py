"""Gathers each transition's history from the steps before it in the ring, so history takes no room of its own."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from rltrain.networks.history import History
from rltrain.replay import kernels
from rltrain.replay.ring import Ring
from rltrain.replay.views import Transitions
from rltrain.specs.batch import MEMORIES, NEXT_MEMORIES, TransitionBatch, aligned_zeros
from rltrain.specs.spaces import EnvSpec, allocate
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.trees import Array, Tree, leaves, tree_map

if TYPE_CHECKING:
    from rltrain.replay.buffer import ReplayBuffer

_RELABEL_EVERY = 4


class TransitionsWithHistory(Transitions):
    """`batch.extras` has the carry of each state and of each next state."""

    def __init__(self, history: History, relabels_as_first: bool = False) -> None:
        """Under `env.max_action_change`, only an episode's first action is free, and there are few to learn it from.

        If the previous action does nothing but limit the next, any transition could have been an episode's first. With
        `relabels_as_first`, a share of each batch is presented so.
        """
        super().__init__()
        self._history, self._relabels_as_first = history, relabels_as_first

    def extend(self, replay: "ReplayBuffer", batch: TransitionBatch) -> None:
        carries = aligned_zeros((2, len(batch.indices), self._history.size), np.float32)
        batch.attach(extras=dict(zip((MEMORIES, NEXT_MEMORIES), map(torch.from_numpy, carries), strict=True)))

    def read(self, replay: "ReplayBuffer", slots: Array, frames: Array, out: TransitionBatch) -> None:
        super().read(replay, slots, frames, out)
        ring, first, lengths = replay.ring, out.arrays.indices, np.zeros_like(slots)
        kernels.count_steps_ahead(ring.steps, ring.heads, slots, replay.n_step, lengths)
        indices = np.concatenate([first, first + lengths * ring.num_envs])
        both = carries_before(ring, self._history, indices, first_continued=len(first))
        if self._relabels_as_first:
            both[: len(first) : _RELABEL_EVERY] = 0
        out.extras[MEMORIES].numpy()[:], out.extras[NEXT_MEMORIES].numpy()[:] = both[: len(first)], both[len(first) :]


def carries_before(ring: Ring, history: History, indices: Array, first_continued: int | None = None) -> Array:
    """The carry with which each of these steps was taken, or will be. Steps that have left the ring count as missing.

    From row `first_continued` on, it is the carry after the step before, even if that step ended its episode.
    """
    stride = ring.num_envs
    earlier = indices[:, None] - stride * np.arange(1, history.steps + 1)
    slots, oldest = earlier % ring.size, np.maximum(ring.heads[indices % stride] - ring.capacity, 0)
    # After a cut, which may set no flag, the step's next frame has moved to the pool.
    goes_on = ring.steps["next_frame"][slots] == (slots + stride) % ring.size
    goes_on &= ring.steps["flags"][slots] & kernels.EPISODE_END == 0
    if first_continued is not None:
        goes_on[first_continued:, 0] = True
    is_own = np.logical_and.accumulate(goes_on & (earlier >= oldest[:, None]), axis=1)
    actions = ring.actions.sample(slots[:, : history.actions]).reshape(len(slots), history.actions, -1)
    parts = [actions * is_own[:, : history.actions, None]]
    if history.changes:
        observed = leaves(_frames(ring, history.spec, slots[:, : history.changes].ravel())[0])
        flat = [observed[position].reshape(len(slots), history.changes, -1) for position in history.parts]
        parts.append(np.concatenate(flat, axis=2) * is_own[:, : history.changes, None])
    columns = [*(part.reshape(len(slots), -1) for part in parts), is_own.sum(axis=1, keepdims=True)]
    return np.concatenate(columns, axis=1, dtype=np.float32)


def newest_steps(ring: Ring, history: History, counts: Array) -> TrajectoryBlock:
    """The last `counts[env]` steps of each env, as a block of one env whose `states` are extended by their history."""
    stride, indices = ring.num_envs, np.concatenate(ring.newest_indices(counts))
    slots = indices % ring.size
    steps, columns = ring.steps[slots], {"actions": ring.actions.sample(slots), "rewards": ring.steps["reward"][slots]}
    for prefix, addresses, later in (("", slots, 0), ("next_", steps["next_frame"].astype(np.int64), stride)):
        observations, columns[f"{prefix}masks"] = _frames(ring, history.spec, addresses)
        carries = carries_before(ring, history, indices + later, first_continued=0 if later else None)
        extended = history.extend(*tree_map(torch.from_numpy, (observations, carries)))
        columns[f"{prefix}states"] = tree_map(torch.Tensor.numpy, extended)
    has_ended, never = steps["flags"] & kernels.EPISODE_END > 0, np.zeros(len(slots), np.bool_)
    columns["terminated"] = steps["flags"] & kernels.TERMINATED > 0
    columns |= {"truncated": has_ended & ~columns["terminated"], "same_seat": ~never}
    columns |= {"dropped": never, "cut_before": never}
    return TrajectoryBlock.of(history.spec, tree_map(lambda column: column[:, None], columns))


def with_recorded_history(block: TrajectoryBlock, history: History) -> TrajectoryBlock:
    """A rollout's steps, as a block of one env whose `states` are extended by the carries that were recorded."""
    columns = tree_map(lambda column: column.reshape(-1, *column.shape[2:]), block.state_dict())
    extended = history.extend(*tree_map(torch.from_numpy, (columns["states"], columns[MEMORIES])))
    columns["states"] = tree_map(torch.Tensor.numpy, extended)
    return TrajectoryBlock.of(history.spec, tree_map(lambda column: column[:, None], columns))


def _frames(ring: Ring, spec: EnvSpec, addresses: Array) -> tuple[Tree, Array | None]:
    """The observations, and any masks."""
    masks = np.zeros((len(addresses), size), np.bool_) if (size := ring.frames.mask_size) else None
    frames = allocate(spec.observation_space, len(addresses)), masks
    ring.frames.read(addresses, [part.reshape(-1).view(np.uint8) for part in leaves(frames)])
    return frames
