"""Turns raw observations into what encoders take: float32, one-hot for categories, images channels first.

Nothing on the way to an action asks for `len(batch)`, which would fix an exported file's batch size.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rltrain.specs.actions import MOST_CATEGORIES
from rltrain.specs.spaces import Space, integer_bounds, space_tree, tree_space
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Tree, tree_map

_SMALLEST_IMAGE, _SMALLEST_FRAME = 6, 36


class ImageSpace(spaces.Box):
    """A prepared image: [channels, height, width]."""


class Inputs:
    def __init__(self, observation_space: Space, device: torch.device) -> None:
        self._leaves = tree_map(lambda leaf: _Leaf(leaf, device), space_tree(observation_space))
        self.space = tree_space(tree_map(lambda leaf: leaf.space, self._leaves))

    def __call__(self, observations: Tree) -> Tree:
        return tree_map(lambda leaf, batch: leaf.prepare(batch), self._leaves, observations)


def is_measurement(space: Space) -> bool:
    """Whether a leaf holds numbers of unknown scale, which normalising may help."""
    return isinstance(space, spaces.Box) and space.dtype != np.bool_ and not _is_bytes(space)


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether measurements of this shape are prepared as an `ImageSpace`."""
    return _image_layout(shape, is_bytes=False) is not None


def bytes_as_measurements(observation_space: Space) -> Space:
    """The same space with floats in place of bytes, so that they are standardised. Frames of pixels stay bytes.

    Vectors and small grids of bytes often hold only counts or codes, which all but vanish when divided by 255.
    """

    def converted(leaf: Space) -> Space:
        if not _is_bytes(leaf):
            return leaf
        image = _image_layout(shape := leaf.shape or (), is_bytes=True)
        if image and min(image[0][1:]) >= _SMALLEST_FRAME:
            return leaf
        # Two axes are an image only as bytes, so floats need one for the channel.
        return spaces.Box(0, 255, image[0] if image and len(shape) == 2 else shape)

    return tree_space(tree_map(converted, space_tree(observation_space)))


class _Leaf:
    prepare: Callable[[Tensor], Tensor]
    space: "spaces.Box[Any]"  # Not generic before Gymnasium 1.4.

    def __init__(self, space: Space, device: torch.device) -> None:
        if bounds := integer_bounds(space):
            if np.sum(bounds[1] - bounds[0]) > MOST_CATEGORIES:
                raise SettingError(
                    "env.id", f"{space} has over {MOST_CATEGORIES:,} categories, too many to make one-hot."
                )
            ranges = [np.arange(low, high) for low, high in zip(*map(np.ravel, bounds), strict=True)]
            self._values = torch.tensor(np.concatenate(ranges), device=device)
            self._owners = torch.tensor(np.repeat(range(len(ranges)), list(map(len, ranges))), device=device)
            self.prepare, self.space = self._one_hot, spaces.Box(0, 1, (len(self._values),))
            return
        self._shape = space.shape or (1,)
        self._is_bytes = _is_bytes(space)
        image = _image_layout(self._shape, self._is_bytes)
        self._channels_last = image is not None and image[1]
        self.prepare = self._floats
        self.space = ImageSpace(-np.inf, np.inf, image[0]) if image else spaces.Box(-np.inf, np.inf, self._shape)

    def _one_hot(self, batch: Tensor) -> Tensor:
        flat = batch.reshape(batch.shape[0], -1).long()
        return ((flat if flat.shape[1] == 1 else flat[:, self._owners]) == self._values).float()

    def _floats(self, batch: Tensor) -> Tensor:
        if self._channels_last:
            batch = batch.movedim(-1, -3)
        batch = batch.reshape(batch.shape[0], *self.space.shape).float()
        return batch * (1 / 255) if self._is_bytes else batch


def _is_bytes(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255


def _image_layout(shape: tuple[int, ...], is_bytes: bool) -> tuple[tuple[int, int, int], bool] | None:
    """[channels, height, width] and whether channels come last, for an image or a stack of images."""
    if len(shape) == 2 and is_bytes:
        shape = (1, *shape)
    if len(shape) not in (3, 4):
        return None
    *stack, first, middle, last = shape
    # Two equal sides are the height and width of a square image. Otherwise the channels are the shorter end.
    channels_last = first == middle or (middle != last and last < first)
    channels, height, width = (last, first, middle) if channels_last else (first, middle, last)
    if min(height, width) < _SMALLEST_IMAGE:
        return None
    return (math.prod(stack) * channels, height, width), channels_last
