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


class TimeLimitDiscount:
    """Takes T for the time limit once three episodes were truncated at T steps, none earlier, and none has outlived T."""

    def __init__(self, gamma: float, set_gamma: Callable[[float], None]) -> None:
        self.gamma, self._set_gamma = gamma, set_gamma
        self._too_long = round(2 / (1 - gamma + 1e-12))
        """A time limit of this many steps or more would not lower gamma."""
        self.is_settled = False
        self._ages: dict[int, int] = {}
        """The length of each env's episode so far."""
        self._lengths: list[int] = []
        """The lengths at which episodes were truncated."""
        self._oldest = 0
        self.steps: int | None = None

    def observe(self, block: TrajectoryBlock) -> None:
        """Call with each round's steps before they are stored, until `is_settled`."""
        for step, row in np.ndindex(block.length, len(block.envs)):
            env, is_step = block.envs[row], not block.dropped[step, row]
            age = (0 if block.cut_before[step, row] else self._ages.get(env, 0)) + is_step
            has_ended = is_step and (block.terminated[step, row] or block.truncated[step, row])
            self._ages[env], self._oldest = 0 if has_ended else age, max(self._oldest, age)
            if has_ended and block.truncated[step, row]:
                self._lengths.append(age)
        if self._oldest >= self._too_long or min(self._lengths, default=self._oldest) < self._oldest:
            self.is_settled = True
        elif len(self._lengths) >= _TRUNCATIONS_NEEDED:
            self._settle(self._oldest)
            log.info(
                "Episodes are truncated after %d steps, so gamma is %.3g from here on. To keep another, set agent.gamma.",
                self._oldest, self.gamma,
            )  # fmt: skip

    def state_dict(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("is_settled", "_ages", "_lengths", "_oldest", "steps")}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A run that was saved with no such state had a fixed gamma, and keeps it."""
        vars(self).update(state or {"is_settled": True})
        if self.steps:
            self._settle(self.steps)

    def _settle(self, time_limit: int) -> None:
        self.is_settled, self.steps = True, time_limit
        # Cap the horizon at half the time limit, which is what is left of an episode on average.
        self.gamma = min(self.gamma, max(_LEAST_GAMMA, 1 - 2 / time_limit))
        self._set_gamma(self.gamma)
