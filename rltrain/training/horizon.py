"""Fits `agent.gamma` and `buffer.n_step` to the env during a run, where they are `auto`."""

import logging
from typing import Any

import numpy as np

from rltrain.learning.agent import Agent
from rltrain.replay.ring import Ring
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.training.late_pay import LatePay
from rltrain.training.learner import Learner
from rltrain.training.time_limit import TimeLimitDiscount

log = logging.getLogger(__name__)

_LEAST_STEPS, _MOST_STEPS, _MOST_INPUTS = 100, 5000, 1024
# An n-step return spans the steps in which the observation moves by about this many of its standard deviations.
_SPANNED_CHANGE, _LONGEST_RETURN = 0.55, 3
_ONE_STEP_PROGRESS = 0.3


class Horizon:
    """Late pay overrules the other two rules, which are for time limits and for slow plants."""

    def __init__(self, learner: Learner, agent: Agent, sets_n_step: bool, has_plain_replay: bool) -> None:
        """A plain replay has only the env's own steps and rewards."""
        self._learner, self.adapts_gamma = learner, agent.chooses_horizon and hasattr(learner.buffer, "gamma")
        self._time_limit = TimeLimitDiscount(agent.gamma, learner.set_gamma) if self.adapts_gamma else None
        self._late_pay = LatePay(learner, sets_n_step) if self.adapts_gamma and has_plain_replay else None
        self._may_time_plant = sets_n_step and has_plain_replay and not agent.layout.discrete_sizes
        # A user's buffer or agent may have chosen a length of its own.
        self._times_plant = self._may_time_plant and learner.buffer.ring.n_step == 1
        self._slow_n_step: int | None = None
        self.is_fixed = not (self.adapts_gamma or self._may_time_plant)

    def before_storing(self, block: TrajectoryBlock) -> None:
        if self._late_pay and self._late_pay.length:
            # No later step would pay for what is left, so a value must not bootstrap through the end.
            block.terminated |= block.truncated
        elif self._time_limit and not self._time_limit.is_settled:
            self._time_limit.observe(block)

    def after_storing(self, block: TrajectoryBlock, is_warming_up: bool, progress: float) -> None:
        if self._late_pay:
            self._late_pay.observe(block)
        if is_warming_up:
            # An extension may add to a warm-up that was too short to measure the plant by.
            self._slow_n_step = None
        if not self._times_plant or is_warming_up or (self._late_pay and self._late_pay.length):
            return
        buffer = self._learner.buffer
        if self._slow_n_step is None and buffer.ring.filled >= _LEAST_STEPS:
            self._slow_n_step = slow_n_step(buffer.ring)
            if self._slow_n_step > 1 and progress < _ONE_STEP_PROGRESS:
                log.info(
                    "The observation changes slowly, so returns have %d steps for the first %.0f%% of the run. "
                    "To keep one length, set buffer.n_step.", self._slow_n_step, 100 * _ONE_STEP_PROGRESS,
                )  # fmt: skip
        # Longer returns show a small effect sooner. They also hold exploration's noise, which would cost precision.
        self._learner.set_n_step((progress < _ONE_STEP_PROGRESS and self._slow_n_step) or 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "time_limit": self._time_limit and self._time_limit.state_dict(),
            "late_pay": self._late_pay and self._late_pay.state_dict(),
            "returns": [self._slow_n_step, self._learner.buffer.ring.n_step] if self._times_plant else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it before replay is loaded, whose saved returns have the length that this restores."""
        if self._time_limit:
            self._time_limit.load_state_dict(state.get("time_limit"))
        # A run that was saved with no such state keeps the length that it has.
        self._times_plant = self._may_time_plant and bool(state.get("returns"))
        if self._times_plant:
            self._slow_n_step, n_step = state["returns"]
            self._learner.set_n_step(n_step)
        if self._late_pay:
            self._late_pay.load_state_dict(state.get("late_pay"))


def slow_n_step(ring: Ring) -> int:
    """The length of return that suits the stored steps. On a slow plant, one action changes a value too little to see."""
    slots = np.concatenate(ring.newest_indices(_MOST_STEPS // ring.num_envs)) % ring.size
    following = ring.steps["next_frame"][slots]
    # An episode's last observation is stored apart.
    slots, following = slots[following < ring.size], following[following < ring.size]
    changes = [np.zeros(0)]
    for column in ring.frames.columns:
        if len(slots) and (row := column.empty(1)).dtype.kind == "f" and row.size <= _MOST_INPUTS:
            before, after = (column.sample(rows).reshape(len(rows), -1).astype(float) for rows in (slots, following))
            variances = before.var(0)
            changes.append(np.square(after - before).mean(0)[variances > 0] / variances[variances > 0])
    squares = np.concatenate(changes)
    return int(np.clip(_SPANNED_CHANGE / np.sqrt(squares.mean()), 1, _LONGEST_RETURN)) if squares.any() else 1
