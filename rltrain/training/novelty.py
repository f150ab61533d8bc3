"""Exploration for sparse rewards: a count-based bonus (Tang et al. 2017), which fades as rewards begin to vary."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from rltrain.replay.columns import as_numbers
from rltrain.replay.compiling import DIRECTLY, Run, kernel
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
        self._counts, self._size = np.zeros(_TABLE_SIZE, np.int64), np.zeros(1)
        self._note_stage()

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
        self._signals += _count_signals(block.rewards, block.terminated, kept, last)
        parts = [part[: block.length][kept] for part in leaves(block.next_states)]
        if not self._steps:
            self._moments[0] = _flat(parts)[0]
        self._steps += len(parts[0])
        if self._signals > _DENSE_MARGIN + _DENSE_RATE * self._steps:
            self._signals = _SIGNALS_TO_FADE
        elif self._calibrated < _CALIBRATION_STEPS:
            self._calibrated, deviations = self._steps, _flat(parts) - self._moments[0]
            self._moments[1:] += deviations.sum(0), np.square(deviations).sum(0)
        else:
            np.add.at(self._counts, self._cells(parts, DIRECTLY), 1)
        self._note_stage()

    def set_size(self, progress: float, reward_scale: float) -> None:
        """`strength` is in the units of scaled rewards, and the batch's are yet to be multiplied by `reward_scale`."""
        self._size[0] = self.weight(progress) * self._strength / reward_scale

    def add_to(self, batch: TransitionBatch, run: Run = DIRECTLY) -> None:
        """Call only while it `is_adding`, and after `set_size`."""
        # Any further parts are history inputs.
        cells = self._cells([part.numpy() for part in leaves(batch.next_states)[: self._parts]], run)
        run(_add_bonus, self._counts, cells, self._size, batch.dones.numpy(), batch.rewards.numpy())

    def state_dict(self) -> dict[str, Any] | None:
        if not self.is_on:
            return None
        arrays = {"last_rewards": self._last_rewards, "moments": self._moments, "counts": self._counts}
        return arrays | {"signals": self._signals, "steps": self._steps, "calibrated": self._calibrated}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state and self._strength:
            self._signals, self._steps, self._calibrated = state["signals"], state["steps"], state["calibrated"]
            self._last_rewards = np.array(state["last_rewards"])
            self._moments[:], self._counts[:] = state["moments"], state["counts"]
        else:
            self._signals = _SIGNALS_TO_FADE
        self._note_stage()

    def _note_stage(self) -> None:
        self.is_on = self._signals < _SIGNALS_TO_FADE
        self.is_adding = self.is_on and self._calibrated >= _CALIBRATION_STEPS

    def _cells(self, parts: list[Array], run: Run) -> Array:
        (projections, multipliers), rows, start = self._hash, len(parts[0]), 0
        sums, cells = np.empty((rows, _PROJECTIONS)), np.empty(rows, np.int64)
        for part in parts:
            run(_project, as_numbers(part.reshape(rows, -1), run), start, self._moments[0], projections, sums)
            start += part.size // rows
        run(_hash_bins, sums, multipliers, cells)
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


@kernel
def _count_signals(rewards: Array, terminated: Array, kept: Array, last_rewards: Array) -> int:
    signals = 0
    for step in range(len(kept)):
        for env in range(len(last_rewards)):
            if kept[step, env]:
                reward = rewards[step, env]
                signals += abs(reward - last_rewards[env]) > 0 or (terminated[step, env] and reward != 0)
                last_rewards[env] = reward
    return signals


@kernel
def _project(part: Array, start: int, origin: Array, projections: Array, sums: Array) -> None:
    """`part` holds the inputs from `start` on. The first part begins the `sums`, and the others add to them."""
    for i in range(len(part)):
        for k in range(0 if start else _PROJECTIONS):
            sums[i, k] = 0.0
        for j in range(part.shape[1]):
            # Most of a sparse image is as it was in the first observation.
            deviation = part[i, j] - origin[start + j]
            if deviation != 0:
                for k in range(_PROJECTIONS):
                    sums[i, k] += deviation * projections[start + j, k]


@kernel
def _hash_bins(sums: Array, multipliers: Array, cells: Array) -> None:
    for i in range(len(sums)):
        cells[i] = 0
        for k in range(_PROJECTIONS):
            # A larger number may not fit an integer.
            whole = np.int64(np.rint(sums[i, k])) if abs(sums[i, k]) < 2.0**62 else 0
            cells[i] = (cells[i] + whole % _TABLE_SIZE * multipliers[k]) % _TABLE_SIZE


@kernel
def _add_bonus(counts: Array, cells: Array, size: Array, dones: Array, rewards: Array) -> None:
    for i in range(len(cells)):
        rewards[i, 0] += size[0] * ((1 - dones[i, 0]) / math.sqrt(max(counts[cells[i]], 1)))
