"""The episodes in flight: their seeds, returns, lengths, and the actions that would replay them."""

import operator
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltrain.specs.info import InfoTotals
from rltrain.utils.seeding import episode_seed
from rltrain.utils.trees import Array

REPLAY_LIMIT = 200_000
"""Steps of actions that are kept. A longer episode cannot be restored."""


class Episode(NamedTuple):
    env: int
    number: int
    """Which of that env's episodes this was, from 0."""
    score: float
    length: int
    was_cut: bool
    timed_out: bool
    """Whether it is a game that a step limit ended."""
    other_score: float | None = None
    """With wrappers: the return above them if the score is taken beneath, or the reverse."""
    info: InfoTotals | None = None
    """In evaluation: the totals of each number in its `info`, by tag."""
    seed: int | None = None
    """In evaluation: the seed of its reset, unless the env reset itself."""
    lost: int = 0
    """In evaluation: how many episodes its env began before it, and lost to a failure."""


class EpisodeTracker:
    def __init__(self, num_envs: int, seed: int, evaluation: bool) -> None:
        self.seed, self.is_evaluation = seed, evaluation
        self.steps = 0
        """Lockstep steps so far."""
        self.numbers = [-1] * num_envs
        self.started_at = [0] * num_envs
        self.scores = [0.0] * num_envs
        self.completed = np.zeros(num_envs, np.int64)
        self.lost = [0] * num_envs
        """In evaluation: the episodes that each env has lost to a failure since it last completed one."""
        self.actions: deque[Array] = deque(maxlen=0 if evaluation else REPLAY_LIMIT)
        self.finished: list[Episode] = []
        self.first_env = 0
        """Which of an evaluation's envs row 0 is."""

    def stand_in_for(self, env: int, number: int) -> None:
        """Before its first reset, makes a sampler of one env play that env's episodes, starting with episode `number`."""
        # A game's seats alternate by `completed` plus the row, so the env's number has to be part of `completed`.
        self.first_env, self.numbers[0], self.completed[0] = env, number - 1, env + number

    def identity(self, row: int) -> tuple[int, int]:
        """The `env` and `number` that the row's episode will have."""
        return self.first_env + row, int(self.completed[row]) - self.first_env

    def begin(self, rows: Sequence[int]) -> list[int]:
        """Starts the next episode of each row, and returns their seeds."""
        for row in rows:
            self.numbers[row] += 1
            self.started_at[row] = self.steps
            self.scores[row] = 0.0
        longest = self.steps - min(self.started_at)
        while len(self.actions) > longest:
            self.actions.popleft()
        return self.seeds(rows)

    def add_rewards(self, rewards: Iterable[float]) -> None:
        # For a few envs, a list is several times faster than NumPy.
        self.scores = list(map(operator.add, self.scores, rewards))

    def unbegun(self) -> list[int]:
        """The rows whose episode is about to take its first step."""
        return [row for row, start in enumerate(self.started_at) if start == self.steps]

    def seeds(self, rows: Sequence[int]) -> list[int]:
        return [episode_seed(self.seed, self.first_env + row, self.numbers[row], self.is_evaluation) for row in rows]

    def finish(self, row: int, *details: Any) -> None:
        """`details` are `Episode`'s fields from `was_cut` to `seed`."""
        episode = Episode(*self.identity(row), self.scores[row], self.steps - self.started_at[row], *details)
        self.finished.append(episode._replace(lost=self.lost[row]))
        self.completed[row] += 1
        self.lost[row] = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "numbers": self.numbers,
            "started_at": self.started_at,
            "scores": np.array(self.scores, np.float64),
            "completed": self.completed,
            "actions": np.array(self.actions),
            "finished": [list(episode) for episode in self.finished],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.numbers, self.started_at = state["steps"], state["numbers"], state["started_at"]
        self.scores, self.completed[:] = state["scores"].tolist(), state["completed"]
        self.actions = deque(np.array(state["actions"]), maxlen=REPLAY_LIMIT)
        self.finished = [Episode(*fields) for fields in state["finished"]]
