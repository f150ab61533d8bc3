"""Gymnasium's spaces as trees of arrays and as JSON, and the spec that holds an env's spaces."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rltrain.specs.actions import ActionLayout, ActionMap
from rltrain.utils.errors import RltrainError, SettingError
from rltrain.utils.trees import Array, Tree, leaves, tree_map, walk

Space: TypeAlias = spaces.Space[Any]

MASK_KEY = "action_mask"
ACHIEVED_GOAL, DESIRED_GOAL = "achieved_goal", "desired_goal"
_OPTIONAL = ("observation_names", "action_names", "group_sizes")


def space_tree(space: Space, path: tuple[Any, ...] = ()) -> Tree:
    """The space as a tree whose leaves each describe one array."""
    if isinstance(space, spaces.Dict):
        return {key: space_tree(branch, (*path, key)) for key, branch in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(space_tree(branch, (*path, key)) for key, branch in enumerate(space.spaces))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return space
    is_key = len(path) == 1 and isinstance(path[0], str)
    drop = f' To leave it out, add "env.drop_keys=[{path[0]}]".' if is_key else ""
    raise RltrainError(
        f"The observation space {type(space).__name__} is not supported, in {leaf_name(path)}.{drop} env.wrappers can "
        "turn it into Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of these."
    )


def tree_space(tree: Tree) -> Space:
    """The inverse of `space_tree`."""
    if isinstance(tree, dict):
        return spaces.Dict([(key, tree_space(branch)) for key, branch in tree.items()])
    if isinstance(tree, tuple):
        return spaces.Tuple(tree_space(branch) for branch in tree)
    leaf: Space = tree
    return leaf


def allocate(space: Space, *leading: int, zeros: Callable[..., Any] = np.zeros) -> Tree:
    return tree_map(lambda leaf: zeros((*leading, *leaf.shape), leaf.dtype), space_tree(space))


def leaf_name(path: tuple[Any, ...], root: str = "observation") -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def integer_bounds(space: Space) -> tuple[Any, Any] | None:
    """The first value and the one past the last, for `Discrete` and `MultiDiscrete`."""
    if isinstance(space, spaces.Discrete):
        return int(space.start), int(space.start) + int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.astype(np.int64), space.start.astype(np.int64) + space.nvec
    return None


def space_to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"Dict": [[key, space_to_json(branch)] for key, branch in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": [space_to_json(branch) for branch in space.spaces]}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, spaces.Discrete):
        return {"Discrete": {"n": int(space.n), "start": int(space.start), "dtype": dtype}}
    if isinstance(space, spaces.MultiDiscrete):
        return {"MultiDiscrete": {"nvec": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}}
    if isinstance(space, spaces.MultiBinary):
        return {"MultiBinary": {"n": space.shape[0] if len(space.shape) == 1 else list(space.shape)}}
    assert isinstance(space, spaces.Box)
    low, high = _compact(space.low), _compact(space.high)
    return {"Box": {"low": low, "high": high, "shape": list(space.shape), "dtype": dtype}}


def space_from_json(saved: dict[str, Any]) -> Space:
    ((kind, fields),) = saved.items()
    if kind == "Dict":
        return spaces.Dict([(key, space_from_json(branch)) for key, branch in fields])
    if kind == "Tuple":
        return spaces.Tuple(space_from_json(branch) for branch in fields)
    if kind == "Box":
        low, high = (np.full(fields["shape"], fields[side], fields["dtype"]) for side in ("low", "high"))
        return spaces.Box(low, high, dtype=fields["dtype"])
    if kind == "Discrete" and fields.get("dtype") == "int64":
        # Gymnasium 1.2.0 takes no dtype.
        return spaces.Discrete(fields["n"], start=fields["start"])
    kinds: dict[str, Any] = {
        known.__name__: known for known in (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    }
    space: Space = kinds[kind](**fields)
    return space


def _compact(bound: Array) -> Any:
    return bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist()


@dataclass(frozen=True)
class EnvSpec:
    """An env's spaces. Agents act in `agent_action_space`, and replay stores that form."""

    observation_space: Space
    action_space: Space
    seats: int = 1
    """2 for a two-player game."""
    layout: int = 0
    """A `BatchEngine`'s version number for the meaning of its observations and actions."""
    observation_names: tuple[str, ...] = field(default=(), compare=False)
    action_names: tuple[str, ...] = field(default=(), compare=False)
    """If the policy learned from a table, its column for each number of one frame and of an action. See `columns.py`."""
    group_sizes: tuple[int, ...] = ()
    """For a team, the number of agents in each group that has equal spaces. See `team.py`."""

    def __post_init__(self) -> None:
        space_tree(self.observation_space)
        self.actions  # noqa: B018  # Refuses a space that has no map.
        if self.seats not in (1, 2):
            raise RltrainError(f"A game of {self.seats} players is not supported: it must have two.")
        if self.is_game and not isinstance(self.action_space, spaces.Discrete):
            raise RltrainError(f"A game with the actions {self.action_space} is not supported: they must be Discrete.")

    @property
    def is_game(self) -> bool:
        return self.seats == 2

    @property
    def is_team(self) -> bool:
        return bool(self.group_sizes)

    @cached_property
    def actions(self) -> ActionMap:
        return ActionMap(self.action_space)

    @property
    def mask_size(self) -> int:
        """0 where no part of an action is discrete."""
        return self.actions.layout.mask_size

    @property
    def agent_action_space(self) -> Space:
        return self.actions.layout.space

    @cached_property
    def hash(self) -> int:
        """Identifies the layout of observations and actions. Observation bounds are no part of it."""
        layout = [
            [path, space_to_json(leaf) if not isinstance(leaf, spaces.Box) else [leaf.shape, str(leaf.dtype)]]
            for path, leaf in walk(space_tree(self.observation_space))
        ]
        text = json.dumps([layout, space_to_json(self.action_space), self.seats, self.layout])
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")

    @property
    def has_goals(self) -> bool:
        """Whether it is laid out as Gymnasium-Robotics' goal envs are."""
        space = self.observation_space
        return isinstance(space, spaces.Dict) and {ACHIEVED_GOAL, DESIRED_GOAL} <= space.spaces.keys()

    def stacked(self, frames: int) -> "EnvSpec":
        """The spec under `env.frame_stack`."""
        stacks = tree_map(lambda leaf: _stack_space(leaf, frames), space_tree(self.observation_space))
        return replace(self, observation_space=tree_space(stacks)) if frames > 1 else self

    def unstacked(self, frames: int) -> "EnvSpec":
        """The inverse of `stacked`, except that a `MultiBinary` stays a `Box`."""
        tree = space_tree(self.observation_space)
        return replace(self, observation_space=tree_space(tree_map(_frame_space, tree))) if frames > 1 else self

    def bounded(self, low: float, high: float) -> "EnvSpec":
        """The spec under `env.action_bounds`."""

        def narrowed(space: Any) -> Any:
            if not isinstance(space, spaces.Box):
                return space
            if (space.low >= high).any() or (space.high <= low).any():
                raise SettingError("env.action_bounds", f"does not fit the actions {space}.")
            bounds = [np.clip(bound, low, high).astype(space.dtype) for bound in (space.low, space.high)]
            return spaces.Box(bounds[0], bounds[1], dtype=space.dtype)

        if not self.actions.layout.continuous_dims:
            raise SettingError("env.action_bounds", f"does not fit the actions {self.action_space}.")
        return replace(self, action_space=tree_space(tree_map(narrowed, space_tree(self.action_space))))

    def to_json(self) -> dict[str, Any]:
        both = {"observations": space_to_json(self.observation_space), "actions": space_to_json(self.action_space)}
        optional = {key: list(values) for key in _OPTIONAL if (values := getattr(self, key))}
        return both | {"seats": self.seats, "layout": self.layout} | optional

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "EnvSpec":
        observations, actions = space_from_json(saved["observations"]), space_from_json(saved["actions"])
        optional = {key: tuple(saved.get(key, ())) for key in _OPTIONAL}
        return cls(observations, actions, saved["seats"], saved["layout"], **optional)

    @classmethod
    def without_mask(cls, observation_space: Space, action_space: Space) -> "EnvSpec":
        """The spec of an env, less any mask inside its observation: masks travel in a field of their own."""
        if has_mask_key(observation_space, action_space):
            assert isinstance(observation_space, spaces.Dict)
            observation_space = spaces.Dict([pair for pair in observation_space.items() if pair[0] != MASK_KEY])
        return cls(observation_space, action_space)

    def __str__(self) -> str:
        briefs = tree_map(
            lambda leaf: f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, spaces.Box) else str(leaf),
            space_tree(self.observation_space),
        )
        observations = ", ".join(f"{'.'.join(map(str, path))} {brief}".strip() for path, brief in walk(briefs))
        players = "; has two players" if self.is_game else ""
        layout = f"; has the engine's layout {self.layout}" if self.layout else ""
        return f"observes {observations}; acts in {self.action_space}{players}{layout}"


