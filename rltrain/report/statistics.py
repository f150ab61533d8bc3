"""Statistics for a handful of seeds, after Agarwal et al. (2021). Resampling is seeded, so a report repeats."""

from collections.abc import Sequence

import numpy as np

from rltrain.utils.trees import Array

_RESAMPLES = 2000


def interquartile_mean(values: Array) -> Array:
    """Of the last axis, with the lowest and the highest quarter left out."""
    count = values.shape[-1]
    means: Array = np.sort(values)[..., count // 4 : count - count // 4].mean(axis=-1)
    return means


def bootstrap_interval(scores: Array) -> tuple[float, float]:
    """95%, by percentiles, of the interquartile mean."""
    low, high = middle_95(interquartile_mean(stratified_resamples([scores])[0]))
    return float(low), float(high)


def mean_interval(values: Array) -> tuple[float, float]:
    """95%, by Student's t, which unlike a bootstrap is wide enough for a few values."""
    freedom = len(values) - 1
    # With t = sqrt(freedom) * tan(angle), the density is cos(angle) ** (freedom - 1).
    edges = np.linspace(0, np.pi / 2, 200_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    quantile = np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
    half = quantile * values.std(ddof=1) / np.sqrt(len(values))
    return float(values.mean() - half), float(values.mean() + half)


def chance_to_beat(first: Array, second: Array) -> float:
    """That one run of `first` scores above one of `second`. A tie counts as a half."""
    return float(chance_of_improvement([first], [second]))


def stratified_resamples(scores: Sequence[Array], seed: int = 0) -> list[Array]:
    """For each env, [resamples, runs]: its own runs, drawn with replacement."""
    random = np.random.default_rng(seed)
    return [random.choice(np.sort(own), (_RESAMPLES, len(own))) for own in scores]


def share_above(scores: Sequence[Array], thresholds: Array) -> Array:
    """A performance profile: the mean over envs of the share of runs above each threshold. Runs are the last axis."""
    return np.asarray(np.mean([(own[..., None] > thresholds).mean(axis=-2) for own in scores], axis=0))


def chance_of_improvement(first: Sequence[Array], second: Sequence[Array]) -> Array:
    """`chance_to_beat`, as a mean over envs. Runs are the last axis."""
    signs = [np.sign(a[..., :, None] - b[..., None, :]).mean(axis=(-2, -1)) for a, b in zip(first, second, strict=True)]
    return np.asarray((np.mean(signs, axis=0) + 1) / 2)


def middle_95(resampled: Array) -> tuple[Array, Array]:
    low, high = np.percentile(resampled, [2.5, 97.5], axis=0)
    return low, high


def differs_clearly(first: Array, second: Array) -> bool:
    """A two-sided permutation test of ranks at 5%. Unlike a bootstrap, it holds its level with few seeds."""
    both = np.concatenate([np.sort(first), np.sort(second)])
    centred_ranks = np.sign(both[:, None] - both).sum(axis=1)
    shuffled = np.random.default_rng(0).permuted(np.tile(centred_ranks, (_RESAMPLES, 1)), axis=1)
    observed = abs(centred_ranks[: len(first)].sum())
    return bool((np.abs(shuffled[:, : len(first)].sum(axis=1)) >= observed).mean() < 0.05)
