"""Actions as agents see them, and the map from those to an env's.

Any action space is flattened into discrete and continuous dimensions. An agent's action is one row: the value of each
discrete dimension, counted from 0, and then the continuous dimensions, scaled so that their bounds are -1 and 1.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from gymnasium import spaces

from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import Array, Tree, descend, leaves, tree_map, walk

ActionKind: TypeAlias = Literal["discrete", "multi_discrete", "bounded", "unbounded", "hybrid"]

MOST_CATEGORIES = 1_000_000
# A Box of integers with more values than this is treated as continuous, and rounded.
_MOST_DISCRETE_VALUES = 32
# People write such numbers for "no bound".
_HUGE = 1e15


class HybridSpace(spaces.Box):
    """An agent's row that holds both discrete and continuous dimensions."""

    def __init__(self, discrete_sizes: tuple[int, ...], continuous_dims: int) -> None:
        self.discrete_sizes = discrete_sizes
        low = [0] * len(discrete_sizes) + [-1] * continuous_dims
        high = [n - 1 for n in discrete_sizes] + [1] * continuous_dims
        super().__init__(np.array(low, np.float32), np.array(high, np.float32), dtype=np.float32)


@dataclass(frozen=True)
class ActionLayout:
    discrete_sizes: tuple[int, ...]
    """The number of values of each discrete dimension."""
    continuous_dims: int

    @classmethod
    def of(cls, space: spaces.Space[Any]) -> "ActionLayout":
        """Of an env's action space, or of an agent's."""
        if isinstance(space, HybridSpace):
            return cls(space.discrete_sizes, space.shape[0] - len(space.discrete_sizes))
        return ActionMap(space).layout

    @cached_property
    def is_discrete(self) -> bool:
        """Whether the action is a single discrete dimension. A batch of such actions has no second axis."""
        return len(self.discrete_sizes) == 1 and not self.continuous_dims

    @cached_property
    def mask_size(self) -> int:
        """A mask has an entry for each value of each discrete dimension, in order."""
        return sum(self.discrete_sizes)

    @cached_property
    def mask_offsets(self) -> Array:
        return np.cumsum([0, *self.discrete_sizes[:-1]])

    @cached_property
    def space(self) -> spaces.Space[Any]:
        if self.discrete_sizes and self.continuous_dims:
            return HybridSpace(self.discrete_sizes, self.continuous_dims)
        if self.continuous_dims:
            return spaces.Box(-1, 1, (self.continuous_dims,), np.float32)
        return (
            spaces.Discrete(self.discrete_sizes[0])
            if self.is_discrete
            else spaces.MultiDiscrete(list(self.discrete_sizes))
        )

    def allow_an_action(self, masks: Array) -> Array:
        """For each row, whether every discrete dimension has a legal value."""
        legal = masks.view(np.bool_)
        if len(self.discrete_sizes) == 1:
            return np.asarray(legal.any(axis=1))
        return np.asarray(np.logical_or.reduceat(legal, self.mask_offsets, axis=1).all(axis=1))

    def are_legal(self, actions: Array, masks: Array) -> Array:
        chosen = actions.reshape(len(actions), -1)[:, : len(self.discrete_sizes)].astype(np.int64)
        return np.asarray(np.take_along_axis(masks, chosen + self.mask_offsets, axis=1).all(axis=1))

    def from_scores(self, scores: Array, continuous: Array) -> Array:
        """Actions whose discrete dimensions each take the value with the highest score."""
        best = [part.argmax(axis=1) for part in np.split(scores, self.mask_offsets[1:], axis=1) if part.size]
        return best[0] if self.is_discrete else np.column_stack([*best, *continuous.T]).astype(self.space.dtype)


class ActionPart:
    """One array of an env's action: `centre + radius * columns`, within `low` and `high`."""

    columns: slice

    def __init__(self, space: Any) -> None:
        self.space, self.size = space, math.prod(space.shape)
        self.low, self.high = bounds_of(space)
        low, high = self.low.astype(np.float64), self.high.astype(np.float64)
        self.is_whole = space.dtype.kind != "f"
        is_few = not isinstance(space, spaces.Box) or (self.is_whole and (high - low < _MOST_DISCRETE_VALUES).all())
        self.discrete_sizes = tuple(int(n) for n in (high - low + 1).flat) if is_few else ()
        bounded = (low > -_HUGE) & (high < _HUGE)
        if self.is_whole and space.dtype.itemsize >= 4:
            bounded &= high < np.iinfo(space.dtype).max
        self.is_bounded = bool(bounded.all())
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self.centre, self.radius = (low, np.ones_like(low)) if is_few else ((high + low) / 2, (high - low) / 2)
        self._shape, self._dtype = space.shape, space.dtype
        # NumPy is several times as fast on a few numbers if it need neither broadcast nor convert them.
        self._for_one = [np.asarray(array)[None] for array in (self.centre, self.radius, self.low, self.high)]

    def to_env(self, rows: Array) -> Array:
        centre, radius, low, high = self._for_one if len(rows) == 1 else (self.centre, self.radius, self.low, self.high)
        scaled = centre + radius * rows[:, self.columns].astype(np.float64).reshape(-1, *self._shape)
        if self.is_whole:
            return np.asarray(scaled.round().clip(low, high), self._dtype)
        clipped: Array = np.minimum(np.maximum(scaled.astype(self._dtype), low), high)
        return clipped

    def from_env(self, values: Array) -> Array:
        """A batch of the env's own values, as this part's columns."""
        return np.asarray((values - self.centre) / np.where(self.radius, self.radius, 1)).reshape(len(values), -1)

    def flat_mask(self, mask: Any) -> Array:
        if mask is None or not self.discrete_sizes:
            return np.ones(sum(self.discrete_sizes), np.bool_)
        flat = _raveled(mask)
        if isinstance(self.space, spaces.MultiBinary) and flat.size == self.size and flat.dtype != np.bool_:
            # As `MultiBinary.sample` has it: 0 and 1 force that value, and 2 leaves it free.
            if (others := flat[~np.isin(flat, (0, 1, 2))]).size:
                raise ValueError(f"it holds {others[0]}, but each entry for {self.space} must be 0, 1 or 2")
            return np.column_stack([flat != 1, flat != 0]).ravel()
        if flat.size != (needed := sum(self.discrete_sizes)):
            raise ValueError(f"{self.space} needs a mask with an entry for each of its {needed} discrete values")
        return flat


