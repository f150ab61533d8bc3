"""Statistics for a handful of seeds, after Agarwal et al. (2021). Resampling is seeded, so reports are reproducible."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rltrain.utils.trees import Array

_RESAMPLES = 2000
_FLOAT32_ROUNDING = 1e-6


def pooled_iqm(scores: Sequence[Array]) -> Array:
    """The interquartile mean: of all the arrays' runs, which are their last axis, less the lowest and highest quarter."""
    runs = np.sort(np.concatenate(scores, axis=-1))
    count = runs.shape[-1]
    return np.asarray(runs[..., count // 4 : count - count // 4].mean(axis=-1))


def bootstrap(name: str, statistic: Callable[..., Array], *samples: Sequence[Array]) -> dict[str, Any]:
    """The statistic of `samples` under `name`, and its 95% percentile interval. A sample is an array of scores for each env.

    The bootstrap is stratified: each env's runs are drawn with replacement from that env alone.
    """
    random = np.random.default_rng(0)
    resampled = [[random.choice(np.sort(own), (_RESAMPLES, len(own))) for own in sample] for sample in samples]
    low, high = np.percentile(statistic(*resampled), [2.5, 97.5], axis=0).tolist()
    return {name: statistic(*samples).tolist(), "ci_low": low, "ci_high": high}


def paired_leads(ours: Sequence[float], theirs: Sequence[float]) -> Array:
    """Each episode's difference in return. A policy's last bits depend on its batch size, and give it no lead on itself."""
    return np.where(np.isclose(ours, theirs, rtol=_FLOAT32_ROUNDING, atol=0), 0, np.subtract(ours, theirs))


def mean_interval(values: Array) -> tuple[float, float]:
    """The 95% interval of the mean by Student's t, which unlike a bootstrap is wide enough for a few values."""
    half = t_quantile(0.975, len(values) - 1) * values.std(ddof=1) / np.sqrt(len(values))
    return float(values.mean() - half), float(values.mean() + half)


@functools.cache
def t_quantile(level: float, freedom: int) -> float:
    """Of Student's t, for a level above a half."""
    # With t = sqrt(freedom) * tan(angle), the density is cos(angle) ** (freedom - 1).
    edges = np.linspace(0, np.pi / 2, 200_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp((2 * level - 1) * mass[-1], mass, edges[1:])))


def beta_quantile(level: float, a: float, b: float) -> float:
    """For shapes of about 1 or more, whose density is bounded."""
    mean = a / (a + b)
    reach = 15 * np.sqrt(mean * (1 - mean) / (a + b + 1))
    edges = np.linspace(max(mean - reach, 0), min(mean + reach, 1), 2001)
    middles = ((edges[1:] + edges[:-1]) / 2).clip(1e-300, 1 - 1e-16)
    log_density = (a - 1) * np.log(middles) + (b - 1) * np.log1p(-middles)
    mass = np.cumsum(np.exp(log_density - log_density.max()))
    return float(np.interp(level * mass[-1], mass, edges[1:]))


def performance_profile(scores: Sequence[Array], thresholds: Array) -> Array:
    """The share of runs above each threshold, as a mean over envs. Each env's runs are the last axis of its array."""
    return np.asarray(np.mean([(own[..., None] > thresholds).mean(axis=-2) for own in scores], axis=0))


def probability_of_improvement(first: Sequence[Array], second: Sequence[Array]) -> Array:
    """That a run of `first` scores above one of `second`, as a mean over envs. A tie counts as a half."""
    signs = [np.sign(a[..., :, None] - b[..., None, :]).mean(axis=(-2, -1)) for a, b in zip(first, second, strict=True)]
    return np.asarray((np.mean(signs, axis=0) + 1) / 2)


def differs_clearly(first: Array, second: Array) -> bool:
    """A two-sided permutation test of ranks at 5%. Unlike a bootstrap, it holds its level with few seeds."""
    both = np.concatenate([np.sort(first), np.sort(second)])
    centred_ranks = np.sign(both[:, None] - both).sum(axis=1)
    shuffled = np.random.default_rng(0).permuted(np.tile(centred_ranks, (_RESAMPLES, 1)), axis=1)
    observed = abs(centred_ranks[: len(first)].sum())
    return bool((np.abs(shuffled[:, : len(first)].sum(axis=1)) >= observed).mean() < 0.05)
