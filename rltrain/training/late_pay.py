"""`agent.gamma=auto`: all but stops discounting where episodes follow a calendar and their pay comes late."""

import logging
import math
from typing import Any

import numpy as np

from rltrain.replay.kernels import EPISODE_END
from rltrain.replay.ring import Ring
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.training.learner import Learner
from rltrain.utils.trees import Array, leaves

log = logging.getLogger(__name__)

_EPISODES_NEEDED, _MOST_EPISODES, _MOST_INPUTS = 4, 8, 1024
_LAST_SHARE, _LEAST_LAST_REWARDS = 0.05, 0.25
_LEAST_CORRELATION, _STEADY = 0.5, 0.2
# The last reward counts nine tenths of the first, and reaches the first step in this many backups.
_DISCOUNT_OVER_EPISODE, _BACKUPS, _LONGEST_RETURN = 0.1, 30, 32


class LatePay:
    """Decides once, from the first few episodes. The task is then one of finite horizon (Pardo et al. 2018)."""

    def __init__(self, learner: Learner, sets_n_step: bool) -> None:
        self._learner, self._sets_n_step = learner, sets_n_step
        self._episodes = 0
        self.length: int | None = None
        """That of an episode, if its pay comes late."""

    def observe(self, block: TrajectoryBlock) -> None:
        """Call with each round's steps once they are stored."""
        if self._episodes >= _EPISODES_NEEDED:
            return
        self._episodes += int(np.count_nonzero((block.terminated | block.truncated)[: block.length]))
        ring, horizon = self._learner.buffer.ring, 1 / (1 - self._learner.buffer.gamma)
        if self._episodes < _EPISODES_NEEDED or len(slots := _longest_episodes(ring)) < 2 or slots.shape[1] <= horizon:
            return
        ends, slots = slots[:, -1], slots[:_MOST_EPISODES]
        parts = [part.sample(slots[0, :1]).size for part in ring.frames.columns[: len(leaves(block.states))]]
        chosen = [column for column, size in zip(ring.frames.columns, parts, strict=False) if size <= _MOST_INPUTS]
        inputs = [np.zeros((*slots.shape, 0)), *(column.sample(slots).reshape(*slots.shape, -1) for column in chosen)]
        if evidence := late_pay_in(np.concatenate(inputs, axis=2), ring.steps["reward"][slots], horizon):
            self._use(slots.shape[1], ends)
            log.info(
                "Episodes follow a calendar of %d steps, and %s. So gamma is %.5g from here on, with %d-step returns. "
                "To keep another, set agent.gamma.",
                self.length, evidence, self._learner.buffer.gamma, ring.n_step,
            )  # fmt: skip

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": self._episodes, "length": self.length}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A run that was saved with no such state keeps its horizon."""
        self._episodes = state["episodes"] if state else _EPISODES_NEEDED
        if state and state["length"]:
            self._use(state["length"], np.zeros(0, np.int64))

    def _use(self, length: int, ends: Array) -> None:
        self.length = length
        self._learner.buffer.make_terminal(ends)
        if self._sets_n_step:
            n_step = min(math.ceil(length / _BACKUPS), _LONGEST_RETURN)
            self._learner.set_n_step(max(n_step, self._learner.buffer.ring.n_step))
        self._learner.set_gamma(1 - _DISCOUNT_OVER_EPISODE / length)


def late_pay_in(observations: Array, rewards: Array, horizon: float) -> str | None:
    """`observations` is [episodes, steps, inputs], and `rewards` is [episodes, steps].

    Only an episode whose end the agent can see coming has an undiscounted value, so one input must be a calendar.
    """
    last = max(1, round(_LAST_SHARE * rewards.shape[1]))
    is_calendar = (observations == observations[0]).all(axis=(0, 1))
    dates = observations[0][:, is_calendar]
    if rewards.shape[1] < 4 or np.isclose(dates[1 : -last - 1], dates[-1], atol=0).all(axis=1).any():
        return None
    surprises = np.abs(rewards - np.median(rewards, axis=1, keepdims=True)).astype(np.float64)
    # An error that keeps growing under random play is largest at the end too, but it does not jump there.
    if surprises[:, -last:].sum() > max(
        _LEAST_LAST_REWARDS * surprises.sum(), 3 * surprises[:, -2 * last : -last].sum()
    ):
        return "much of the reward comes at their end"
    # Each step's mean over episodes is taken out, so that what remains is the effect of the actions.
    levels, paid = observations - observations.mean(0), (rewards - rewards.mean(0))[:, : -last - 1]
    changes = np.diff(levels, axis=1)[:, :-last]
    squares = np.square(changes).mean(axis=(0, 1))
    covariances = (changes * paid[..., None]).mean(axis=(0, 1))
    is_paid_for = np.abs(covariances) > _LEAST_CORRELATION * np.sqrt(squares * np.square(paid, dtype=np.float64).mean())
    # Steady progress that earns its reward as it is made, such as a crop's growth, is not paid late.
    moves = np.diff(observations, axis=1)
    is_paid_for &= np.sign(covariances) * moves.mean(axis=(0, 1)) < _STEADY * np.sqrt(
        np.square(moves).mean(axis=(0, 1))
    )
    # An input that forgets a change within k steps has about k / 2 times the variance of its changes.
    is_lasting = np.square(levels).mean(axis=(0, 1)) > horizon / 4 * squares
    return "an input is a lasting stock whose changes are paid for" if (is_paid_for & is_lasting).any() else None


def _longest_episodes(ring: Ring) -> Array:
    """The slots of the whole episodes of the greatest length, as [episodes, steps]."""
    episodes = [np.zeros(0, np.int64)]
    for indices in ring.newest_indices(ring.capacity):
        slots = indices % ring.size
        episodes += np.split(slots, np.flatnonzero(ring.steps["flags"][slots] & EPISODE_END) + 1)[:-1]
    longest = max(map(len, episodes))
    return np.array([episode for episode in episodes if len(episode) == longest])
