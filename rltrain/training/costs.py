"""What training has shown of each limited number, which is called a cost: whether it is there, and how large it is."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rltrain.specs.info import INFO
from rltrain.specs.limits import COSTS, IS_GREEDY, Limit, listed
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.trees import Array

log = logging.getLogger(__name__)

# A key may come only with a violation, or at an episode's end, so it gets this long to appear.
_EPISODES_TO_APPEAR, _STEPS_TO_APPEAR, _STEPS_OF_AN_ENDLESS_EPISODE = 3, 1000, 20_000
_LENGTH_STEP = 0.1
_SAVED = ("steps", "episodes", "terminations", "length", "given", "nonzero", "_sums", "_onsets", "_was_on", "_ages")
_SAVED_PEAKS = ("_peaks", "_overshoots", "_peaks_since", "_running")


class CostStatistics:
    """Arrays have an entry for each limit. `nonzero` and `sizes` have one more at their end, for the reward."""

    def __init__(self, limits: Sequence[Limit], num_envs: int) -> None:
        self._limits, count = limits, len(limits)
        self.steps = self.episodes = self.terminations = 0
        self.length = 0.0
        """The mean length of recent episodes."""
        self.given, self._onsets, self.nonzero = np.zeros(count), np.zeros(count), np.zeros(count + 1)
        self._sums = np.zeros((2, count + 1))
        self._was_on, self._ages = np.zeros((num_envs, count), np.bool_), np.zeros(num_envs, np.int64)
        self._peaks, self._peaks_since = np.full((2, count), -np.inf), 0
        """Each cost's highest value in the last span of steps and in the present one. A span ends when the steps double."""
        self._overshoots = np.zeros((2, count))
        """In the same two spans, the most by which the greedy steps of one episode added up to more than the limit allows."""
        self._running = np.zeros((num_envs, count))
        """The sums for the episodes under way. A limit for each step is already subtracted from them."""
        self._per_step, self._per_episode = (
            np.array([limit.bound * (limit.per == per) for limit in limits]) for per in ("step", "episode")
        )
        self._keys: dict[str, None] = {}

    def observe(self, block: TrajectoryBlock) -> tuple[Array, list[int]]:
        """Returns the costs of the block's steps, and the lengths of the episodes that ended in it.

        It also writes 0 over each NaN, which stands for a step that lacks the key.
        """
        costs, kept = block.extras[COSTS][: block.length], ~block.dropped[: block.length]
        is_absent, was_sparse = np.isnan(costs), self._is_sparse()
        costs[is_absent] = 0
        values = np.column_stack([costs[kept], block.rewards[: block.length][kept]]).astype(np.float64)
        self.steps += len(values)
        self.given += (~is_absent[kept]).sum(0)
        self.nonzero += (values != 0).sum(0)
        self._sums += values.sum(0), np.square(values).sum(0)
        if self.steps >= 2 * self._peaks_since:
            self._peaks[0], self._peaks[1], self._peaks_since = self._peaks[1], -np.inf, self.steps
            self._overshoots[0], self._overshoots[1] = self._overshoots[1], 0
        self._peaks[1] = np.maximum(self._peaks[1], values[:, :-1].max(0, initial=-np.inf))
        envs = slice(block.envs.start, block.envs.stop)
        is_on = np.concatenate([self._was_on[None, envs], costs != 0])
        self._onsets += (is_on[1:] > is_on[:-1]).sum((0, 1))
        self._was_on[envs] = is_on[-1]
        for position in np.flatnonzero(self._is_sparse() > was_sparse).tolist():
            log.info("Only some steps have info[%r], so it counts as 0 on the others.", self._limits[position].key)
        return values[:, :-1], self._follow_episodes(block, kept, envs)

    @property
    def zero_shares(self) -> Array:
        return 1 - self.nonzero / max(self.steps, 1)

    def sizes(self) -> Array:
        """By how much a step's value typically differs: from 0 if it often is 0, and otherwise from its mean."""
        mean, square = self._sums / max(self.steps, 1)
        deviation = np.sqrt(np.maximum(square - mean**2, 0))
        is_from_zero = (self.zero_shares > 0.01) | (deviation <= 1e-6 * np.abs(mean))
        return np.asarray(np.where(is_from_zero, np.sqrt(self._sums[1] / np.maximum(self.nonzero, 1)), deviation))

    def event_sizes(self) -> Array:
        """What a cost adds up to while it stays on, as an overheating does. One that is always on has no such events."""
        duration = np.minimum(self.nonzero[:-1] / np.maximum(self._onsets, 1), self.length or np.inf)
        return np.asarray(self.sizes()[:-1] * np.maximum(duration * self.zero_shares[:-1], 1))

    def informed_limits(self) -> tuple[Limit, ...]:
        """With what a verdict needs to know of training."""
        # A rare spike or a rare bad episode hardly shows in the typical size. Early training's are of another policy.
        spikes = self._peaks.max(0) - self._sums[0, :-1] / max(self.steps, 1)
        sizes = np.max([self.event_sizes(), spikes, *self._overshoots], axis=0)
        facts = zip(self._limits, sizes.tolist(), self._is_sparse().tolist(), strict=True)
        return tuple(replace(limit, event_size=size, may_be_absent=is_sparse) for limit, size, is_sparse in facts)

    def note_keys(self, tags: Iterable[str]) -> None:
        self._keys |= {tag.removeprefix(INFO): None for tag in tags if tag.startswith(INFO)}

    def is_overdue(self, is_last_step: bool) -> bool:
        """Whether some key has not appeared in all the time that it gets."""
        if self.given.all():
            return False
        is_endless = self._ages.max() > _STEPS_OF_AN_ENDLESS_EPISODE
        return is_last_step or is_endless or (self.episodes >= _EPISODES_TO_APPEAR and self.steps >= _STEPS_TO_APPEAR)

    def refusal(self) -> SettingError:
        limit, keys = self._limits[int(self.given.argmin())], list(self._keys)
        hint = suggest(limit.key, keys) or " If the key comes only with a violation, give it as 0 on other steps."
        problem = f"no info had {limit.key!r} in the first {self.steps:,} steps. {listed(keys)}{hint}"
        return SettingError(limit.setting, problem)

    def state_dict(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in (*_SAVED, *_SAVED_PEAKS)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: np.array(value) if np.ndim(value) else value for name, value in state.items()})

    def _is_sparse(self) -> Array:
        return (self.given > 0) & (self.given < self.steps)

    def _follow_episodes(self, block: TrajectoryBlock, kept: Array, envs: slice) -> list[int]:
        """Returns the lengths of those that ended."""
        ages, running, counts = self._ages[envs], self._running[envs], kept & bool(block.extras[IS_GREEDY][0, 0])
        excesses = (block.extras[COSTS][: block.length] - self._per_step) * counts[..., None]
        terminated = block.terminated[: block.length] & kept
        has_ended, lengths = terminated | (block.truncated[: block.length] & kept), list[int]()
        if block.is_regular and not has_ended.any():
            ages += block.length
            running += excesses.sum(0)
            return lengths
        for step in range(block.length):
            ages[:] = ages * ~block.cut_before[step] + kept[step]
            lengths += ages[has_ended[step]].tolist()
            running[:] = running * ~block.cut_before[step, :, None] + excesses[step]
            self._overshoots[1] = np.max([self._overshoots[1], *running[has_ended[step]] - self._per_episode], axis=0)
            ages[has_ended[step]] = running[has_ended[step]] = 0
        self.terminations += int(terminated.sum())
        for length in lengths:
            self.episodes += 1
            self.length += max(_LENGTH_STEP, 1 / self.episodes) * (length - self.length)
        return lengths
