"""Weights that are shared across the rows of an observation, where each row has actions of its own."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rltrain.networks.inputs import ImageSpace
from rltrain.specs.actions import ActionLayout
from rltrain.specs.spaces import Space, space_tree
from rltrain.utils.trees import Tree, leaves

WIDTH = 32
# With fewer rows there is little to share, and lengths often match by chance.
_FEWEST_ROWS = 6
# Such as waiting, or rejecting every row.
_MOST_OTHER_ACTIONS = 3
# The critic's own output for a row's action learns from that row's data alone. At a gain of 1 it fits the noise in that
# data, and at 0 learning is slow where the rows are not alike.
_UNSHARED_GAIN = 0.15


def count_rows(space: Space, layout: ActionLayout) -> int | None:
    """The length of an axis of the observation that the actions line up with. The largest table has priority."""
    shapes = [shape for shape in _shapes(space) if shape]
    lengths = [n for shape in shapes for n in shape if n >= _FEWEST_ROWS and _alignments(layout, n)]
    return max(lengths, key=lambda n: sum(math.prod(shape) for shape in shapes if n in shape), default=None)


class RowNetwork(nn.Module):
    """One small network that scores every row, as in Deep Sets (Zaheer et al. 2017).

    It sees the row, a learned embedding of the row's position, the rest of the observation apart from images, and the
    critic's last hidden layer. What is learned about one row thus holds for all, and rows can still be told apart.
    """

    sources: Tensor

    def __init__(self, space: Space, layout: ActionLayout, rows: int, context_size: int) -> None:
        super().__init__()
        self._rows, shapes, alignments = rows, _shapes(space), _alignments(layout, rows)
        self._axes = [_row_axis(shape, rows) for shape in shapes]
        self._is_global = [bool(shape) and not axis for shape, axis in zip(shapes, self._axes, strict=True)]
        columns = sum(map(math.prod, itertools.compress(shapes, self._axes))) // rows
        global_size = sum(map(math.prod, itertools.compress(shapes, self._is_global)))
        self.row_encoder = nn.Linear(columns, WIDTH, bias=False)
        self.global_encoder = nn.Linear(global_size, WIDTH, bias=False) if global_size else None
        self.positions = nn.Parameter(torch.zeros(rows, WIDTH))
        self.context = nn.Linear(context_size, WIDTH)
        self.output = nn.Linear(WIDTH, len(alignments), bias=False)
        nn.init.zeros_(self.context.weight)
        nn.init.zeros_(self.output.weight)
        self.register_buffer("sources", _sources(alignments, layout.mask_size))

    def encode(self, observations: Tree) -> Tensor:
        """[batch, rows, WIDTH], before any activation."""
        parts = leaves(observations)
        tables = [part.movedim(axis, 1) for part, axis in zip(parts, self._axes, strict=True) if axis]
        table = torch.cat([part.flatten(1).unflatten(1, (self._rows, -1)) for part in tables], dim=2)
        encoded: Tensor = self.row_encoder(table) + self.positions
        if self.global_encoder:
            others = [part.flatten(1) for part in itertools.compress(parts, self._is_global)]
            encoded = encoded + self.global_encoder(torch.cat(others, dim=1))[:, None]
        return encoded

    def add_scores(self, output: Tensor, encoded: Tensor, features: Tensor) -> Tensor:
        """Adds each row's scores to its advantages, which are the last columns of the critic's `output`."""
        scores = self.output((encoded + self.context(features)[:, None]).relu()).flatten(1)
        padded = torch.cat([scores, torch.zeros_like(scores[:, :1])], dim=1)
        shared = padded.index_select(1, self.sources.flatten()).unflatten(1, self.sources.shape).sum(1)
        others, unshared = output.split([output.shape[1] - shared.shape[1], shared.shape[1]], dim=1)
        has_row = self.sources[0] < scores.shape[1]
        return torch.cat([others, (shared + _UNSHARED_GAIN * unshared).where(has_row, unshared)], dim=1)


def _shapes(space: Space) -> list[tuple[int, ...]]:
    return [() if isinstance(leaf, ImageSpace) else leaf.shape for leaf in leaves(space_tree(space))]


def _row_axis(shape: tuple[int, ...], rows: int) -> int | None:
    """Counted in a batch. A vector may hold several entries for each row, as one-hot categories do."""
    if rows in shape:
        return 1 + shape.index(rows)
    return 1 if len(shape) == 1 and shape[0] % rows == 0 else None


def _alignments(layout: ActionLayout, rows: int) -> list[range]:
    """Each way to give every row one discrete value, as positions among all the values.

    The rows may be the values of one dimension, or adjacent dimensions of one size. Any other actions may come before
    the rows' or after them, so each offset gets an output of its own, and learning finds the one that holds.
    """
    lines, start, fitting = list[range](), 0, range(rows, rows + _MOST_OTHER_ACTIONS + 1)
    for size, group in itertools.groupby(layout.discrete_sizes):
        dims = len(list(group))
        end = start + dims * size
        if size in fitting:
            lines += [range(first, first + size) for first in range(start, end, size)]
        if dims in fitting:
            lines += [range(first, end, size) for first in range(start, start + size)]
        start = end
    return [line[offset : offset + rows] for line in lines for offset in range(len(line) - rows + 1)]


def _sources(alignments: Sequence[range], values: int) -> Tensor:
    """[terms, values]: which of the flattened [rows, alignments] scores each value adds up. One past them is a 0."""
    targets = list(itertools.chain.from_iterable(zip(*alignments, strict=True)))
    terms: list[list[int]] = [[] for _ in range(values)]
    for source, target in enumerate(targets):
        terms[target].append(source)
    return torch.tensor(list(itertools.zip_longest(*terms, fillvalue=len(targets))))
