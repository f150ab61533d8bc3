"""Perfect play at PettingZoo's tic-tac-toe."""

import functools

import numpy as np

from rltrain.sampler.random_play import random_legal_actions
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import EnvSpec, space_tree
from rltrain.utils.trees import Array, leaves

# A set of squares is nine bits.
_LINES = (0o007, 0o070, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124)
_SQUARES = 1 << np.arange(9)


def is_tictactoe(spec: EnvSpec) -> bool:
    return spec.mask_size == 9 and [leaf.shape for leaf in leaves(space_tree(spec.observation_space))] == [(3, 3, 2)]


def minimax_actions(out: BatchOutMinimalBuffers, random: np.random.Generator) -> Array:
    """Any of the best moves, at random."""
    boards = _SQUARES @ leaves(out.obs)[0].reshape(-1, 9, 2).astype(np.int64)
    values = np.array([_move_values(mine, theirs) for mine, theirs in boards.tolist()])
    return random_legal_actions(values == values.max(axis=1, keepdims=True), random)


@functools.cache
def _move_values(mine: int, theirs: int) -> tuple[int, ...]:
    """For each square: 1, 0 or -1 under best play, and -2 if it is taken."""

    def value(marks: int) -> int:
        if any(marks & line == line for line in _LINES):
            return 1
        return 0 if marks | theirs == 0o777 else -max(_move_values(theirs, marks))

    return tuple(-2 if (mine | theirs) & square else value(mine | square) for square in _SQUARES.tolist())
