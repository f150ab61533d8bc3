"""The loop: collect and learn, then evaluate, log and save when each is due."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rltrain.logs.loggers import JsonLinesLogger, Logger
from rltrain.logs.progress import ProgressDisplay
from rltrain.storage.checkpoints import CheckpointWriter
from rltrain.storage.folder import RunFolder
from rltrain.storage.task import USUAL_MAX_STEPS, Task, listing
from rltrain.system.signals import StopRequest
from rltrain.training.best import BestPolicy
from rltrain.training.rounds import Rounds
from rltrain.training.scoring import EvaluationScorer, Scorer, TaskSource
from rltrain.training.video import Camera
from rltrain.utils.errors import ActorError, CheckpointError, DivergedError

log = logging.getLogger(__name__)

_DISPLAY_SECONDS = 0.25
# With `checkpoint_every: auto`, the wait is at least this long, and 60 times as long as the last save took.
_SAVE_SECONDS, _SAVE_RATIO = 30.0, 60


@dataclass
class Record:
    """What a run has reported so far. It is saved in each checkpoint."""

    execution: str
    """Compiled or not, with which torch, and on what. A change alters the last bits of the weights."""
    agent_revision: int
    code: dict[str, str]
    """The hash of each of the user's files."""
    unsaved: dict[str, str] | None = None
    """The fingerprint of the Python state of the agent and its networks."""
    logged_step: int = 0
    evaluated_step: int = 0
    train_return: float | None = None
    eval_return: float | None = None
    eval_rates: dict[str, float] = dataclasses.field(default_factory=dict)
    """Of a game's outcomes, or of success."""
    eval_info: dict[str, float] = dataclasses.field(default_factory=dict)
    held_out: dict[str, float] = dataclasses.field(default_factory=dict)
    """With no env: the losses on episodes that were kept from training."""
    train_seconds: float = 0.0
    resume_exact: bool = True
    eval_info_per_step: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    eval_episodes_cut: int = 0
    task: dict[str, Any] | None = None
    """The one that the scores above are of. See `Task`."""
    task_since: int = 0
    """Scores that were logged before this step are of another task."""
    assumed_task: dict[str, Any] | None = None
    """That of the scores which the run had before it stored tasks."""
    is_score_stale: bool = False
    """Whether the evaluation at `evaluated_step` must be repeated, since the task has changed."""

    def set_scores(self, scores: dict[str, Any]) -> None:
        self.eval_return, self.eval_episodes_cut = scores.get("return_mean"), scores.get("episodes_cut", 0)
        self.eval_rates = {name: rate for name, rate in scores.items() if name.endswith("_rate")}
        self.eval_info, self.eval_info_per_step = scores.get("info", {}), scores.get("info_per_step", {})
        self.held_out = scores.get("held_out", {})


