"""A view turns drawn slots into a batch. This one gives n-step transitions, and `sequences` has the other."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch

from rltrain.replay import kernels
from rltrain.specs.batch import TransitionBatch, aligned_zeros
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.trees import Array

if TYPE_CHECKING:
    from rltrain.replay.buffer import ReplayBuffer


class Transitions:
    def __init__(self, extras: Mapping[str, Array] | None = None) -> None:
        """`extras` has an example row of each column that `batch.extras` is to hold for a transition's first step."""
        self._extras = extras or {}
        self._scratch: tuple[Array, Array, Array] = (np.zeros(0),) * 3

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
        if len(self._scratch[0]) != (n := len(out.arrays.indices)):
            frames = np.zeros(2 * n, np.int64)
            self._scratch = np.zeros(n), frames[:n], frames
        uniform, slots, frames = self._scratch
        replay.sampler.draw(uniform, slots, out.arrays.weights)
        self.read(replay, slots, frames, out)
        return frames

    def read(self, replay: "ReplayBuffer", slots: Array, frames: Array, out: TransitionBatch) -> None:
        """Gathers the n-step transitions that begin at `slots`, which are the first half of `frames`."""
        ring, arrays = replay.ring, out.arrays
        kernels.n_step_returns(
            ring.steps, frames, ring.num_envs, replay.n_step, replay.gamma, replay.reward_clip,
            arrays.indices, arrays.rewards, arrays.dones, arrays.discounts,
        )  # fmt: skip
        ring.frames.read(frames, arrays.frame_bytes)
        ring.actions.sample_into(slots, arrays.action_bytes)
        for name in self._extras:
            out.extras[name].numpy()[:] = ring.extra(name, self._extras[name]).sample(slots)

    def share_errors(self, indices: Array, errors: Array) -> tuple[Array, Array]:
        """The transitions whose priorities follow from the last batch's errors, and the error of each."""
        return indices, errors