class ActionMap:
    def __init__(self, space: spaces.Space[Any]) -> None:
        self.parts: Tree = _parts_of(space)
        parts: list[ActionPart] = leaves(self.parts)
        start = 0
        for part in sorted(parts, key=lambda part: not part.discrete_sizes):
            part.columns, start = slice(start, start + part.size), start + part.size
        if not start:
            raise RltrainError(f"The action space {space} is empty.")
        sizes = tuple(n for part in parts for n in part.discrete_sizes)
        if sum(sizes) > MOST_CATEGORIES:
            raise RltrainError(
                f"The action space {space} has over {MOST_CATEGORIES:,} discrete values. Split it, with MultiDiscrete."
            )
        self.layout = ActionLayout(sizes, start - len(sizes))
        self.is_bounded = all(part.is_bounded for part in parts)
        self._start = int(space.start) if isinstance(space, spaces.Discrete) else None

    @property
    def kind(self) -> ActionKind:
        if not self.layout.continuous_dims:
            return "discrete" if self.layout.is_discrete else "multi_discrete"
        if self.layout.discrete_sizes:
            return "hybrid"
        return "bounded" if self.is_bounded else "unbounded"

    def to_env(self, actions: Array) -> Tree:
        """A batch of an agent's actions as the env takes them, in new arrays."""
        if self._start is not None:
            return actions + self._start if self._start else actions.copy()
        rows = actions.reshape(len(actions), -1)
        if isinstance(self.parts, ActionPart):
            return self.parts.to_env(rows)
        return tree_map(lambda part: part.to_env(rows), self.parts)

    def from_env(self, action: Tree) -> Array:
        """One action of the env's, as a row of float64. Raises `ValueError`."""
        row = np.zeros(len(self.layout.discrete_sizes) + self.layout.continuous_dims)
        for path, part in walk(self.parts):
            try:
                values = np.asarray(descend(action, path), np.float64).reshape(part.space.shape)
            except (KeyError, IndexError, TypeError, ValueError):
                raise ValueError(f"it does not have the shape of {part.space}") from None
            is_inside = (part.low <= values) & (values <= part.high) & (values == values.round())
            if not (is_inside if part.discrete_sizes else np.isfinite(values)).all():
                raise ValueError(f"it is outside {part.space}")
            row[part.columns] = part.from_env(values[None])[0]
        return row

    def flat_mask(self, mask: Any) -> Array:
        """One env's mask, which may be flat already or have the action's own structure. Raises `ValueError`."""
        if not isinstance(mask, dict) and (flat := _raveled(mask)).size == self.layout.mask_size:
            return boolean_mask(flat)
        try:
            if mask is None:
                raise ValueError("there is none")
            parts = [part.flat_mask(descend(mask, path)) for path, part in walk(self.parts) if part.discrete_sizes]
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"it needs {self.layout.mask_size} entries, or one for each discrete part") from None
        return boolean_mask(np.concatenate(parts))

    def why_no_action(self, mask: Array) -> str:
        """Completes "the mask ...", for one flat mask that `allow_an_action` refuses."""
        if not mask.any():
            return "allows no action (1 marks a legal action, and 0 an illegal one)"
        names = [
            "action" + "".join(f"[{key!r}]" for key in (*path, *index))
            for path, part in walk(self.parts)
            if part.discrete_sizes
            for index in np.ndindex(part.space.shape)
        ]
        has_a_value = np.logical_or.reduceat(mask != 0, self.layout.mask_offsets)
        return f"allows no value for {names[has_a_value.argmin()]} (where it has no effect, allow any one value)"


def boolean_mask(mask: Array) -> Array:
    """Raises `ValueError` for entries other than 0 and 1: a cast would invert a mask that is added to logits."""
    legal = mask.astype(np.bool_, copy=False)
    if legal is not mask and (is_other := legal != mask).any():
        raise ValueError(
            f"it holds {mask[is_other][0]}, but each entry must be 1 for a legal action or 0 for an illegal one. "
            "If it is meant to be added to logits, give `mask == 0`"
        )
    return legal


def _parts_of(space: spaces.Space[Any]) -> Tree:
    if isinstance(space, spaces.Dict):
        return {key: _parts_of(branch) for key, branch in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_parts_of, space.spaces))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return ActionPart(space)
    raise RltrainError(
        f"The action space {space} is not supported. Use env.wrappers to turn it into Box, Discrete, "
        "MultiDiscrete, MultiBinary, or a Dict or Tuple of these."
    )


def bounds_of(space: Any) -> tuple[Array, Array]:
    """The least and the greatest value of each element."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int64), np.ones(space.shape, np.int64)
    low = np.asarray(space.start, np.int64)
    return low, np.asarray(low + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1)


def _raveled(mask: Any) -> Array:
    """Discrete dimensions may differ in size, so NumPy cannot make one array of their masks by itself."""
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        return np.concatenate([_raveled(part) for part in mask])
    return np.zeros(0, np.bool_) if mask is None else np.ravel(mask)
