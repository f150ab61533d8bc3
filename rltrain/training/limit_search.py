"""Finds the offsets of the multipliers that a policy is delivered with, by playing it greedily."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from rltrain.report.limits import Measurement
from rltrain.specs.limits import Limit
from rltrain.utils.trees import Array

Play: TypeAlias = Callable[[Array, int], list[Measurement]]
"""Plays that many new episodes with these offsets."""

# Offsets from -1 to 1 were trained on. Beyond them the networks extrapolate, towards ignoring the cost or the reward.
# The search moves through positions, which equal the offsets up to 1, and are logarithmic above it.
_LOWEST, _HIGHEST, _START_FOR_ZERO = -1.5, 4.5, 0.5
_PROBES, _LEAST_PROBES, _RECENT_PROBES, _PROBES_IN_A_CHECK, _MOST_CHECKS = 32, 8, 6, 8, 8
# The approach plays this many times the verdict's steps, and the first check a quarter as many.
_SHARE = 1.6
STEPS_IN_ALL = 3.2
"""About what the search and the verdict play together, as a multiple of the verdict's steps."""
_LEAST_EPISODES, _MOST_EPISODES = 4, 10_000
_FINEST_STEP, _LEAST_RETREAT = 0.004, 0.02
# How many standard errors the first check may lie above its target. A later one must reach it, or one of them would
# pass by luck. To ask for more would drive the offsets of a weak response so far out that the return is lost.
_FIRST_TOLERANCE = 1.5
# The search and the verdict have about the same standard error. With a margin of this many, about 1 verdict in 80 fails.
_STANDARD_ERRORS, _LEAST_MARGIN = 3.2, 0.01
# About how many standard errors the verdict's confidence bound lies above its value.
_BOUND_ERRORS = 2.0
VERDICT_SHARE = 0.6
"""By default, a verdict may play this share of the run's steps."""


def expected_margin(error: Array, share: float) -> Array:
    """The margin that the search will leave, for a cost with this standard error over that share of the run's steps."""
    return (_BOUND_ERRORS + _STANDARD_ERRORS) * error * math.sqrt(share / VERDICT_SHARE)


def most_steps(verdict_steps: float, episode_length: float, envs: int) -> float:
    """About what a search and its verdict play together, unless checks fail again and again."""
    return max(
        STEPS_IN_ALL * min(verdict_steps, _MOST_EPISODES * (episode_length or math.inf)),
        (_LEAST_PROBES + 5) * max(envs, _LEAST_EPISODES) * episode_length,
    )


class _UnknownCostError(Exception):
    pass


def _offsets_at(position: Array) -> Array:
    return np.where(position > 1, np.exp(position - 1), position)


class Probe(NamedTuple):
    offsets: Array
    measurements: list[Measurement]

    @property
    def values(self) -> Array:
        return np.array([measurement.value for measurement in self.measurements])

    @property
    def lengths(self) -> Array:
        return self.measurements[0].lengths


