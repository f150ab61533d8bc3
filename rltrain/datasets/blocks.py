"""Reads a data set as the blocks of steps that replay and the normaliser take from a sampler."""

import itertools
import logging
import math
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from rltrain.datasets.checks import ActionReader, ObservationReader, RewardReader, read_masks
from rltrain.datasets.dataset import KEY, DataSet, Transitions
from rltrain.specs.action_limit import ActionLimit
from rltrain.specs.spaces import EnvSpec, space_tree
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array, Tree, leaves, tree_map, walk

log = logging.getLogger(__name__)

_HELD_OUT_EVERY = 10
# Each block has a fixed cost, and shuffled transitions or a bandit's episodes would make a block of each row.
_SHORT_EPISODE, _MANY_EPISODES = 3, 100
# A logger's rounding may take a change a little past the limit.
_LIMIT_SLACK, _MOST_JUMPS = 1.05, 0.1


class BlockReader:
    action_limit: ActionLimit | None = None

    def __init__(
        self, data: DataSet, spec: EnvSpec, frame_stack: int = 1, has_masks: bool = False, clips_actions: bool = False
    ) -> None:
        """`spec` is the agent's, so its observations are stacks if `frame_stack` is above 1."""
        self._data, self._spec, self._stack, self._has_masks = data, spec, frame_stack, has_masks
        frames = space_tree(spec.unstacked(frame_stack).observation_space)
        names = iter(data.observation_names)
        readers = (
            ObservationReader(path, leaf, list(itertools.islice(names, math.prod(leaf.shape))))
            for path, leaf in walk(frames)
        )
        self._observations = tree_map(lambda _: next(readers), frames)
        self._actions = [ActionReader(path, part, clips_actions) for path, part in walk(spec.actions.parts)]
        self._rewards, self._jumps = RewardReader(), 0
        self._earlier_frames: Tree = None
        """The frames before the next block's first, if its episode has begun."""

    def blocks(self, holds_out: bool = False) -> Iterator[tuple[TrajectoryBlock, bool]]:
        """Consecutive steps of one episode, or many very short episodes, and whether they are held out.

        Every tenth episode is held out, counting back from the last. If that is over a quarter of the steps, the last
        tenth of the steps is held out instead.
        """
        lengths, total = self._data.lengths, int(self._data.lengths.sum())
        is_chosen = (np.arange(len(lengths))[::-1] % _HELD_OUT_EVERY == 0) & holds_out
        border = total - total // _HELD_OUT_EVERY if lengths[is_chosen].sum() > total / 4 else None
        for chunk, columns in self._cut_at_jumps((chunk, self._columns(chunk)) for chunk in self._data.chunks()):
            if border is None:
                is_held_out = is_chosen[self._data.locate(chunk.rows)[0]]
            else:
                is_held_out = chunk.rows >= border
                columns["truncated"] = columns["truncated"] | (chunk.rows == border - 1)
            edges = np.unique([0, len(chunk.rows), *(np.flatnonzero(chunk.terminated | columns["truncated"]) + 1)])
            groups: list[Any]
            if self._stack == 1 and len(edges) > max(_MANY_EPISODES, len(chunk.rows) / _SHORT_EPISODE):
                groups = [rows for rows in (~is_held_out, is_held_out) if rows.any()]
            else:
                groups = [slice(*pair) for pair in itertools.pairwise(edges)]
            for rows in groups:
                yield self._block(tree_map(itemgetter(rows), columns)), bool(is_held_out[rows][0])

    def audit(self, learns_from_rewards: bool) -> None:
        """Call it after the last block."""
        for reader in (*leaves(self._observations), *self._actions):
            reader.audit()
        if learns_from_rewards:
            self._rewards.audit(len(self._data.lengths))
        found = f"{self._jumps:,} of the {(total := self._data.lengths.sum()):,} logged actions"
        if self._jumps > _MOST_JUMPS * total:
            raise SettingError("env.max_action_change", f"{found} break it, so the logs show another task. Raise it.")
        if self._jumps:
            log.warning("%s: %s break env.max_action_change. Each counts as the first of an episode.", KEY, found)

    def _cut_at_jumps(self, chunks: Iterator[tuple[Transitions, Any]]) -> Iterator[tuple[Transitions, Any]]:
        """Truncates an episode before each action that breaks the limit, since only a first action may do so."""
        if not self.action_limit:
            yield from chunks
            return
        for this, later in itertools.pairwise(itertools.chain(chunks, [None])):
            assert this
            chunk, columns = this
            following = later[1]["actions"][:1] if later else columns["actions"][-1:]
            shares = self.action_limit.shares_used(np.concatenate([columns["actions"], following]))
            jumps = (shares > _LIMIT_SLACK) & ~(chunk.terminated | chunk.truncated)
            self._jumps += int(jumps.sum())
            yield chunk, columns | {"truncated": chunk.truncated | jumps}

    def _columns(self, chunk: Transitions) -> dict[str, Any]:
        states = tree_map(lambda reader: reader.read(chunk, steps_ahead=0), self._observations)
        next_states = tree_map(lambda reader: reader.read(chunk, steps_ahead=1), self._observations)
        parts = [reader.read(chunk) for reader in sorted(self._actions, key=lambda reader: reader.part.columns.start)]
        space, never = self._spec.agent_action_space, np.zeros(len(chunk.rows), np.bool_)
        actions = np.hstack(parts).reshape(len(never), *(space.shape or ())).astype(space.dtype)
        masks, next_masks = read_masks(chunk, self._spec.actions, actions) if self._has_masks else (None, None)
        columns = {"states": states, "actions": actions, "rewards": self._rewards.read(chunk), "masks": masks}
        columns |= {"next_states": next_states, "next_masks": next_masks, "same_seat": ~never, "dropped": never}
        return columns | {"terminated": chunk.terminated, "truncated": chunk.truncated, "cut_before": never}

    def _block(self, columns: dict[str, Any]) -> TrajectoryBlock:
        if self._stack > 1:
            columns["states"], columns["next_states"] = self._stacked(columns)
        return TrajectoryBlock.of(self._spec, tree_map(lambda column: column[:, None], columns))

    def _stacked(self, columns: dict[str, Any]) -> tuple[Tree, Tree]:
        """Gives the stacks that `StackedEngine` would, as views of the single frames."""

        def pad(earlier: Array, frames: Array, later: Array) -> Array:
            return np.concatenate([earlier, frames, later[-1:]])

        if self._earlier_frames is None:
            self._earlier_frames = tree_map(lambda frames: frames[:1].repeat(self._stack - 1, 0), columns["states"])
        padded = tree_map(pad, self._earlier_frames, columns["states"], columns["next_states"])
        has_ended = columns["terminated"][-1] or columns["truncated"][-1]
        self._earlier_frames = None if has_ended else tree_map(lambda frames: frames[-self._stack : -1], padded)
        windows = np.lib.stride_tricks.sliding_window_view
        stacks = tree_map(lambda frames: np.moveaxis(windows(frames, self._stack, axis=0), -1, 1), padded)
        return tree_map(lambda part: part[:-1], stacks), tree_map(lambda part: part[1:], stacks)