def has_mask_key(observation_space: Space, action_space: Space) -> bool:
    return (
        isinstance(observation_space, spaces.Dict)
        and MASK_KEY in observation_space.spaces
        and bool(ActionLayout.of(action_space).discrete_sizes)
    )


def space_bytes(space: Space) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves(space_tree(space)))


def _stack_space(leaf: Space, frames: int) -> Space:
    # Gymnasium would make this one a Box, and its categories would be taken for quantities.
    if isinstance(leaf, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(
            np.stack([leaf.nvec] * frames), leaf.dtype.type, start=np.stack([leaf.start] * frames)
        )
    return batch_space(leaf, frames)


def _frame_space(stack: Any) -> Space:
    if isinstance(stack, spaces.Box):
        return spaces.Box(stack.low[0, ...], stack.high[0, ...], stack.shape[1:], stack.dtype.type)
    if stack.nvec.ndim == 1:
        return spaces.Discrete(stack.nvec[0], start=stack.start[0])
    return spaces.MultiDiscrete(stack.nvec[0], stack.dtype.type, start=stack.start[0])


def cast_problem(value: Array, dtype: np.dtype[Any]) -> str | None:
    """What a cast to `dtype` would lose, since NumPy truncates and wraps around in silence. Floats may round.

    The answer completes a sentence that begins with the observation's name.
    """
    if value.dtype == dtype:
        return None
    if value.dtype.kind == "O":
        # A row of a table with mixed column types holds Python numbers.
        value = np.array(value.tolist())
    if value.dtype.kind not in "biuf":
        return f"holds values that are not real numbers, but its space has dtype {dtype}."
    if np.can_cast(value.dtype, dtype):
        return None
    if value.dtype.kind == "f" and dtype.kind != "f" and (value != value.round()).any():
        return f"holds fractions or NaN, but its space has dtype {dtype}."
    with np.errstate(all="ignore"):
        cast = value.astype(dtype)
    lost = value[np.isinf(cast) & np.isfinite(value) if dtype.kind == "f" else cast != value]
    return f"holds {lost[0]}, which its space's dtype {dtype} cannot." if lost.size else None
