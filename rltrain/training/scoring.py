"""How a run comes by its score: by evaluating, or with evaluation off, from its training episodes."""

from collections.abc import Callable
from typing import Any, Protocol

from rltrain.storage.task import Task
from rltrain.training.evaluation import Evaluator, ModelPlayer
from rltrain.training.rounds import Rounds


class Scorer(Protocol):
    source: str
    """What the score is of, as the summary names it."""
    interrupts_rounds: bool

    def can_score(self, due_step: float) -> bool: ...

    def score(self, rounds: Rounds, pause: Callable[[], bool]) -> dict[str, Any] | None:
        """`return_mean` and more, or `None` if `pause` cut it short."""


class TaskSource(Protocol):
    task: Task
    """The one that scores are of now. The methods change it in place."""

    def note_writes(self) -> None:
        """Takes the files and globals that have changed since the last call of either method for the env's outputs."""

    def note_edits(self) -> None:
        """Takes the files that have changed since then for new data."""


class EvaluationScorer:
    source = "evaluation"

    def __init__(self, evaluator: Evaluator, player: ModelPlayer, interrupts_rounds: bool) -> None:
        self._evaluator, self._player, self.interrupts_rounds = evaluator, player, interrupts_rounds

    def can_score(self, due_step: float) -> bool:
        return not self.interrupts_rounds or self._evaluator.envs.are_free(due_step)

    def score(self, rounds: Rounds, pause: Callable[[], bool]) -> dict[str, Any] | None:
        return self.score_at(rounds.progress, pause)

    def score_at(self, progress: float, pause: Callable[[], bool]) -> dict[str, Any] | None:
        return self._evaluator.evaluate(self._player.at(progress), pause)


class TrainingScorer:
    source, interrupts_rounds = "training", False

    def can_score(self, due_step: float) -> bool:
        return True

    def score(self, rounds: Rounds, pause: Callable[[], bool]) -> dict[str, Any] | None:
        return {"return_mean": rounds.recent_return()}
