"""Stores a sampler's rounds with recorded kernel calls, since its block keeps the same arrays from round to round."""

import numpy as np

from rltrain.backends.native.calls import NativeCall
from rltrain.replay.compiling import Recording
from rltrain.replay.ring import Ring
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.trees import Array, leaves


def columns_of(block: TrajectoryBlock) -> tuple[list[Array], list[Array], list[Array]]:
    """As the ring takes them: the states, the next states, and the rest."""
    others = [block.actions, block.rewards, block.terminated, block.truncated, block.same_seat]
    return leaves((block.states, block.masks)), leaves((block.next_states, block.next_masks)), others


class SpanWriter:
    def __init__(self, ring: Ring) -> None:
        self._ring, self._span = ring, np.zeros(2, np.int64).data
        self._rewards: Array | None = None
        """That column of the last block. When a block grows, all of its columns are replaced together."""
        self._n_step = 0
        """That of the recording, or 0 while there is none."""
        self._call: NativeCall | None = None

    def store(self, block: TrajectoryBlock) -> bool:
        """Takes a regular block of all envs. Returns false, with nothing stored, if its arrays are new or do not suit."""
        ring, span = self._ring, self._span
        if block.rewards is not self._rewards:
            # Recording would cost more than it saves for a block that comes only once.
            self._rewards, self._n_step = block.rewards if block.length else None, 0
            return False
        if self._n_step != ring.n_step:
            self._record(block)
        if not self._call:
            return False
        step, ring.has_changed = 0, True
        while step < block.length:
            span[0], span[1] = step, block.length
            self._call()
            if (step := span[1]) < block.length:
                before, after, others = ([array[step] for array in arrays] for arrays in columns_of(block))
                ring.store(ring.all_envs, before, after, *others)
                step += 1
        return True

    def _record(self, block: TrajectoryBlock) -> None:
        recording, (before, after, others) = Recording(), columns_of(block)
        self._call, self._n_step = None, self._ring.n_step
        if self._ring.takes_spans_of(before, after, *others):
            self._ring.store_span(np.asarray(self._span), recording, before, after, *others)
            self._call = recording.as_one()
