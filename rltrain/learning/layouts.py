"""Gives the flat vectors of an agent's state their layers' names, which is how they are saved."""

import math

import numpy as np
import torch

from rltrain.learning.agent import Agent, State
from rltrain.networks.functional import Network
from rltrain.utils.trees import Tree, TreePath, leaves, walk


def networks_of(agent: Agent) -> list[Network]:
    held = leaves({name: tuple(item) if isinstance(item, list) else item for name, item in vars(agent).items()})
    return [item for item in held if isinstance(item, Network)]


class Layouts:
    """A vector as long as a network's weights is assumed to be those, a copy of them, or an optimizer's moments."""

    def __init__(self, networks: list[Network], initial: State) -> None:
        vectors = [(network, network.initial_weights()["params"]) for network in networks]
        self._shapes: dict[TreePath, dict[str, tuple[int, ...]]] = {}
        for path, tensor in walk(initial):
            fitting = [pair for pair in vectors if pair[1].shape == tensor.shape and "buffers" not in path]
            # If two networks have the same size, prefer the one whose initial values match.
            fitting.sort(key=lambda pair: not torch.equal(pair[1], tensor.to(pair[1].dtype)))
            if fitting:
                self._shapes[path] = fitting[0][0].shapes

    def named(self, arrays: Tree, path: TreePath = ()) -> Tree:
        """Each flat vector becomes a dict of views. An entry that is already a dict is left as it is."""
        if isinstance(arrays, dict):
            return {key: self.named(branch, (*path, key)) for key, branch in arrays.items()}
        if isinstance(arrays, tuple):
            return tuple(self.named(branch, (*path, key)) for key, branch in enumerate(arrays))
        if path not in self._shapes:
            return arrays
        shapes = self._shapes[path]
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        if arrays.shape != (ends[-1],):
            raise ValueError(f"{_dotted(path)} was saved as {arrays.size} numbers, and has {ends[-1]} here")
        layers = zip(shapes.items(), np.split(arrays, ends[:-1]), strict=True)
        return {name: layer.reshape(shape) for (name, shape), layer in layers}


def check_fits(saved: Tree, own: Tree) -> None:
    here, there = ({path: tuple(leaf.shape) for path, leaf in walk(tree)} for tree in (own, saved))
    for path in here | there:
        if here.get(path) != there.get(path):
            was, now = there.get(path, "nothing"), here.get(path, "nothing")
            raise ValueError(f"{_dotted(path)} was saved as {was}, and is {now} here")


def _dotted(path: TreePath) -> str:
    return ".".join(map(str, path))
