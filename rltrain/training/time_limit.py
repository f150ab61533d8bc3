"""Finds an env's time limit from its episodes, since many an env truncates by itself and declares none."""

from typing import Any

import numpy as np

from rltrain.specs.trajectory import TrajectoryBlock

_EPISODES_TO_JUDGE_BY = 3


class TimeLimit:
    def __init__(self, longest: int) -> None:
        """One of `longest` steps or more is of no interest."""
        self._longest = longest
        self._ages: dict[int, int] = {}
        """Of each env's episode."""
        self._lengths: list[int] = []
        """Of the episodes that were truncated. One that outlives them shows that they met no time limit."""
        self._oldest = 0
        self.is_settled = False
        self.steps: int | None = None

    def observe(self, block: TrajectoryBlock) -> None:
        for step, row in np.ndindex(block.length, len(block.envs)):
            env = block.envs[row]
            age = (0 if block.cut_before[step, row] else self._ages.get(env, 0)) + (not block.dropped[step, row])
            has_ended = not block.dropped[step, row] and (block.terminated[step, row] or block.truncated[step, row])
            self._ages[env], self._oldest = 0 if has_ended else age, max(self._oldest, age)
            if has_ended and block.truncated[step, row]:
                self._lengths.append(age)
        if self._oldest >= self._longest or min(self._lengths, default=self._oldest) < self._oldest:
            self.is_settled = True
        elif len(self._lengths) >= _EPISODES_TO_JUDGE_BY:
            self.is_settled, self.steps = True, self._oldest

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
