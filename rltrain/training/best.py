"""Keeps `best.npz`: the policy with the best evaluation on the run's present task."""

import copy
import logging
from collections.abc import Callable
from typing import Any

from rltrain.learning.model import Model
from rltrain.storage.checkpoints import CheckpointWriter
from rltrain.storage.folder import shown_path
from rltrain.storage.task import Task
from rltrain.training.scoring import EvaluationScorer

log = logging.getLogger(__name__)


class BestPolicy:
    def __init__(self, writer: CheckpointWriter, task: Task, assumed_task: dict[str, Any] | None) -> None:
        """`task` is the present one, and may change. `assumed_task` is for a file from before policies stored theirs."""
        self._writer, self._task = writer, task
        self._score: float | None = None
        self._scored_on = task
        if saved := writer.checkpoints.best_policy():
            self._score = saved["eval_return"]
            self._scored_on = Task(**saved.get("task") or assumed_task or task.to_json())

    @property
    def score(self) -> float | None:
        """`None` while the saved score is of another task."""
        return None if self._scored_on.changes(self._task) else self._score

    def offer(self, score: float, policy: Callable[[], dict[str, Any]]) -> None:
        if self.score is None or score >= self.score:
            self._writer.save_best(policy())
            self._score, self._scored_on = score, copy.deepcopy(self._task)

    def rescore(self, scorer: EvaluationScorer, model: Model, pause: Callable[[], bool]) -> bool:
        """Evaluates a best policy of another task again, and keeps its old file. Returns false if `pause` cut that short."""
        checkpoints = self._writer.checkpoints
        if not (self._scored_on.changes(self._task) and (saved := checkpoints.best_policy())):
            return True
        present = copy.deepcopy(model.arrays(optimizers=False))
        try:
            model.load(saved["weights"])
            weights = copy.deepcopy(model.arrays(optimizers=False))
            scores = scorer.score_at(saved["progress"], pause)
        finally:
            model.load(present)
        if scores is None:
            return False
        score, kept = scores["return_mean"], shown_path(checkpoints.set_best_aside())
        log.info("The best policy so far now scores %.5g. It is kept with its earlier score as %s.", score, kept)
        position = {name: saved.get(name, 0) for name in ("env_steps", "updates", "progress")}
        self.offer(score, lambda: position | {"weights": weights, "eval_return": score, "task": self._task.to_json()})
        return True
