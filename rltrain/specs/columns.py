"""Observations and actions as the columns of a table: one for each number, leaf by leaf and in row-major order."""

import math

import numpy as np

from rltrain.specs.spaces import EnvSpec, Space, space_tree
from rltrain.utils.trees import Array, Tree, leaves, tree_map, walk


def observation_columns(spec: EnvSpec) -> list[str]:
    """The names in the table that the policy learned from, or else `observation_0` and so on.

    Under `env.frame_stack`, pass `spec.unstacked(frames)`, since a table's names are those of one frame.
    """
    return list(spec.observation_names) or _numbered(spec.observation_space, "observation")


def action_columns(spec: EnvSpec) -> list[str]:
    return list(spec.action_names) or _numbered(spec.action_space, "action")


def column_count(space: Space) -> int:
    return sum(math.prod(leaf.shape) for leaf in leaves(space_tree(space)))


def to_columns(space: Space, batch: Tree) -> list[Array]:
    """A batch of the space's values as one vector for each column. Each keeps its dtype."""
    in_order = leaves(tree_map(lambda _, array: np.asarray(array), space_tree(space), batch))
    return [column for array in in_order for column in array.reshape(len(array), -1).T]


def from_columns(space: Space, rows: Array) -> Tree:
    """A matrix with the space's columns as a batch in the space's structure. The dtype stays the matrix's."""
    tree = space_tree(space)
    parts = iter(np.split(rows, np.cumsum([math.prod(leaf.shape) for leaf in leaves(tree)]), axis=1))
    return tree_map(lambda leaf: next(parts).reshape(len(rows), *leaf.shape), tree)


def _numbered(space: Space, root: str) -> list[str]:
    return [
        "_".join(map(str, (root, *path, *index)))
        for path, leaf in walk(space_tree(space))
        for index in np.ndindex(leaf.shape)
    ]
