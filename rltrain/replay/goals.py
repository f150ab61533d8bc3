"""What a step would have paid, and whether it would have ended its episode, had the goal been another."""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rltrain.specs.spaces import ACHIEVED_GOAL, DESIRED_GOAL
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array

log = logging.getLogger(__name__)

KEY = "buffer.hindsight"
# Rounding a goal to float32 may now and then take it across the env's threshold.
_STEPS_FOR_EACH_SLIP = 10_000


class GoalRule:
    """The env's `compute_reward` and `compute_terminated`, held against each step that it really takes.

    With no `compute_terminated`, a goal ends the episode if the env has shown that it does: a reward counts as
    reaching it if the env has ended an episode on that much or less, and has never gone on after that much.
    """

    def __init__(
        self, ask: Callable[[Array, Array], tuple[Array, Array | None]], is_stacked: bool, is_optional: bool
    ) -> None:
        """`ask` takes rows of achieved and of desired goals. If hindsight `is_optional`, no fault stops the run."""
        self._ask, self._is_stacked, self._may_refuse = ask, is_stacked, not is_optional
        self.is_trusted = True
        self._most_going_on, self._least_ending = -math.inf, math.inf
        self._slack = 0.0
        self.rewards = [math.inf, -math.inf]
        """The least and the most that new goals have paid."""

    def outcomes(self, achieved: Array, desired: Array) -> tuple[Array, Array]:
        # By now the run has learned something, which a late fault must not cost.
        self._may_refuse = False
        rewards, ends = self._ask(achieved, desired)
        self.rewards[:] = min(self.rewards[0], float(rewards.min())), max(self.rewards[1], float(rewards.max()))
        return rewards, rewards >= self._least_ending if ends is None else ends

    def observe(self, block: TrajectoryBlock, whose: str = "") -> None:
        if not self.is_trusted or not (kept := ~block.dropped[: block.length]).any():
            return

        def rows(column: Array) -> Array:
            return column[: block.length][kept]

        def goals(column: Array) -> Array:
            return rows(column)[:, -1] if self._is_stacked else rows(column)

        paid, ended, achieved = rows(block.rewards), rows(block.terminated), goals(block.next_states[ACHIEVED_GOAL])
        try:
            rewards, ends = self._ask(achieved, goals(block.states[DESIRED_GOAL]))
            # An env whose goal moves may pay for the one that it shows after the step.
            if (is_off := ~_are_close(rewards, paid)).any():
                is_off &= ~_are_close(self._ask(achieved, goals(block.next_states[DESIRED_GOAL]))[0], paid)
        except SettingError as error:
            return self.give_up(error.problem)
        went_on = ~ended & ~rows(block.truncated)
        should_have_ended = went_on & (False if ends is None else ends)
        self._slack += len(paid) / _STEPS_FOR_EACH_SLIP - np.count_nonzero(is_off | should_have_ended)
        if self._slack < 0 and is_off.any():
            row = is_off.argmax()
            return self.give_up(
                f"the env's compute_reward gives {rewards[row]:g} for a step{whose} that paid {paid[row]:g}. It must give the "
                "step's own reward, as any wrappers leave it, from the two goals alone."
            )
        if self._slack < 0:
            return self.give_up("the env's compute_terminated is true for a step that did not terminate.")
        self._most_going_on = max([self._most_going_on, *rewards[went_on & ~is_off].tolist()])
        endings = [self._least_ending, *rewards[ended & ~is_off].tolist()]
        self._least_ending = min((reward for reward in endings if reward > self._most_going_on), default=math.inf)

    def give_up(self, problem: str) -> None:
        if self._may_refuse:
            raise SettingError(KEY, f"{problem} To do without hindsight, set it to 0.")
        self.is_trusted = False
        log.warning("Hindsight is off, since %s", problem)

    def state_dict(self) -> dict[str, Any]:
        return {
            "is_trusted": self.is_trusted,
            "limits": [self._most_going_on, self._least_ending, self._slack],
            "paid": self.rewards,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.is_trusted and not state["is_trusted"]:
            log.warning("Hindsight stays off, as it was when the run was saved.")
        self.is_trusted, self.rewards[:] = state["is_trusted"], state["paid"]
        self._most_going_on, self._least_ending, self._slack = state["limits"]


def _are_close(rewards: Array, paid: Array) -> Array:
    """The env may have worked from float64 positions, and shown float32 ones."""
    return np.asarray(np.abs(rewards - paid) <= 1e-4 * (np.abs(paid) + np.abs(paid).max()) + 1e-6)
