"""Keeps a run's latest score and its best policy, both on the task that the run is evaluated on now."""

import copy
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol, TypeAlias

from rltrain.storage.checkpoints import Checkpoints
from rltrain.storage.folder import shown_path
from rltrain.storage.task import Task, listing
from rltrain.training.evaluation import BorrowedEnvs, Evaluator
from rltrain.training.held_out import HeldOutScorer
from rltrain.training.limit_evaluation import LimitEvaluator
from rltrain.training.rounds import Rounds

log = logging.getLogger(__name__)

Scorer: TypeAlias = Evaluator | LimitEvaluator | HeldOutScorer


@dataclass
class Record:
    """What a run has reported so far. It is saved in each checkpoint."""

    execution: str
    """Whether updates were compiled, with which torch, and for what. A change alters the last bits of the weights."""
    agent_revision: int
    code: dict[str, str]
    """The hash of each of the user's files."""
    unsaved: dict[str, str] | None = None
    """Digests of the Python state of the agent and its networks."""
    logged_step: int = 0
    evaluated_step: int = 0
    train_return: float | None = None
    train_seconds: float = 0.0
    wall_seconds: float = 0.0
    """Of all its starts, with start-up and evaluation."""
    resume_exact: bool = True
    eval_return: float | None = None
    eval_rates: dict[str, float] = field(default_factory=dict)
    """The rates of a game's outcomes, or of success."""
    eval_info: dict[str, float] = field(default_factory=dict)
    eval_info_per_step: dict[str, dict[str, float]] = field(default_factory=dict)
    eval_episodes_cut: int = 0
    held_out: dict[str, float] = field(default_factory=dict)
    """With no env, the losses on episodes that were kept from training."""
    limits: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The verdict on each."""
    limit_excess: float = 0.0
    """It is 0 if they are all met. Policies are ranked by this first, and then by their return."""
    verdict_episodes: int | None = None
    verdict_steps: int | None = None
    """What `trainer.verdict_steps` came to, if the clock lowered it."""
    task: dict[str, Any] | None = None
    """The `Task` that the scores above were measured on."""
    task_since: int = 0
    """Scores that were logged before this step are of another task."""
    is_score_stale: bool = False
    """Whether the evaluation at `evaluated_step` must be repeated, since the task has changed."""

    def set_scores(self, scores: dict[str, Any]) -> None:
        self.eval_return, self.eval_episodes_cut = scores.get("return_mean"), scores.get("episodes_cut", 0)
        self.eval_rates = {name: rate for name, rate in scores.items() if name.endswith("_rate")}
        self.eval_info, self.eval_info_per_step = scores.get("info", {}), scores.get("info_per_step", {})
        self.held_out = scores.get("held_out", {})
        self.limits, self.limit_excess = scores.get("limits", {}), scores.get("limit_excess", 0.0)
        self.verdict_episodes, self.verdict_steps = scores.get("verdict_episodes"), scores.get("verdict_steps")


class TaskSource(Protocol):
    task: Task
    """The present task. The methods change it in place."""

    def note_writes(self) -> None:
        """Counts the files and globals that have changed since either method's last call as the env's own output."""

    def note_edits(self) -> None:
        """Counts the files that have changed since then as new data."""


class Scoreboard:
    def __init__(
        self,
        rounds: Rounds,
        scorer: Scorer | None,
        record: Record,
        checkpoints: Checkpoints,
        model_description: dict[str, Any],
    ) -> None:
        """With no `scorer`, the score is the recent training return."""
        self._rounds, self._scorer, self._record, self._checkpoints = rounds, scorer, record, checkpoints
        self._model_description = model_description
        inner = scorer.evaluator if isinstance(scorer, LimitEvaluator) else scorer
        self._evaluator = inner if isinstance(inner, Evaluator) else None
        self.source = "evaluation" if self._evaluator else "none" if scorer else "training"
        envs = self._evaluator and self._evaluator.envs
        self.borrowed_envs = envs if isinstance(envs, BorrowedEnvs) and envs.are_shared else None
        self._has_scored = False

    def set_task(self, source: TaskSource) -> bool:
        """Returns whether the task has changed."""
        record, self._watch, self._task = self._record, source, source.task
        best = self._checkpoints.best_policy() or {}
        self._best_score: float | None = best.get("eval_return")
        self._best_excess: float = best.get("limit_excess", 0.0)
        self._best_task = Task(**best["task"]) if best else self._task
        if changes := self._follow_task():
            log.info("%s, so the earlier scores no longer count.", listing(changes))
            record.is_score_stale = 0 < record.evaluated_step == self._rounds.schedule.step()
            record.task_since += not record.is_score_stale
        if record.eval_episodes_cut and self._evaluator:
            self._evaluator.limit.assume_endless()
        return bool(changes)

    def evaluate(self, pause: Callable[[], bool]) -> dict[str, Any] | None:
        """Scores the present weights. Returns `None` if `pause` cut that short."""
        record, schedule = self._record, self._rounds.schedule
        scores: dict[str, Any] | None = None
        # Until its first evaluation has ended, a changed file counts as the env's own output, and after that as an edit.
        self._watch.note_edits() if self._has_scored else self._watch.note_writes()
        if changes := self._follow_task():
            log.warning("%s while the run trained, so its earlier scores no longer count.", listing(changes))
        if not self._scorer:
            scores = {"return_mean": self._rounds.diagnosis.recent_score}
        elif self._rescore_best(pause):
            scores = self._scorer.score(schedule.progress(), pause)
            scores = scores if scores and self._retest_best(scores, pause) else None
        self._watch.note_writes()
        if scores:
            record.evaluated_step, record.is_score_stale, self._has_scored = schedule.step(), False, True
            record.set_scores(scores)
            if self._evaluator:
                self._rounds.diagnosis.observe_evaluation(record.evaluated_step, scores)
            if self._evaluator and self._beats_best(scores):
                self._save_best(self.policy())
        return scores

    def prepare_to_save(self) -> None:
        if not self._has_scored:
            self._watch.note_writes()
        self._follow_task()

    def policy(self) -> dict[str, Any]:
        """The present weights, with their score if they have one."""
        rounds, record = self._rounds, self._record
        is_scored, limits = record.evaluated_step == rounds.schedule.step(), {}
        if multipliers := rounds.learner.multipliers:
            limits["limits"] = [asdict(limit) for limit in multipliers.statistics.informed_limits()]
            limits |= {name: getattr(record, name) for name in ("limit_excess", "verdict_episodes") if is_scored}
        return (
            self._model_description
            | limits
            | {
                "weights": rounds.model.arrays(optimizers=False),
                "env_steps": rounds.source.env_steps,
                "updates": rounds.updates,
                "progress": rounds.schedule.progress(),
                "eval_return": record.eval_return if is_scored else None,
                "task": self._task.to_json(),
            }
        )

    def summary(self) -> dict[str, Any]:
        record = self._record
        names = ("eval_return", "eval_info", "eval_info_per_step", "eval_episodes_cut", "task_since")
        summary = {name: getattr(record, name) for name in names} | record.eval_rates
        summary |= {"best_eval_return": self._best(), "score_source": self.source, "task": self._task.to_json()}
        return summary | {name: getattr(record, name) for name in ("held_out", "limits") if getattr(record, name)}

    def _follow_task(self) -> list[str]:
        """Forgets the scores if the task has changed since they were recorded, and returns what has changed."""
        record, task = self._record, self._task
        if changes := Task(**record.task).changes(task) if record.task else []:
            record.set_scores({})
            record.task_since = self._rounds.schedule.step()
        record.task = task.to_json()
        return changes

    def _best(self) -> float | None:
        return None if self._best_task.changes(self._task) else self._best_score

    def _beats_best(self, scores: dict[str, Any]) -> bool:
        rank = -scores.get("limit_excess", 0.0), scores["return_mean"]
        return (best := self._best()) is None or rank >= (-self._best_excess, best)

    def _save_best(self, policy: dict[str, Any]) -> None:
        self._checkpoints.save_best(policy)
        self._best_score, self._best_task = policy["eval_return"], copy.deepcopy(self._task)
        self._best_excess = policy.get("limit_excess", 0.0)

    def _rescore_best(self, pause: Callable[[], bool]) -> bool:
        """Evaluates a best policy of another task again, and keeps its old file. Returns false if `pause` cut that short."""
        checkpoints = self._checkpoints
        if not (self._evaluator and self._best_task.changes(self._task) and (saved := checkpoints.best_policy())):
            return True
        if policy := self._scored_again(saved, saved.get("verdict_episodes"), pause):
            score, kept = policy["eval_return"], shown_path(checkpoints.set_best_aside())
            log.info("The best policy so far now scores %.5g. It is kept with its earlier score as %s.", score, kept)
            self._save_best(policy)
        return policy is not None

    def _retest_best(self, final: dict[str, Any], pause: Callable[[], bool]) -> bool:
        """To stay ahead of a run's final policy, one with no confidence bound within its limits takes the same verdict.

        A limit of 0 has no such bound, and a few clean episodes pass it. Returns false if `pause` cut this short.
        """
        scorer, episodes = self._scorer, final.get("verdict_episodes")
        if not (isinstance(scorer, LimitEvaluator) and episodes) or self._beats_best(final):
            return True
        is_shown = not self._best_excess and all(verdict["bound"] for verdict in final["limits"].values())
        if is_shown or not (saved := self._checkpoints.best_policy()) or (saved["verdict_episodes"] or 0) >= episodes:
            return True
        if not scorer.has_time_for(episodes * final["length_mean"]):
            self._best_score = self._best_score if final["limit_excess"] else None
            return True
        if policy := self._scored_again(saved, episodes, pause):
            self._save_best(policy)
        return policy is not None

    def _scored_again(
        self, saved: dict[str, Any], verdict_episodes: int | None, pause: Callable[[], bool]
    ) -> dict[str, Any] | None:
        """A saved policy with its score on the present task, or `None` if `pause` cut that short."""
        assert self._evaluator
        model = self._rounds.model
        present = copy.deepcopy(model.arrays(optimizers=False))
        try:
            model.load(saved["weights"])
            if isinstance(self._scorer, LimitEvaluator):
                scores = self._scorer.judge(saved["progress"], pause, verdict_episodes)
            else:
                scores = self._evaluator.score(saved["progress"], pause)
            if not scores:
                return None
            position = {name: saved[name] for name in ("env_steps", "updates", "progress")}
            position |= {name: scores[name] for name in ("limit_excess", "verdict_episodes") if name in scores}
            return copy.deepcopy(self.policy()) | position | {"eval_return": scores["return_mean"]}
        finally:
            model.load(present)
