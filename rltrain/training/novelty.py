"""Exploration for sparse rewards: a count-based bonus (Tang et al. 2017), which fades as rewards begin to vary."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from rltrain.specs.batch import TransitionBatch
from rltrain.specs.spaces import Space, integer_bounds, space_tree
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.trees import Array, leaves

_SIGNALS_TO_FADE = 200
# Rewards are dense once the signals exceed this rate per step by this margin.
_DENSE_RATE, _DENSE_MARGIN = 1 / 40, 20
_CALIBRATION_STEPS = 500
_EPSILON = 0.3
_PROJECTIONS, _TABLE_SIZE = 4, 2**16
# In standard deviations. The second is so narrow that every category has a cell of its own.
_CELL_WIDTH, _CATEGORY_WIDTH = 0.5, 1e-3


class NoveltyBonus:
    """Adds `strength` / sqrt(visits to the next state's cell) to the rewards of a batch. Replay is left unchanged.

    A cell is a bin of a few random projections of the observation (Datar et al. 2004), so the number of cells does not
    grow with its size. The run's first steps fix the scale of each input.

    A signal is a change of reward, or a termination that cuts off a stream of rewards. The bonus falls to 0 as signals
    add up. It ends at once if they are frequent, so a task with dense rewards pays nothing for it after the warm-up.
    """

    def __init__(self, observation_space: Space, strength: float) -> None:
        parts, self._strength = leaves(space_tree(observation_space)), strength
        sizes = [math.prod(part.shape) for part in parts]
        self._parts, self._is_category = len(parts), np.repeat([bool(integer_bounds(part)) for part in parts], sizes)
        self._signals, self._steps, self._calibrated = 0 if strength else _SIGNALS_TO_FADE, 0, 0
        self._last_rewards = np.zeros(0, np.float32)
        self._moments = np.zeros((3, sum(sizes)))
        """The first observation, and the sums of the deviations from it and of their squares."""
        self._counts = np.zeros(_TABLE_SIZE, np.int64)

    @property
    def is_on(self) -> bool:
        return self._signals < _SIGNALS_TO_FADE

    def weight(self, progress: float) -> float:
        """From 1 to 0. It ends with the run too, so that the final policy follows the env's rewards alone."""
        return max(1 - self._signals / _SIGNALS_TO_FADE, 0) * (1 - progress)

    def least_epsilon(self, progress: float) -> float:
        """The bonus leads the agent to rare states, and only random actions take it beyond them."""
        return _EPSILON * self.weight(progress)

    def observe(self, block: TrajectoryBlock) -> None:
        if not self.is_on or not (kept := ~block.dropped[: block.length]).any():
            return
        if (new_envs := block.envs.stop - len(self._last_rewards)) > 0:
            self._last_rewards = np.pad(self._last_rewards, (0, new_envs), constant_values=np.nan)
        last = self._last_rewards[block.envs.start : block.envs.stop]
        for rewards, terminated, is_kept in zip(block.rewards, block.terminated, kept, strict=False):
            self._signals += int((is_kept & ((np.abs(rewards - last) > 0) | terminated & (rewards != 0))).sum())
            np.copyto(last, rewards, where=is_kept)
        states = _flat([part[: block.length][kept] for part in leaves(block.next_states)])
        if not self._steps:
            self._moments[0] = states[0]
        self._steps += len(states)
        if self._signals > _DENSE_MARGIN + _DENSE_RATE * self._steps:
            self._signals = _SIGNALS_TO_FADE
        elif self._calibrated < _CALIBRATION_STEPS:
            self._calibrated, deviations = self._steps, states - self._moments[0]
            self._moments[1:] += deviations.sum(0), np.square(deviations).sum(0)
        else:
            np.add.at(self._counts, self._cells(states), 1)

    def add_to(self, batch: TransitionBatch, progress: float, reward_scale: float) -> None:
        """`strength` is in the units of scaled rewards, and the batch's are yet to be multiplied by `reward_scale`."""
        if self._calibrated >= _CALIBRATION_STEPS:
            # Any further parts are history inputs.
            states = _flat([part.numpy() for part in leaves(batch.next_states)[: self._parts]])
            bonus = (1 - batch.dones.numpy()) / np.sqrt(np.maximum(self._counts[self._cells(states), None], 1))
            batch.rewards.numpy()[:] += self.weight(progress) * self._strength / reward_scale * bonus

    def state_dict(self) -> dict[str, Any] | None:
        if not self.is_on:
            return None
        arrays = {"last_rewards": self._last_rewards, "moments": self._moments, "counts": self._counts}
        return arrays | {"signals": self._signals, "steps": self._steps, "calibrated": self._calibrated}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if not (state and self._strength):
            self._signals = _SIGNALS_TO_FADE
            return
        self._signals, self._steps, self._calibrated = state["signals"], state["steps"], state["calibrated"]
        self._last_rewards = np.array(state["last_rewards"])
        self._moments[:], self._counts[:] = state["moments"], state["counts"]

    def _cells(self, states: Array) -> Array:
        projections, multipliers = self._hash
        bins = np.rint((states - self._moments[0]) @ projections) % _TABLE_SIZE
        cells: Array = bins.astype(np.int64) @ multipliers % _TABLE_SIZE
        return cells

    @cached_property
    def _hash(self) -> tuple[Array, Array]:
        mean, square = self._moments[1:] / self._calibrated
        deviations, random = np.sqrt(np.maximum(square - mean**2, 0)), np.random.default_rng(0)
        widths = np.where(deviations > 0, deviations, 1) * _CELL_WIDTH * math.sqrt(np.count_nonzero(deviations) or 1)
        widths[self._is_category] = _CATEGORY_WIDTH
        projections = random.standard_normal((len(widths), _PROJECTIONS)) / widths[:, None]
        return projections, random.integers(_TABLE_SIZE, size=_PROJECTIONS) | 1


def _flat(parts: list[Array]) -> Array:
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=np.float64)
