"""Checks logged steps against a spec, and gives them the form that a sampler's have."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.datasets.audit import ActionAudit, ObservationAudit, OutcomeAudit
from rltrain.datasets.columns import is_one_hot
from rltrain.datasets.pieces import KEY, Piece
from rltrain.specs.actions import ActionPart
from rltrain.specs.spaces import EnvSpec, integer_bounds, leaf_name, space_tree
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array, Tree, TreePath, descend, leaves, tree_map, walk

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
    if (first.space.shape, first.discrete_sizes) != (second.space.shape, second.discrete_sizes):
        return False
    are_free = has_own_bounds and not first.discrete_sizes
    return are_free or np.allclose([first.low, first.high], [second.low, second.high], rtol=_ROUNDING, atol=0)


class StepChecker:
    """Takes a data set's pieces in order. `spec` describes single frames, even if the agent sees stacks."""

    def __init__(self, spec: EnvSpec, has_masks: bool, clips_actions: bool = False) -> None:
        self._spec, self._has_masks, self._clips_actions = spec, has_masks, clips_actions
        self._spaces = space_tree(spec.observation_space)
        self._observation_audits = {
            path: ObservationAudit(leaf_name(path), space)
            for path, space in walk(self._spaces)
            if isinstance(space, spaces.Box) and space.dtype.itemsize > 1
        }
        self._action_audits = {
            path: ActionAudit(_action_name(path), part)
            for path, part in walk(spec.actions.parts)
            if not part.discrete_sizes
        }
        self._outcome_audit = OutcomeAudit()

    def columns_of(self, piece: Piece) -> dict[str, Any]:
        """The piece in the agent's form, under `TrajectoryBlock`'s names."""
        pairs = {path: self._observations(piece, path, space) for path, space in walk(self._spaces)}
        states, next_states = (self._as_tree([pair[side] for pair in pairs.values()]) for side in (0, 1))
        actions = self._actions(piece)
        saved = _column(piece, "the reward", piece.rewards, ())
        with np.errstate(over="ignore"):
            rewards = saved.astype(np.float32)
        _refuse(piece, ~np.isfinite(rewards), lambda row: f"the reward is {saved[row]}, which is no finite float32")
        self._outcome_audit.add(piece, saved)
        masks = self._masks(piece, actions) if self._has_masks else None
        return {
            "states": states,
            "next_states": next_states,
            "masks": None if masks is None else masks[:-1],
            "next_masks": None if masks is None else masks[1:],
            "actions": actions,
            "rewards": rewards,
            "terminated": piece.terminated,
            "truncated": piece.truncated,
        }

    def audit(self, episodes: int, learns_from_rewards: bool) -> None:
        """Call it after the last piece."""
        for observations in self._observation_audits.values():
            observations.finish()
        for actions in self._action_audits.values():
            actions.finish()
        if learns_from_rewards:
            self._outcome_audit.finish(episodes)

    def _as_tree(self, arrays: list[Array]) -> Tree:
        remaining = iter(arrays)
        return tree_map(lambda _: next(remaining), self._spaces)

    def _observations(self, piece: Piece, path: TreePath, space: Any) -> list[Array]:
        """One leaf of the observations, and of the next ones."""
        name, pair = leaf_name(path), []
        for ahead, tree in enumerate((piece.observations, piece.next_observations)):
            saved = _column(piece, name, _part(piece, name, tree, path), space.shape)
            pair.append(_as_dtype_of(space, piece, name, saved, ahead))
            if audit := self._observation_audits.get(path):
                # Any other next observation is the following row's observation.
                rows = np.flatnonzero(piece.terminated | piece.truncated) if ahead else np.arange(len(saved))
                audit.add(piece, saved[rows], rows, ahead)
        return pair

    def _actions(self, piece: Piece) -> Array:
        layout = self._spec.actions.layout
        rows = np.zeros((len(piece.rows), len(layout.discrete_sizes) + layout.continuous_dims))
        for path, part in walk(self._spec.actions.parts):
            rows[:, part.columns] = self._action_part(piece, path, part)
        return rows.reshape(len(rows), *(layout.space.shape or ())).astype(layout.space.dtype)

    def _action_part(self, piece: Piece, path: TreePath, part: ActionPart) -> Array:
        name = _action_name(path)
        logged = np.asarray(_part(piece, name, piece.actions, path))
        if logged.shape[1:] == part.discrete_sizes and part.discrete_sizes > (1,) and logged.ndim == 2:
            _refuse(piece, ~is_one_hot(logged), lambda row: f"{name} is {logged[row]}, which is not one-hot")
            logged = part.low.item() + logged.argmax(axis=1)
        saved = _column(piece, name, logged, part.space.shape)
        values = saved.astype(np.float64)

        def outside(row: int) -> str:
            return f"{name} is {saved[row]}, which is outside {part.space}"

        _refuse(piece, ~np.isfinite(values) | (part.is_whole & (values != values.round())), outside)
        slack = 0 if part.discrete_sizes else _ROUNDING * (part.radius + abs(part.centre))
        if part.space.dtype == np.float64:
            slack = np.minimum(slack, 0.01 * part.radius)
        is_outside = (values < part.low - slack) | (values > part.high + slack)
        if not (audit := self._action_audits.get(path)):
            _refuse(piece, is_outside, outside)
        else:
            audit.add(values, is_outside)
            if not self._clips_actions:
                cure = "If the env clips its actions, add data.clip_actions=true"
                _refuse(piece, is_outside, lambda row: f"{outside(row)}. {audit.scaling_hint() or cure}")
        scaled = part.from_env(values.clip(part.low, part.high))
        is_far = np.abs(scaled) > (np.inf if part.is_bounded else 1)
        _refuse(piece, is_far, lambda row: f"{name} is {saved[row]}, and unbounded. Add env.action_bounds=[LOW,HIGH]")
        return scaled

    def _masks(self, piece: Piece, actions: Array) -> Array:
        """With one more row than the piece. Where there is none, every action counts as legal."""
        masks = np.ones((len(actions) + 1, self._spec.mask_size), np.uint8)
        if piece.masks is None:
            return masks
        if (rows := len(leaves(piece.masks)[0])) not in (len(actions), len(masks)):
            raise piece.fault(0, f"there are {rows} masks for {len(actions)} steps")
        for row in range(rows):
            try:
                masks[row] = self._spec.actions.flat_mask(tree_map(itemgetter(row), piece.masks))
            except ValueError as error:
                raise piece.fault(0, f"the mask does not fit: {error}", steps_ahead=row) from None
        is_legal = self._spec.actions.layout.are_legal(actions, masks[:-1])
        _refuse(piece, ~is_legal, lambda row: f"the mask forbids the action {tree_map(itemgetter(row), piece.actions)}")
        return masks


