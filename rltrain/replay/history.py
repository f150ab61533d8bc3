"""Gathers each transition's history from the steps before it in the ring, so history takes no room of its own."""

import itertools
from typing import TYPE_CHECKING

import numpy as np
import torch

from rltrain.networks.history import History
from rltrain.replay import kernels
from rltrain.replay.columns import as_numbers
from rltrain.replay.compiling import DIRECTLY, Run
from rltrain.replay.ring import Ring
from rltrain.replay.views import Transitions
from rltrain.specs.batch import MEMORIES, NEXT_MEMORIES, TransitionBatch, aligned_zeros, as_bytes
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

    def read(self, replay: "ReplayBuffer", slots: Array, frames: Array, out: TransitionBatch, run: Run) -> None:
        super().read(replay, slots, frames, out, run)
        ring, first, (none, lengths) = replay.ring, out.arrays.indices, np.zeros((2, len(slots)), np.int64)
        run(kernels.count_steps_ahead, ring.steps, ring.heads, slots, replay.n_step, lengths)
        before, after = (out.extras[name].numpy() for name in (MEMORIES, NEXT_MEMORIES))
        _gather(ring, self._history, first, none, False, _RELABEL_EVERY * self._relabels_as_first, before, run)
        _gather(ring, self._history, first, lengths, True, 0, after, run)


def carries_before(ring: Ring, history: History, indices: Array, is_continued: bool = False) -> Array:
    """The carry with which each of these steps was taken, or will be. Steps that have left the ring count as missing.

    If it `is_continued`, it is the carry after the step before, even if that step ended its episode.
    """
    carries = np.empty((len(indices), history.size), np.float32)
    _gather(ring, history, indices, np.zeros_like(indices), is_continued, 0, carries, DIRECTLY)
    return carries


def _gather(
    ring: Ring, history: History, indices: Array, ahead: Array, is_continued: bool, blank: int, carries: Array, run: Run
) -> None:
    rows, counts = len(indices), np.empty_like(indices)
    action_slots, frame_slots = (np.empty((rows, steps), np.int64) for steps in (history.actions, history.changes))
    found = action_slots, frame_slots, counts
    run(kernels.find_history, ring.steps, ring.heads, ring.capacity, indices, ahead, is_continued, blank, *found)
    actions = ring.actions.empty(action_slots.size)
    ring.actions.sample_into(action_slots.reshape(-1), as_bytes(actions), run)
    groups = [[actions.reshape(rows, history.actions, -1)]]
    if history.changes:
        observed = leaves(_frames(ring, history.spec, frame_slots.reshape(-1), run)[0])
        groups.append([observed[position].reshape(rows, history.changes, -1) for position in history.parts])
    start = 0
    for parts in groups:
        widths = [part.shape[2] for part in parts]
        for part, offset in zip(parts, itertools.accumulate(widths, initial=start), strict=False):
            run(kernels.copy_history, as_numbers(part, run), counts, offset, sum(widths), carries)
        start += parts[0].shape[1] * sum(widths)


def newest_steps(ring: Ring, form: History | EnvSpec, counts: Array) -> TrajectoryBlock:
    """The last `counts[env]` steps of each env, as a block of one env. A `History` extends its `states`."""
    spec = form.spec if isinstance(form, History) else form
    stride, indices = ring.num_envs, np.concatenate(ring.newest_indices(counts))
    slots = indices % ring.size
    steps, columns = ring.steps[slots], {"actions": ring.actions.sample(slots), "rewards": ring.steps["reward"][slots]}
    for prefix, addresses, later in (("", slots, 0), ("next_", steps["next_frame"].astype(np.int64), stride)):
        observations, columns[f"{prefix}masks"] = _frames(ring, spec, addresses)
        if isinstance(form, History):
            carries = carries_before(ring, form, indices + later, is_continued=later > 0)
            extended = form.extend(*tree_map(torch.from_numpy, (observations, carries)))
            observations = tree_map(torch.Tensor.numpy, extended)
        columns[f"{prefix}states"] = observations
    has_ended, never = steps["flags"] & kernels.EPISODE_END > 0, np.zeros(len(slots), np.bool_)
    columns["terminated"] = steps["flags"] & kernels.TERMINATED > 0
    columns |= {"truncated": has_ended & ~columns["terminated"], "same_seat": ~never}
    columns |= {"dropped": never, "cut_before": never}
    return TrajectoryBlock.of(spec, tree_map(lambda column: column[:, None], columns))


def with_recorded_history(block: TrajectoryBlock, history: History) -> TrajectoryBlock:
    """A rollout's steps, as a block of one env whose `states` are extended by the carries that were recorded."""
    columns = tree_map(lambda column: column.reshape(-1, *column.shape[2:]), block.state_dict())
    extended = history.extend(*tree_map(torch.from_numpy, (columns["states"], columns[MEMORIES])))
    columns["states"] = tree_map(torch.Tensor.numpy, extended)
    return TrajectoryBlock.of(history.spec, tree_map(lambda column: column[:, None], columns))


def _frames(ring: Ring, spec: EnvSpec, addresses: Array, run: Run = DIRECTLY) -> tuple[Tree, Array | None]:
    """The observations, and any masks."""
    masks = np.zeros((len(addresses), size), np.bool_) if (size := ring.frames.mask_size) else None
    frames = allocate(spec.observation_space, len(addresses)), masks
    ring.frames.read(addresses, [part.reshape(-1).view(np.uint8) for part in leaves(frames)], run)
    return frames
