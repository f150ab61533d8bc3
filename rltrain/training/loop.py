"""The loop: collect and learn, then evaluate, log and save when each is due."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from rltrain.logs.loggers import JsonLinesLogger, Logger
from rltrain.logs.progress import ProgressDisplay
from rltrain.storage.folder import RunFolder
from rltrain.system import stopwatch
from rltrain.system.signals import StopRequest
from rltrain.training.deadline import Deadline
from rltrain.training.played import as_scalars
from rltrain.training.rounds import Rounds
from rltrain.training.scores import Record, Scoreboard, Scorer, TaskSource
from rltrain.training.video import Camera
from rltrain.utils.budget import UNLIMITED
from rltrain.utils.errors import ActorError, CheckpointError, DivergedError

_DISPLAY_SECONDS = 0.25


class Trainer:
    def __init__(
        self,
        rounds: Rounds,
        scorer: Scorer | None,
        folder: RunFolder,
        loggers: Sequence[Logger],
        record: Record,
        config: dict[str, Any],
        model_description: dict[str, Any],
        camera: Camera | None,
        deadline: Deadline | None,
    ) -> None:
        self.record, self.rounds, self._schedule = record, rounds, rounds.schedule
        self._folder, self._config, self._camera = folder, config, camera
        self._plan, self.deadline = rounds.schedule.plan, deadline
        self._scores = Scoreboard(rounds, scorer, record, folder.checkpoints, model_description)
        self._curves = JsonLinesLogger(folder.path, record.logged_step + 1)
        self.loggers, self._display = loggers, ProgressDisplay()
        self._seconds = {"evaluate": 0.0, "checkpoint": 0.0}
        self._counted_at = self._show_at = time.perf_counter()
        self._last_timing = self._schedule.step(), record.train_seconds
        self._save_at = self._schedule.checkpoints.due_after(self._schedule.checkpoints.clock())

    def set_task(self, source: TaskSource) -> None:
        """Call before anything else."""
        if self._scores.set_task(source):
            self._save()

    def train(self, stop: StopRequest) -> None:
        """Returns once the run has finished, was asked to stop, is overdue or has found hidden state, and is saved."""
        rounds, schedule, deadline = self.rounds, self._schedule, self.deadline
        pause: Callable[[], bool] = (lambda: stop.is_set() or deadline.is_overdue()) if deadline else stop.is_set
        self._pause = pause
        pause_collecting = (lambda: pause() or self._is_evaluation_due()) if self._scores.borrowed_envs else pause
        # No log or evaluation is due before this step, so most rounds can skip those checks.
        quiet_until = 0.0
        with self._display, contextlib.closing(self._curves), contextlib.ExitStack() as cleanup:
            cleanup.callback(rounds.learner.end_thread)
            while True:
                # Only an evaluation finishes a run, so most rounds need not ask.
                is_scored = (step := schedule.step()) == self.record.evaluated_step
                if (is_scored and self.is_finished) or pause() or rounds.hidden_state:
                    break
                if deadline and rounds.phase == "between" and deadline.tick(self._next_evaluation()):
                    quiet_until = 0.0
                    if self.is_finished:
                        break
                if step >= quiet_until or step >= self._plan.length:
                    if self._is_evaluation_due() or (rounds.phase == "between" and step >= self._next_log()):
                        self._report_or_save(stop)
                        continue
                    quiet_until = min(self._next_log(), self._next_evaluation())
                if schedule.checkpoints.clock() >= self._save_at:
                    self._save()
                if time.perf_counter() >= self._show_at:
                    self._show()
                try:
                    rounds.advance(pause_collecting, pause)
                except ActorError:
                    self._save()
                    raise
            if self.is_finished:
                rounds.check_finite()
                rounds.learner.executor.check_last_updates()
            self._save()
            if self.is_finished:
                self._advise(rounds)

    @property
    def is_finished(self) -> bool:
        """Every run ends on an evaluation."""
        record, step = self.record, self._schedule.step()
        is_scored = 0 < step == record.evaluated_step and not record.is_score_stale
        return is_scored and self._plan.is_met(step, None if record.limit_excess else record.eval_return)

    def summary(self) -> dict[str, Any]:
        rounds, counts = self.rounds, self.rounds.source.counts()
        self._count_training_time()
        doubts, changed_at = rounds.learner.executor.updates_in_doubt, self._plan.state.budget_changed_at
        return {
            "env_steps": rounds.source.env_steps,
            "updates": rounds.updates,
            **self._scores.summary(),
            "train_seconds": round(self.record.train_seconds, 3),
            "weights_sha256": rounds.model.sha256(),
            "resume_exact": self.record.resume_exact,
            "env_restarts": counts["env_restarts"],
            "engine_faults": counts["engine_faults"],
            "budget_changed_at": changed_at,
            "stop_reason": self._stop_reason() if self.is_finished else None,
            "repeat_overrides": None,
        } | ({"updates_in_doubt": doubts} if doubts else {})

    def _stop_reason(self) -> str:
        return self._plan.stop_reason if self._schedule.step() >= self._plan.length else "return"

    def _advise(self, rounds: Rounds) -> None:
        """A run that stopped early has reached its target, and needs no advice."""
        if self._schedule.step() >= self._plan.length:
            is_alike = not (self._config["env"].get("eval_kwargs") or self.record.eval_episodes_cut)
            last_round = rounds.source.block if rounds.source.env_steps else None
            rounds.diagnosis.advise(rounds.updates, rounds.learner.buffer, last_round, self.record.task_since, is_alike)

    def _next_log(self) -> float:
        """A check for a plateau needs the latest episodes, and so comes with a line of the curves."""
        plateau = self.rounds.plateau
        return min(self._schedule.logs.due_after(self.record.logged_step), plateau.next_check if plateau else math.inf)

    def _next_evaluation(self) -> float:
        return self._schedule.evaluations.due_after(self.record.evaluated_step)

    def _is_evaluation_due(self) -> bool:
        """An evaluation waits for the round's end. One that borrows the training envs waits for an episode's end."""
        step, phase, borrowed = self._schedule.step(), self.rounds.phase, self._scores.borrowed_envs
        if self.record.is_score_stale:
            return True
        if step >= self._plan.length:
            return phase == "between"
        if borrowed:
            return phase != "learning" and borrowed.are_free(self._next_evaluation(), self._plan.length)
        is_due = step >= self._next_evaluation()
        return phase == "between" and (self.deadline.should_evaluate(is_due) if self.deadline else is_due)

    def _report_or_save(self, stop: StopRequest) -> None:
        """A failing evaluation env or logger leaves training intact, so the run is saved before it ends."""
        before = dict(vars(self.record))
        try:
            self._report()
        except (CheckpointError, DivergedError):
            raise
        except Exception:
            vars(self.record).update(before)
            if not stop.is_set():
                self._save()
                raise

    def _report(self) -> None:
        step, record, rounds, scalars = self._schedule.step(), self.record, self.rounds, {}
        rounds.check_finite()
        # A score that is the training return needs the latest episodes. Otherwise they wait, in case of a pause.
        training = rounds.drain_scalars() if self._scores.source == "training" else None
        if self._is_evaluation_due():
            if (scores := self._evaluate()) is None:
                return
            scalars = as_scalars(scores)
        scalars |= (training or rounds.drain_scalars()) | self._drain_times()
        finite = {tag: value for tag, value in scalars.items() if math.isfinite(value)}
        for logger in (self._curves, *self.loggers):
            logger.log(step, finite)
        record.logged_step, record.train_return = step, scalars.get("train/return", record.train_return)
        if rounds.plateau and rounds.phase == "between" and rounds.plateau.next_check <= step < self._plan.length:
            rounds.plateau.check(step)
        if record.evaluated_step == step:
            self._folder.write_summary("running", **self.summary())
            self._show(is_evaluation=True)

    def _evaluate(self) -> dict[str, Any] | None:
        started = self._count_training_time()
        if (scores := self._scores.evaluate(self._pause)) and self._camera:
            gif = self._camera.record(self._pause)
            for log_gif in filter(None, (getattr(logger, "log_gif", None) for logger in self.loggers)):
                log_gif(self._schedule.step(), "eval/video", gif)
        self._counted_at = time.perf_counter()
        self._seconds["evaluate"] += self._counted_at - started
        if self.deadline and scores:
            self.deadline.note_evaluation(self._counted_at - started, scores.get("length_mean", math.inf))
        return scores

    def _show(self, is_evaluation: bool = False) -> None:
        schedule, record, updates = self._schedule, self.record, self.rounds.updates
        scores = {
            "return": record.train_return,
            "eval": record.eval_return if self._scores.source == "evaluation" else None,
            "held-out loss": record.held_out.get("loss_actor"),
        }
        step, total, unit = schedule.step(), self._plan.length, f"{schedule.unit}s"
        if updates < self._plan.data_updates and not self._plan.budget.is_offline:
            step, total, unit = updates, self._plan.data_updates, "updates"
        flat = self.rounds.plateau.outlook(step) if self.rounds.plateau else None
        seconds = self.deadline.seconds_left() if self.deadline else math.inf
        is_open = bool(flat) or total == UNLIMITED
        self._display.show(step, None if is_open else total, unit, scores, is_evaluation, seconds, flat)
        self._show_at = time.perf_counter() + _DISPLAY_SECONDS

    def _save(self) -> None:
        rounds, period = self.rounds, self._schedule.checkpoints
        rounds.check_finite()
        started = self._count_training_time()
        # Curves reach the disk first, so that a checkpoint never claims more than they hold.
        self._curves.sync()
        self._scores.prepare_to_save()
        self.record.unsaved, self.record.wall_seconds = rounds.model.python_state(), stopwatch.seconds()
        state = {"policy": self._scores.policy(), "record": vars(self.record), "training": rounds.state_dict()}
        self._folder.checkpoints.save_state(state | {"config": self._config})
        self._folder.write_summary("running", **self.summary(), checkpoint_step=self._schedule.step())
        self._seconds["checkpoint"] += (seconds := self._counted_at - started)
        self._save_at = period.due_after(period.clock(), seconds)
        if self.deadline:
            self.deadline.note_save(seconds)

    def _count_training_time(self) -> float:
        """Adds the time since the last count to the record, and returns the present time."""
        before, self._counted_at = self._counted_at, time.perf_counter()
        self.record.train_seconds += self._counted_at - before
        return self._counted_at

    def _drain_times(self) -> dict[str, float]:
        self._count_training_time()
        now = self._schedule.step(), self.record.train_seconds
        (steps, training), self._last_timing = (a - b for a, b in zip(now, self._last_timing, strict=True)), now
        scalars = {"time/steps_per_second": steps / training, "time/train_seconds": self.record.train_seconds}
        elapsed = training + self._seconds["evaluate"]
        for seconds in (self.rounds.seconds, self.rounds.learner.seconds, self._seconds):
            scalars |= {f"time/share_{name}": spent / elapsed for name, spent in seconds.items()}
            seconds.update(dict.fromkeys(seconds, 0.0))
        return scalars
