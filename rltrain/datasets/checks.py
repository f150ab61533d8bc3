"""Checks logged steps against a spec, and gives them the form that a sampler's have."""

import logging
import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.base.errors import SettingError
from rltrain.base.trees import Array, Tree, TreePath, descend, leaves, tree_map, walk
from rltrain.data.actions import ActionPart
from rltrain.data.spaces import EnvSpec, integer_bounds, leaf_name, space_tree
from rltrain.data.trajectory import TrajectoryBlock
from rltrain.datasets.pieces import KEY, Piece, fault_at

log = logging.getLogger(__name__)

# In units of half an action's range: what float32 makes of a bound.
_ROUNDING = 1e-6


def check_same_spaces(data: EnvSpec, env: EnvSpec, frame_stack: int, has_own_bounds: bool) -> None:
    """An observation's bounds and dtype may differ, and so may an action's under `env.action_bounds`."""

    def layout(space: Any, is_stacked: bool) -> Any:
        counts = integer_bounds(space) if frame_stack == 1 else None
        return space.shape[is_stacked:], counts and np.ravel(counts).tolist()

    ours, theirs = (
        {leaf_name(path): (layout(leaf, is_stacked), leaf) for path, leaf in walk(space_tree(spec.observation_space))}
        for spec, is_stacked in ((data, False), (env, frame_stack > 1))
    )
    for name in ours | theirs:
        if name not in ours or name not in theirs or ours[name][0] != theirs[name][0]:
            mine, other = (side[name][1] if name in side else "missing" for side in (ours, theirs))
            raise SettingError(KEY, f"the spaces differ: {name} is {mine} in the data, and {other} in the env.")
    first, second = (dict(walk(spec.actions.parts)) for spec in (data, env))
    if first.keys() != second.keys() or not all(_is_alike(first[key], second[key], has_own_bounds) for key in first):
        raise SettingError(
            KEY, f"the action spaces differ: it is {data.action_space} in the data, and {env.action_space} in the env."
        )


def _is_alike(first: ActionPart, second: ActionPart, has_own_bounds: bool) -> bool:
    if (first.space.shape, first.choices) != (second.space.shape, second.choices):
        return False
    are_free = has_own_bounds and not first.choices
    return are_free or np.allclose([first.low, first.high], [second.low, second.high], rtol=_ROUNDING, atol=0)


