"""Groups checked steps into the blocks that replay and the normaliser take."""

import itertools
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from rltrain.specs.spaces import EnvSpec
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.trees import Array, Tree, tree_map

# Shuffled transitions and a bandit's episodes would make a block of each row, and each block has a fixed cost.
_SHORT_EPISODE, _MANY_EPISODES = 3, 100


class BlockMaker:
    """Takes a data set's steps in order. `spec` is the agent's, so its observations are stacks if `frame_stack` says so."""

    def __init__(self, spec: EnvSpec, frame_stack: int) -> None:
        self._spec, self._stack = spec, frame_stack
        self._history: Tree = None
        """The frames before the next block's first, if its episode has begun."""

    def blocks_of(self, columns: dict[str, Any], is_held_out: Array) -> Iterator[tuple[TrajectoryBlock, bool]]:
        """A block for each episode, or one for many very short ones, and whether it is held out."""
        count = len(is_held_out)
        edges = np.unique([0, count, *(np.flatnonzero(columns["terminated"] | columns["truncated"]) + 1)])
        groups: list[Any]
        if self._stack == 1 and len(edges) > max(_MANY_EPISODES, count / _SHORT_EPISODE):
            groups = [rows for rows in (~is_held_out, is_held_out) if rows.any()]
        else:
            groups = [slice(*pair) for pair in itertools.pairwise(edges)]
        for rows in groups:
            yield self._block(tree_map(itemgetter(rows), columns)), bool(is_held_out[rows][0])

    def _block(self, columns: dict[str, Any]) -> TrajectoryBlock:
        if self._stack > 1:
            columns["states"], columns["next_states"] = self._stacked(columns)
        never = np.zeros(len(columns["rewards"]), np.bool_)
        columns |= {"same_seat": ~never, "dropped": never, "cut_before": never}
        return TrajectoryBlock.of(self._spec, tree_map(lambda column: column[:, None], columns))

    def _stacked(self, columns: dict[str, Any]) -> tuple[Tree, Tree]:
        """As `StackedEngine` does, with no copy for each stack."""
        if self._history is None:
            self._history = tree_map(lambda frames: frames[:1].repeat(self._stack - 1, axis=0), columns["states"])
        padded = tree_map(
            lambda earlier, frames, later: np.concatenate([earlier, frames, later[-1:]]),
            *(self._history, columns["states"], columns["next_states"]),
        )
        has_ended = columns["terminated"][-1] or columns["truncated"][-1]
        self._history = None if has_ended else tree_map(lambda frames: frames[-self._stack : -1], padded)
        windows = np.lib.stride_tricks.sliding_window_view
        stacks = tree_map(lambda frames: np.moveaxis(windows(frames, self._stack, axis=0), -1, 1), padded)
        return tree_map(lambda part: part[:-1], stacks), tree_map(lambda part: part[1:], stacks)
