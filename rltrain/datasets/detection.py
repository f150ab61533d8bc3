"""Recognises, from the values in a table of steps, the common ways in which a recorder misplaces them.

`ends` is true in each row that ends an episode. No test here depends on the file's format.
"""

import math

import numpy as np

from rltrain.datasets.dataset import Column
from rltrain.utils.trees import Array

# A recorder treats all episodes alike, so this many are enough to look at.
_SAMPLED_EPISODES, _SAMPLED_ROWS = 100, 2000
_MOST_ENVS = 64


def interleaved_envs(observations: Column, ends: Array) -> int | None:
    """The number of envs, if the rows seem to be a vector env's [step, env] log with those two axes merged.

    Within an episode, some input then changes far less over that many rows than over one, and none changes much more.
    An input with a daily cycle also repeats, but it changes far more over half a day than over one row.
    """
    count = min(len(ends), _SAMPLED_ROWS, 10 * observations.chunk_rows)
    values, episodes = observations.take(np.arange(count)), np.cumsum(np.r_[0, ends[: count - 1]])
    values = np.nan_to_num(values[:, :: 1 + observations.width // 32], posinf=0, neginf=0)
    for lag in range(1, _MOST_ENVS + 1):
        if np.count_nonzero(is_within := episodes[lag:] == episodes[:-lag]) < 200:
            break
        changes = np.median(np.abs(values[lag:] - values[:-lag])[is_within], axis=0)
        if lag == 1:
            first = largest = changes
        largest = np.maximum(largest, changes)
        repeats = (changes > 1e-3 * first) & (changes < first / 4) & (largest < 3 * first)
        if repeats.any() and not (changes > 1.5 * first)[first > 0].any():
            return lag
    return None


def has_autoreset_rows(observations: Column, next_observations: Column | None, rewards: Array, ends: Array) -> bool:
    """Whether each episode is followed by the row that a next-step autoreset gives.

    That row pays 0, and leads from the final observation to the next episode's first.
    """
    last = np.flatnonzero(ends[:-2])
    if len(last) < 2 or rewards[last + 1].any() or ends[last + 1].any():
        return False
    last = last[:_SAMPLED_EPISODES]
    before, suspect, after, first = observations.take(np.stack([last, last + 1, last + 2, 0 * last]))
    if next_observations and not np.allclose(next_observations.take(last), suspect):
        return False
    # The file's first row follows a reset. If the suspects resemble it, they are true first steps that pay 0.
    scale = _scale_of(before, suspect, after)
    if _is_mostly(_distances(suspect, first, scale), below=_distances(after, first, scale)):
        return False
    resets_one_row_late = _is_mostly(_distances(before, suspect, scale), below=_distances(suspect, after, scale))
    zeros_are_unlikely = rewards[0] != 0 and np.mean(rewards == 0) ** len(last) < 1e-4
    resets_on_time = _is_mostly(_distances(suspect, after, scale), below=_distances(before, suspect, scale))
    return bool(resets_one_row_late or (zeros_are_unlikely and not resets_on_time))


def has_resets_as_final_observations(observations: Column, next_observations: Column, timeouts: Array) -> bool:
    """Whether a time-out's next observation is the first of the next episode, as a same-step autoreset returns it."""
    last = (np.flatnonzero(timeouts[1:-1]) + 1)[:_SAMPLED_EPISODES]
    if len(last) < 2:
        return False
    earlier, before, after = observations.take(np.stack([last - 1, last, last + 1]))
    # One long log that was cut into episodes also goes on from each time-out, but with a step of the usual size.
    scale = _scale_of(earlier, before, after)
    is_jump = _is_mostly(2 * _distances(earlier, before, scale), below=_distances(before, after, scale))
    return is_jump and np.array_equal(next_observations.take(last), after)


def has_filler_first_actions(actions: Column, rewards: Array, ends: Array) -> bool:
    """Whether each episode begins with an action and a reward of 0, far more often than other rows do.

    Dreamer logs so: a row holds the action and the reward that led to its observation, and a first row has none.
    """
    first = np.flatnonzero(np.r_[True, ends[:-1]] & ~ends)
    if not len(first) or rewards[first].any():
        return False
    first = first[:_SAMPLED_EPISODES]
    are_zero = np.asarray(~actions.take(np.stack([first, first + 1])).any(axis=2))
    chance = (are_zero[1].sum() + 1) / (len(first) + 2)
    return bool(are_zero[0].all() and chance ** len(first) < 0.01)


def pays_at_the_end(rewards: Array, last: Array, ends: Array) -> bool:
    """Whether the rewards of the rows `last` stand out from those within episodes, as a final payout does."""
    if not rewards[last].any():
        return False
    within = rewards[~ends].astype(np.float64)
    if len(within) < 2:
        return True
    changes = np.abs(np.diff(within))
    limit = 3 * math.sqrt(np.mean(changes**2))
    previous = np.where(np.r_[True, ends[:-1]], np.median(within), np.roll(rewards, 1))
    count = np.count_nonzero(np.abs(rewards[last] - previous[last]) > limit)
    # Sparse rewards also fall on a last step now and then. That count is about Poisson.
    expected = np.mean(changes > limit) * np.count_nonzero(last)
    return bool(count > (expected + 4 * math.sqrt(expected) + 2 if limit else 0))


def differ(first: Array, second: Array) -> Array:
    """For each row, whether two observations differ by more than rounding."""
    first, second = first.reshape(len(first), -1), second.reshape(len(second), -1)
    unequal = first != second
    if "f" in (first.dtype.kind, second.dtype.kind) and unequal.any():
        with np.errstate(over="ignore", invalid="ignore"):
            # With a large offset, a small relative difference can be the whole signal.
            tolerance = np.minimum(1e-6 * np.abs(second), 1e-4 * np.ptp(second.astype(np.float64), axis=0))
            unequal &= ~(np.abs(first - second) <= tolerance) & ~(np.isnan(first) & np.isnan(second))
            unequal &= (first.astype(np.float32) != second) & (first != second.astype(np.float32))
    return np.asarray(unequal.any(axis=1))


def _scale_of(*rows: Array) -> Array:
    with np.errstate(invalid="ignore"):
        deviations = np.concatenate(rows).std(axis=0)
    return np.where(deviations > 0, deviations, np.inf)


def _distances(first: Array, second: Array, scale: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.linalg.norm((first - second) / scale, axis=1))


def _is_mostly(values: Array, below: Array) -> bool:
    """In at least four pairs of five, and in more than a fair coin would give."""
    count = np.count_nonzero(values < below)
    return bool(count >= 0.8 * len(values) and 2 * count - len(values) >= 3 * math.sqrt(len(values)))