class Trainer:
    def __init__(
        self,
        rounds: Rounds,
        scorer: Scorer,
        folder: RunFolder,
        loggers: Sequence[Logger],
        record: Record,
        writer: CheckpointWriter,
        camera: Camera | None = None,
    ) -> None:
        self._writer, self._camera = writer, camera
        self.rounds, self.record = rounds, record
        self._settings, self._source = rounds.settings, rounds.source
        self._scorer, self._folder = scorer, folder
        self._curves = JsonLinesLogger(folder.path, record.logged_step + 1)
        self._loggers = [self._curves, *loggers]
        self._display = ProgressDisplay()
        self._saved_step = self._timed_step = self.rounds.step
        self._other_seconds = {"evaluate": 0.0, "checkpoint": 0.0}
        self._clock = self._timed_at = self._show_at = time.perf_counter()
        self._save_at = self._clock + _SAVE_SECONDS

    def set_task(self, source: TaskSource, assumed: Task | None) -> None:
        """Call before anything else. `assumed` is the task of a checkpoint that has stored none."""
        record = self.record
        if assumed and not record.task:
            record.task = record.assumed_task = assumed.to_json()
        self._task_source, self._best = source, BestPolicy(self._writer, source.task, record.assumed_task)
        self._has_scored = False
        if changes := self._follow_task():
            log.info("%s, so the earlier scores no longer count.", listing(changes))
            record.is_score_stale = 0 < record.evaluated_step == self.rounds.step
            record.task_since = self.rounds.step + (not record.is_score_stale)
            self._save()

    def train(self, stop: StopRequest) -> None:
        """Returns once the run has finished or was asked to stop, and is saved."""
        rounds, pause = self.rounds, stop.is_set

        def pause_or_evaluate() -> bool:
            return pause() or self._scorer.can_score(self._next_evaluation_step())

        pause_collecting = pause_or_evaluate if self._scorer.interrupts_rounds else pause
        report_step = self._next_report_step()
        with self._display, contextlib.closing(self._curves):
            while not (self.is_finished or pause()):
                if self.record.is_score_stale or (self.rounds.step >= report_step and self._is_report_due()):
                    self._report_or_save(stop)
                    report_step = self._next_report_step()
                    continue
                self._save_and_show_if_due()
                try:
                    rounds.collect(pause_collecting)
                except ActorError:
                    self._save()
                    raise
                rounds.learn(pause)
            if self.is_finished:
                rounds.learner.executor.check_last_updates()
            score = self.record.eval_return
            if self.is_finished and score is not None and rounds.has_enough_updates and not rounds.model.spec.is_game:
                rounds.diagnosis.check_final_score(score)
            self._save()

    @property
    def is_finished(self) -> bool:
        """Every run ends on an evaluation."""
        steps, score, goal = self.rounds.step, self.record.eval_return, self._settings.stop_at_return
        if self.record.evaluated_step != steps or not steps or self.record.is_score_stale:
            return False
        return steps >= self.rounds.budget or (goal is not None and score is not None and score >= goal)

    def summary(self) -> dict[str, Any]:
        self._count_time()
        doubts = self.rounds.learner.executor.updates_in_doubt
        return (
            {
                "env_steps": self._source.env_steps,
                "updates": self.rounds.updates,
                "eval_return": self.record.eval_return,
                "best_eval_return": self._best.score,
                "score_source": self._scorer.source,
                "eval_info": self.record.eval_info,
                "eval_info_per_step": self.record.eval_info_per_step,
                "eval_episodes_cut": self.record.eval_episodes_cut,
                "task": self._task_source.task.to_json(),
                "task_since": self.record.task_since,
                "train_seconds": round(self.record.train_seconds, 3),
                "weights_sha256": self.rounds.model.sha256(),
                "resume_exact": self.record.resume_exact,
                "env_restarts": self._source.counts()["env_restarts"],
                "engine_faults": self._source.counts()["engine_faults"],
            }
            | self.record.eval_rates
            | ({"updates_in_doubt": doubts} if doubts else {})
            | ({"held_out": self.record.held_out} if self.record.held_out else {})
        )

    def _follow_task(self) -> list[str]:
        """Forgets the scores if the task has changed since they were recorded, and returns what has."""
        record, task = self.record, self._task_source.task
        earlier = Task(**record.task) if record.task else task
        if changes := earlier.changes(task):
            record.set_scores({})
            record.task_since = self.rounds.step
        else:
            task.has_long_episodes |= earlier.has_long_episodes
        record.task = task.to_json()
        return changes

    def _next_report_step(self) -> float:
        due = min(_next_multiple(self.record.logged_step, self._settings.log_every), self._next_evaluation_step())
        return max(due, self.record.logged_step + 1)

    def _is_report_due(self) -> bool:
        if self.rounds.phase == "between":
            return self._is_scoring_due() or self.rounds.step >= _next_multiple(
                self.record.logged_step, self._settings.log_every
            )
        return self.rounds.phase == "collecting" and self._scorer.interrupts_rounds and self._is_scoring_due()

    def _is_scoring_due(self) -> bool:
        step, due = self.rounds.step, self._next_evaluation_step()
        if step >= self.rounds.budget:
            return self.rounds.phase == "between"
        return step >= due and self._scorer.can_score(due)

    def _next_evaluation_step(self) -> float:
        return min(_next_multiple(self.record.evaluated_step, self._settings.eval_every), self.rounds.budget)

    def _report_or_save(self, stop: StopRequest) -> None:
        """A failing evaluation env or logger leaves training intact, so it must cost none."""
        before = dataclasses.replace(self.record)
        try:
            self._report(stop)
        except (CheckpointError, DivergedError):
            raise
        except Exception:
            self.record = before
            if not stop.is_set():
                self._save()
                raise

    def _report(self, stop: StopRequest) -> None:
        step, record, scalars = self.rounds.step, self.record, {}
        self.rounds.check_finite()
        if record.is_score_stale or self._is_scoring_due():
            if (scores := self._score(stop)) is None:
                return
            scalars = _as_scalars(scores) if self._scorer.source == "evaluation" else {}
            scalars |= {f"held_out/{name}": loss for name, loss in record.held_out.items()}
        scalars |= self.rounds.drain_scalars() | self._drain_times()
        finite = {tag: value for tag, value in scalars.items() if math.isfinite(value)}
        for logger in self._loggers:
            logger.log(step, finite)
        record.logged_step, record.train_return = step, scalars.get("train/return", record.train_return)
        if record.evaluated_step == step:
            self._folder.write_summary("running", **self.summary())
            self._show(is_evaluation=True)

    def _score(self, stop: StopRequest) -> dict[str, Any] | None:
        self._count_time()
        scorer, source, record, scores = self._scorer, self._task_source, self.record, None
        # An env that writes to a file will have done so by the end of its first evaluation.
        source.note_edits() if self._has_scored else source.note_writes()
        if changes := self._follow_task():
            log.warning("%s while the run trained, so its earlier scores no longer count.", listing(changes))
        if not isinstance(scorer, EvaluationScorer) or self._best.rescore(scorer, self.rounds.model, stop.is_set):
            scores = scorer.score(self.rounds, stop.is_set)
        source.note_writes()
        if scores:
            is_long = scores.get("episodes_cut") or scores.get("length_mean", 0) >= USUAL_MAX_STEPS
            source.task.has_long_episodes |= bool(is_long)
            record.evaluated_step, record.is_score_stale, self._has_scored = self.rounds.step, False, True
            record.set_scores(scores)
            if scorer.source == "evaluation":
                self._best.offer(scores["return_mean"], self._policy)
        if scores and self._camera:
            gif = self._camera.film(stop.is_set)
            for log_gif in filter(None, (getattr(logger, "log_gif", None) for logger in self._loggers)):
                log_gif(self.rounds.step, "eval/video", gif)
        started, self._clock = self._clock, time.perf_counter()
        self._other_seconds["evaluate"] += self._clock - started
        return scores

    def _save_and_show_if_due(self) -> None:
        now, every = time.perf_counter(), self._settings.checkpoint_every
        if now >= self._save_at if every == "auto" else self.rounds.step >= _next_multiple(self._saved_step, every):
            self._save()
        if now >= self._show_at:
            self._show_at = now + _DISPLAY_SECONDS
            self._show()

    def _show(self, is_evaluation: bool = False) -> None:
        rounds, record = self.rounds, self.record
        scores = {
            "return": record.train_return,
            "eval": record.eval_return if self._scorer.source == "evaluation" else None,
        }
        scores["held-out loss"] = record.held_out.get("loss_actor")
        if rounds.learns_from_data_alone or not self._settings.total_steps:
            self._display.show(rounds.updates, rounds.data_updates, "updates", scores, is_evaluation)
        else:
            self._display.show(rounds.step, rounds.budget, "steps", scores, is_evaluation)

    def _save(self) -> None:
        self.rounds.check_finite()
        self._count_time()
        started = self._clock
        # Curves reach the disk first, so that a checkpoint never claims more than they hold.
        self._curves.sync()
        if not self._has_scored:
            self._task_source.note_writes()
        self._follow_task()
        self.record.unsaved = self.rounds.model.python_state()
        self._writer.save_state(self._policy(), record=vars(self.record), training=self.rounds.state_dict())
        self._saved_step = self.rounds.step
        self._folder.write_summary("running", **self.summary(), checkpoint_step=self._saved_step)
        self._other_seconds["checkpoint"] += self._clock - started
        self._save_at = self._clock + max(_SAVE_SECONDS, _SAVE_RATIO * (self._clock - started))

    def _policy(self) -> dict[str, Any]:
        is_scored = self.record.evaluated_step == self.rounds.step
        return {
            "weights": self.rounds.model.arrays(optimizers=False),
            "env_steps": self._source.env_steps,
            "updates": self.rounds.updates,
            "progress": self.rounds.progress,
            "eval_return": self.record.eval_return if is_scored else None,
            "task": self._task_source.task.to_json(),
        }

    def _count_time(self) -> None:
        started, self._clock = self._clock, time.perf_counter()
        self.record.train_seconds += self._clock - started

    def _drain_times(self) -> dict[str, float]:
        self._count_time()
        elapsed, steps = self._clock - self._timed_at, self.rounds.step - self._timed_step
        scalars = {"time/steps_per_second": steps / (elapsed - self._other_seconds["evaluate"])}
        scalars["time/train_seconds"] = self.record.train_seconds
        for seconds in (self.rounds.seconds, self.rounds.learner.seconds, self._other_seconds):
            scalars |= {f"time/share_{name}": spent / elapsed for name, spent in seconds.items()}
            seconds.update(dict.fromkeys(seconds, 0.0))
        self._timed_at, self._timed_step = self._clock, self.rounds.step
        return scalars


def _as_scalars(scores: dict[str, Any]) -> dict[str, float]:
    scalars = {"return": scores["return_mean"], "return_std": scores["return_std"], "length": scores["length_mean"]}
    if scores["engine_faults"]:
        scalars["engine_faults"] = scores["engine_faults"]
    scalars |= {name: value for name, value in scores.items() if name.endswith(("_rate", "_inner", "_outer"))}
    scalars |= {f"info/{key}": mean for key, mean in scores["info"].items()}
    scalars |= {f"info_per_step/{key}": figures["mean"] for key, figures in scores.get("info_per_step", {}).items()}
    return {f"eval/{name}": value for name, value in scalars.items()}


def _next_multiple(step: int, period: int | None) -> float:
    return (step // period + 1) * period if period else math.inf