class BlockMaker:
    """Takes a data set's pieces in order. `spec` is the agent's, so its observations are stacks if `frame_stack` says so."""

    def __init__(self, spec: EnvSpec, has_masks: bool, frame_stack: int) -> None:
        self._spec, self._has_masks, self._stack = spec, has_masks, frame_stack
        self._spaces = space_tree(spec.observation_space)
        self._history: Tree = None
        """The frames before the next piece's first."""
        self._final_lengths: set[int | None] = set()
        self._terminations = 0

    def block_of(self, piece: Piece) -> TrajectoryBlock:
        if not (steps := len(piece.rewards)):
            self._history = None
            return TrajectoryBlock(self._spec, 1, self._has_masks)

        def refuse(is_bad: Array, problem: Callable[[int], str]) -> None:
            if is_bad.any():
                row = int(is_bad.reshape(len(is_bad), -1).any(axis=1).argmax())
                raise fault_at(piece.episode, piece.first_step + row, problem(row))

        parts = iter([self._observations(piece, *pair, refuse) for pair in walk(self._spaces)])
        frames = tree_map(lambda _: next(parts), self._spaces)
        observations = self._stacked(frames, piece) if self._stack > 1 else frames
        actions = self._actions(piece, refuse)
        with np.errstate(over="ignore"):
            rewards = _column(piece, "the reward", piece.rewards, (), steps).astype(np.float32)
        refuse(~np.isfinite(rewards), lambda row: f"the reward is {piece.rewards[row]}, which is no finite float32")
        masks = self._masks(piece, actions, refuse) if self._has_masks else None
        is_last, never = np.arange(steps) == steps - 1, np.zeros(steps, np.bool_)
        columns = {
            **dict(zip(("states", "masks"), tree_map(itemgetter(slice(-1)), (observations, masks)), strict=True)),
            **dict(
                zip(
                    ("next_states", "next_masks"),
                    tree_map(itemgetter(slice(1, None)), (observations, masks)),
                    strict=True,
                )
            ),
            **{name: is_last & (piece.ending == name) for name in ("terminated", "truncated")},
            "actions": actions,
            "rewards": rewards,
            "same_seat": ~never,
            "dropped": never,
            "cut_before": never,
        }
        if piece.ending == "terminated":
            self._terminations += 1
            self._final_lengths.add(piece.first_step + steps)
        return TrajectoryBlock.of(self._spec, tree_map(lambda column: column[:, None], columns))

    def warn_of_time_limits(self, episodes: int) -> None:
        """Call it after the last piece. One episode may have been left open."""
        if self._terminations >= max(2, episodes - 1) and len(self._final_lengths) == 1 and self._final_lengths != {1}:
            log.warning(
                "%s: every episode ends after %d steps, flagged as terminal. If that is a time limit, flag it as one "
                "(timeouts, or Minari's truncations), or values will be wrong near the end.", KEY, *self._final_lengths,
            )  # fmt: skip

    def _observations(self, piece: Piece, path: TreePath, space: Any, refuse: Callable[..., None]) -> Array:
        name, shape = leaf_name(path), space.shape[self._stack > 1 :]
        saved = _column(piece, name, _part(piece, name, piece.observations, path), shape, len(piece.rewards) + 1)
        with np.errstate(over="ignore", invalid="ignore"):
            values = saved.astype(space.dtype, copy=False)
        if space.dtype.kind == "f":
            refuse(~np.isfinite(values), lambda row: f"{name} holds NaN or infinity: {saved[row]}")
            return values
        low, high = integer_bounds(space) or ((0, 2) if isinstance(space, spaces.MultiBinary) else (-np.inf, np.inf))
        low, high = (np.asarray(bound)[0] if self._stack > 1 and np.ndim(bound) else bound for bound in (low, high))
        is_bad = (values != saved) | (values < low) | (values >= high)
        refuse(is_bad, lambda row: f"{name} is {saved[row]}, which is outside {space}")
        return values

    def _stacked(self, frames: Tree, piece: Piece) -> Tree:
        """As `StackedEngine` does, with no copy for each stack."""
        history = self._history or tree_map(lambda part: part[:1].repeat(self._stack - 1, axis=0), (frames,))
        padded = tree_map(lambda *both: np.concatenate(both), history, (frames,))
        self._history = None if piece.ending else tree_map(lambda part: part[-self._stack : -1], padded)
        windows = np.lib.stride_tricks.sliding_window_view
        return tree_map(lambda part: np.moveaxis(windows(part, self._stack, axis=0), -1, 1), padded[0])

    def _actions(self, piece: Piece, refuse: Callable[..., None]) -> Array:
        layout = self._spec.actions.layout
        rows = np.zeros((len(piece.rewards), len(layout.choices) + layout.amounts))
        for path, part in walk(self._spec.actions.parts):
            name = leaf_name(path).replace("observation", "action", 1)
            saved = _column(piece, name, _part(piece, name, piece.actions, path), part.space.shape, len(rows))
            values, slack = (
                saved.astype(np.float64),
                0 if part.choices else _ROUNDING * (part.radius + abs(part.centre)),
            )
            is_inside = np.isfinite(values) & (part.low - slack <= values) & (values <= part.high + slack)
            is_bad = ~is_inside | (part.is_whole & (values != values.round()))
            refuse(is_bad, lambda row, n=name, s=saved, p=part: f"{n} is {s[row]}, which is outside {p.space}")
            rows[:, part.columns] = part.from_env(values.clip(part.low, part.high))
            is_far = np.abs(rows[:, part.columns]) > (np.inf if part.is_bounded else 1)
            refuse(
                is_far, lambda row, n=name, s=saved: f"{n} is {s[row]}, and unbounded. Add env.action_bounds=[LOW,HIGH]"
            )
        return rows.reshape(len(rows), *(layout.space.shape or ())).astype(layout.space.dtype)

    def _masks(self, piece: Piece, actions: Array, refuse: Callable[..., None]) -> Array:
        """The last may be missing. With none, every action counts as legal."""
        masks = np.ones((len(actions) + 1, self._spec.mask_size), np.uint8)
        if piece.masks is None:
            return masks
        if (rows := len(leaves(piece.masks)[0])) not in (len(actions), len(masks)):
            raise fault_at(piece.episode, piece.first_step, f"there are {rows} masks for {len(actions)} steps")
        for row in range(rows):
            try:
                masks[row] = self._spec.actions.flat_mask(tree_map(itemgetter(row), piece.masks))
            except ValueError as error:
                raise fault_at(piece.episode, piece.first_step + row, f"the mask does not fit: {error}") from None
        is_legal = self._spec.actions.layout.are_legal(actions, masks[:-1])
        refuse(~is_legal, lambda row: f"the mask forbids the action {tree_map(itemgetter(row), piece.actions)}")
        return masks


def _part(piece: Piece, name: str, tree: Tree, path: TreePath) -> Any:
    if path and not isinstance(tree, dict | tuple):
        raise SettingError(KEY, f"the env has {name}, and the data has one plain array. Nested spaces need Minari.")
    try:
        return descend(tree, path)
    except (KeyError, IndexError):
        raise fault_at(piece.episode, piece.first_step, f"{name} is missing") from None


def _column(piece: Piece, name: str, values: Any, shape: tuple[int, ...], rows: int) -> Array:
    """Axes of length 1 may be added or left out."""
    array = np.asarray(values)
    if [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1] or array.dtype.kind not in "biuf":
        problem = f"{name} is {array.dtype} of shape {array.shape[1:]}, and its space has shape {shape}"
        raise fault_at(piece.episode, piece.first_step, problem)
    if array.size != rows * math.prod(shape):
        raise fault_at(
            piece.episode, piece.first_step + min(rows, len(array)), f"{name} has {len(array)} rows, not {rows}"
        )
    return array.reshape(rows, *shape)