class OffsetSearch:
    """Stochastic approximation (Robbins and Monro 1951) of the offsets at which each cost meets its target.

    A target lies below the bound by enough that the verdict's confidence bound is very likely to be within it.
    """

    def __init__(
        self, limits: Sequence[Limit], play: Play, envs: int, verdict_steps: float, least_episodes: int
    ) -> None:
        """The search takes up to about twice `verdict_steps`, and plays episodes in multiples of `envs`."""
        self._play, self._verdict_steps, self._least_episodes = play, verdict_steps, least_episodes
        self._bounds = np.array([limit.bound for limit in limits])
        self._envs = envs
        self.probes: list[Probe] = []

    def run(self, start: Array) -> tuple[Array, int]:
        """The offsets, and how many episodes the verdict needs. A cost that cannot be measured leaves them at `start`."""
        try:
            return self._check(*self._approach(np.where(self._bounds == 0, np.maximum(start, _START_FOR_ZERO), start)))
        except _UnknownCostError:
            return start, self._least_episodes

    def _approach(self, position: Array) -> tuple[Array, Array]:
        """Returns the mean of the later iterates (Polyak and Juditsky 1992), and how uncertain that is."""
        sizes, errors, path = np.ones(len(position)), np.zeros(len(position)), [position]
        while len(path) <= _LEAST_PROBES or (len(path) <= _PROBES and self.steps() < _SHARE * self._verdict_steps):
            probe = self._probe(position, 1)
            targets, deviations = self._targets(self.probes[-_RECENT_PROBES:], self._most_episodes())
            # An error of 1 is three standard errors or more, and so beyond doubt.
            noise = np.maximum(3 * deviations / math.sqrt(len(probe.lengths)), 1e-30)
            earlier, errors = errors, ((probe.values - targets) / noise).clip(-1, 1)
            # Steps shrink when the error changes its sign (Kesten 1958). With no doubt about that, this is bisection.
            agreement = earlier * errors
            sizes = np.select([agreement == -1, agreement < 0], [sizes / 2, 1 / (1 / sizes + 0.5)], sizes)
            # They grow again after three full steps in one direction, since another limit may have moved the solution.
            sizes[np.abs(position - path[max(len(path) - 4, 0)]) * (agreement == 1) > 2.5 * sizes] *= 1.5
            path.append((position + sizes * errors).clip(_LOWEST, _HIGHEST))
            is_stuck, position = (path[-1] == position) & (agreement == 1), path[-1]
            if (is_stuck | (sizes < _FINEST_STEP)).all():
                return position, np.maximum(sizes, _FINEST_STEP)
        # Only iterates that differ by noise are averaged. Those of a bisection converge, and under a limit of 0 they rise.
        is_noisy = (sizes > 1 / len(path)) & (targets != 0)
        position = np.where(is_noisy, np.mean(path[len(path) // 4 :], axis=0), position)
        return position, np.maximum(sizes / 2, _LEAST_RETREAT)

    def _check(self, position: Array, retreat: Array) -> tuple[Array, int]:
        """Where the best policy mixes two actions, the cost jumps at the solution, and only one side keeps the limit."""
        size, tolerances = _PROBES_IN_A_CHECK, np.full(len(position), _FIRST_TOLERANCE)
        for _ in range(_MOST_CHECKS):
            probe = self._probe(position, size)
            targets, deviations = self._targets([probe], self._most_episodes())
            is_over = probe.values > targets + tolerances * deviations / math.sqrt(len(probe.lengths)) * (targets != 0)
            if not is_over.any():
                return probe.offsets, self._episodes_for(probe)
            if (position[is_over] >= _HIGHEST).all():
                break
            position, retreat = np.minimum(position + retreat * is_over, _HIGHEST), 2 * retreat
            size = _PROBES_IN_A_CHECK // 2
            tolerances[is_over] = 0
        deviations, scales = self._targets(self.probes, self._most_episodes())[1], np.abs(self._bounds)

        def shortfall(probe: Probe) -> float:
            # A small probe must not win by luck.
            gaps = probe.values + 2 * deviations / math.sqrt(len(probe.lengths)) - targets
            return float((np.maximum(gaps, 0) / np.where(scales > 0, scales, 1)).sum())

        return min(self.probes, key=shortfall).offsets, self._most_episodes()

    def _probe(self, position: Array, size: int) -> Probe:
        """`size` is a multiple of the episodes in one probe of the approach."""
        episodes = size * _SHARE * self._most_episodes() / _PROBES if self.probes else 0
        rounds = max(round(episodes / self._envs), math.ceil(_LEAST_EPISODES / self._envs))
        self.probes.append(probe := Probe(offsets := _offsets_at(position), self._play(offsets, rounds * self._envs)))
        if not all(measurement.is_known for measurement in probe.measurements):
            raise _UnknownCostError
        return probe

    def steps(self) -> int:
        return sum(int(probe.lengths.sum()) for probe in self.probes)

    def _most_episodes(self) -> int:
        length = np.mean([probe.lengths.mean() for probe in self.probes[-_RECENT_PROBES:]])
        return max(min(int(self._verdict_steps / length), _MOST_EPISODES), self._least_episodes)

    def _targets(self, probes: Sequence[Probe], episodes: int) -> tuple[Array, Array]:
        """Each cost's target for a verdict on that many episodes, and its standard deviation between episodes."""
        columns = list(zip(*(probe.measurements for probe in probes), strict=True))
        deviations = np.sqrt([np.mean([m.samples.var(ddof=1) for m in column]) for column in columns])
        margins = np.array([np.mean([m.upper_bound(episodes) - m.value for m in column]) for column in columns])
        sizes = np.array([m.event_size * m.lengths.mean() / m.divisor for m in probes[-1].measurements])
        margins += np.maximum(
            _STANDARD_ERRORS * deviations / math.sqrt(episodes), _LEAST_MARGIN * np.minimum(np.abs(self._bounds), sizes)
        )
        needs_no_margin = (self._bounds == 0) & [all(m.lowest >= 0 for m in column) for column in columns]
        return np.where(needs_no_margin, 0, self._bounds - margins), deviations

    def _episodes_for(self, probe: Probe) -> int:
        """A limit with room to spare takes few episodes to confirm."""
        episodes, most = self._least_episodes, self._most_episodes()
        while episodes < min(most, len(probe.lengths)):
            if (probe.values < self._targets([probe], episodes)[0]).all():
                return episodes
            episodes *= 2
        return most
