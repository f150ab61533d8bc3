"""Trees: arrays or tensors nested in dicts and tuples. `None` is an empty branch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Tree: TypeAlias = Any
TreePath: TypeAlias = tuple[Any, ...]


def leaves(tree: Tree) -> list[Any]:
    if isinstance(tree, dict):
        return [leaf for branch in tree.values() for leaf in leaves(branch)]
    if isinstance(tree, tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [tree]


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` leaf by leaf. The first tree gives the structure and the order."""
    if isinstance(tree, dict):
        return {key: tree_map(function, tree[key], *[other[key] for other in others]) for key in tree}
    if isinstance(tree, tuple):
        return tuple(tree_map(function, *branches) for branches in zip(tree, *others, strict=True))
    return None if tree is None else function(tree, *others)


def walk(tree: Tree, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """Each leaf with the keys that lead to it."""
    if isinstance(tree, dict | tuple):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from walk(branch, (*path, key))
    elif tree is not None:
        yield path, tree


def descend(tree: Tree, path: TreePath) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def assign(target: Tree, source: Tree) -> None:
    """Copies the arrays of `source` into those of `target`."""
    if isinstance(target, (dict, tuple)):
        tree_map(assign, target, source)
    elif target is not None:
        target[...] = source


def bytes_of(contiguous: Array) -> memoryview:
    return np.frombuffer(contiguous, np.uint8).data


def merged(base: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with the keys of `overlay` set, at any depth. Lists, and a node with another `_target_`, are replaced whole."""
    result = dict(base)
    for key, value in overlay.items():
        earlier = result.get(key)
        if isinstance(earlier, Mapping) and isinstance(value, Mapping):
            is_same_class = value.get("_target_") in (None, earlier.get("_target_"))
            value = merged(earlier, value) if is_same_class else value
        result[key] = value
    return result


def map_text(function: Callable[[TreePath, str], Any], node: Any, path: TreePath = ()) -> Any:
    """Applies `function` to each string in nested dicts, lists and tuples, and leaves all other values as they are."""
    if isinstance(node, dict):
        return {key: map_text(function, value, (*path, key)) for key, value in node.items()}
    if type(node) in (list, tuple):
        return type(node)(map_text(function, value, (*path, index)) for index, value in enumerate(node))
    return function(path, node) if isinstance(node, str) else node


def texts_in(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each string in nested dicts and lists that is not empty, with the key that it is under."""
    if isinstance(node, str) and node:
        yield key, node
    elif isinstance(node, dict | list):
        for name, value in node.items() if isinstance(node, dict) else ((key, item) for item in node):
            yield from texts_in(value, str(name))
