"""`agent.gamma=auto`: lowers the discount to suit a short time limit.

The limit is measured during training, since many envs truncate by themselves and declare none.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from rltrain.specs.trajectory import TrajectoryBlock

log = logging.getLogger(__name__)

_TRUNCATIONS_NEEDED, _LEAST_GAMMA = 3, 0.95


def gamma_for(time_limit: int) -> float:
    """Caps the horizon at half the time limit, which is what is left of an episode on average."""
    return max(_LEAST_GAMMA, 1 - 2 / time_limit)


class TimeLimitDiscount:
    """Takes T for the time limit once three episodes were truncated at T steps, none earlier, and none has outlived T."""

    def __init__(self, gamma: float, set_gamma: Callable[[float], None]) -> None:
        self.gamma, self._set_gamma = gamma, set_gamma
        self._too_long = round(2 / (1 - gamma + 1e-12))
        """A time limit of this many steps or more would not lower gamma."""
        self._ages: dict[int, int] = {}
        """The length of each env's episode so far."""
        self._truncated_at: list[int] = []
        self._oldest, self.is_settled = 0, False
        self._time_limit: int | None = None

    def observe(self, block: TrajectoryBlock) -> None:
        """Call with each round's steps before they are stored, until `is_settled`."""
        for step, row in np.ndindex(block.length, len(block.envs)):
            env, is_step = block.envs[row], not block.dropped[step, row]
            age = (0 if block.cut_before[step, row] else self._ages.get(env, 0)) + is_step
            has_ended = is_step and (block.terminated[step, row] or block.truncated[step, row])
            self._ages[env], self._oldest = 0 if has_ended else age, max(self._oldest, age)
            if has_ended and block.truncated[step, row]:
                self._truncated_at.append(age)
        if self._oldest >= self._too_long or min(self._truncated_at, default=self._oldest) < self._oldest:
            self.is_settled = True
        elif len(self._truncated_at) >= _TRUNCATIONS_NEEDED:
            self._settle(self._oldest)
            log.info(
                "Episodes are truncated after %d steps, so gamma is %.3g from here on. To keep another, set agent.gamma.",
                self._oldest, self.gamma,
            )  # fmt: skip

    def state_dict(self) -> dict[str, Any]:
        counts = {"_ages": self._ages, "_lengths": self._truncated_at, "_oldest": self._oldest}
        return counts | {"is_settled": self.is_settled, "steps": self._time_limit}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A run that was saved with no such state had a fixed gamma, and keeps it."""
        self.is_settled = not state or state["is_settled"]
        if state:
            self._ages, self._truncated_at, self._oldest = state["_ages"], state["_lengths"], state["_oldest"]
            if state["steps"]:
                self._settle(state["steps"])

    def _settle(self, time_limit: int) -> None:
        self.is_settled, self._time_limit, self.gamma = True, time_limit, min(self.gamma, gamma_for(time_limit))
        self._set_gamma(self.gamma)