def _as_dtype_of(space: Any, piece: Piece, name: str, saved: Array, steps_ahead: int) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        values: Array = saved.astype(space.dtype, copy=False)
    if space.dtype.kind == "f":
        _refuse(piece, ~np.isfinite(values), lambda row: f"{name} holds NaN or infinity: {saved[row]}", steps_ahead)
        return values
    low, high = integer_bounds(space) or ((0, 2) if isinstance(space, spaces.MultiBinary) else (-np.inf, np.inf))
    is_bad = (values != saved) | (values < low) | (values >= high)
    _refuse(piece, is_bad, lambda row: f"{name} is {saved[row]}, which is outside {space}", steps_ahead)
    return values


def _refuse(piece: Piece, is_bad: Array, problem: Callable[[int], str], steps_ahead: int = 0) -> None:
    if is_bad.any():
        row = int(is_bad.reshape(len(is_bad), -1).any(axis=1).argmax())
        raise piece.fault(row, problem(row), steps_ahead)


def _action_name(path: TreePath) -> str:
    return leaf_name(path).replace("observation", "action", 1)


def _part(piece: Piece, name: str, tree: Tree, path: TreePath) -> Any:
    if path and not isinstance(tree, dict | tuple):
        raise SettingError(KEY, f"the env has {name}, and the data has one plain array. Nested spaces need Minari.")
    try:
        return descend(tree, path)
    except (KeyError, IndexError):
        raise piece.fault(0, f"{name} is missing") from None


def _column(piece: Piece, name: str, values: Any, shape: tuple[int, ...]) -> Array:
    """Axes of length 1 may be added or left out."""
    array, rows = np.asarray(values), len(piece.rows)
    if [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1] or array.dtype.kind not in "biuf":
        raise piece.fault(0, f"{name} is {array.dtype} of shape {array.shape[1:]}, and its space has shape {shape}")
    if array.size != rows * math.prod(shape):
        raise piece.fault(0, f"{name} has {len(array)} rows, not {rows}", steps_ahead=min(rows, len(array)))
    return array.reshape(rows, *shape)
