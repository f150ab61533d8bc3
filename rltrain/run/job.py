"""One job, from the config that Hydra has composed to its end: finished, stopped or failed."""

import contextlib
import logging
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from rltrain.config.comparing import check_same_run, goal_of
from rltrain.config.composed import checked_config, chosen_keys, own_config_files, tuned_name
from rltrain.config.schema import Config
from rltrain.config.secrets import warn_of_changed_variables
from rltrain.logs.messages import RunLog, show_messages
from rltrain.run.provenance import edited_files, provenance_of, users_code
from rltrain.run.task import TaskWatch
from rltrain.storage.folder import RunFolder, describe_score, score_of, shown_path
from rltrain.storage.manifest import Job
from rltrain.storage.task import listing
from rltrain.system import stopwatch
from rltrain.system.signals import Stopped, StopRequest
from rltrain.utils.budget import clock_of, position_of
from rltrain.utils.errors import CheckpointError, EnvError, OutOfTimeError, RltrainError, SettingError, describe
from rltrain.utils.imports import load_libraries, search_current_folder
from rltrain.utils.overrides import typed_values

if TYPE_CHECKING:
    from rltrain.training.loop import Trainer

log = logging.getLogger(__name__)

Caller = Literal["command", "script", "sweep"]


class JobFailedError(SystemExit):
    """Ends the command with status 1 and no message, since the failure has been shown and logged already."""


def job_of(composed: DictConfig, arguments: Sequence[str], run_dir: Path | None = None) -> Job:
    """Call while Hydra's context is that of `composed`. `arguments` are those of a command that runs this job alone."""
    context, overrides = HydraConfig.get(), _overrides("task")
    typed = typed_values(overrides)
    config = Config.from_dict(checked_config(composed, context, typed))
    if config.trainer.init_from:
        # It imports torch, which a mistyped command should not have to wait for.
        from rltrain.run.initial_weights import with_inherited_settings

        config = with_inherited_settings(config, chosen_keys(context, typed), run_dir)
    return Job(config.to_dict(), ["rltrain", *arguments], overrides, tuned_name(context), own_config_files(context))


def run_single(composed: DictConfig, arguments: Sequence[str], caller: Caller = "command") -> float:
    path = Path(HydraConfig.get().runtime.output_dir)

    def get_job() -> Job:
        if unused := sorted({"hydra/launcher", "hydra/sweeper"} & typed_values(_overrides("hydra")).keys()):
            raise SettingError(unused[0], "is unused in a single run. Add -m.")
        return job_of(composed, arguments, path)

    return run_job(path, get_job, caller)


def run_job(path: Path, get_job: Callable[[], Job], caller: Caller = "command", finishes: bool = False) -> float:
    """Trains in `path` and returns the final score. Raises `Stopped`, or `JobFailedError` from the cause.

    `get_job` is called with the folder locked, so that its errors and warnings are handled like the run's own. A run
    that `finishes` winds down at once.
    """
    if caller == "sweep":
        stopwatch.restart()
    # A launcher may call this in a process of its own.
    search_current_folder()
    show_messages()
    runner = _Runner(RunFolder(path), caller)
    with runner.stop.listening(), runner.log, contextlib.ExitStack() as held:
        try:
            held.enter_context(runner.folder)
            return runner.run(get_job, finishes)
        except Stopped:
            runner.record_stop()
            raise
        except Exception as error:
            runner.record_failure(error)
            raise JobFailedError(1) from error


def _overrides(kind: str) -> list[str]:
    # Unresolved, since an interpolation in an override is meant for the place that it is put in.
    overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides)
    return list(overrides[kind])


class _Runner:
    def __init__(self, folder: RunFolder, caller: Caller) -> None:
        self.folder, self.stop, self.log = folder, StopRequest(), RunLog()
        self._caller, self._shown_path = caller, shown_path(folder.path)
        self._stage: Literal["waiting", "locked", "running", "finished"] = "waiting"
        self._trainer: Trainer | None = None

    def run(self, get_job: Callable[[], Job], finishes: bool) -> float:
        self._stage, folder, in_sweep = "locked", self.folder, self._caller == "sweep"
        job = get_job()
        # These imports take seconds, which a stop must be able to cut short.
        load_libraries("rltrain.run.assembly", "rltrain.run.announcements")
        from rltrain.config.parsing import parse
        from rltrain.run.announcements import announce, conclude
        from rltrain.run.assembly import build_trainer, prepare, with_history
        from rltrain.run.new_budget import count_earlier_time, finishing, repeating_overrides

        typed = typed_values(job.overrides)
        # A sweep has checked the typed keys already, and warned of any that have no effect.
        requested = parse(job.config, () if in_sweep else typed)
        code = users_code(requested.to_dict())
        saved, checkpoint = folder.saved_run()
        watch = TaskWatch(requested, folder.task(checkpoint) if saved else None, in_script=self._caller == "script")
        if saved and self._is_finished(requested, saved, checkpoint, watch):
            return score_of(folder.summary())
        if finishes:
            requested = finishing(requested, checkpoint)
        if checkpoint:
            count_earlier_time(requested, checkpoint)
        if checkpoint and watch.env_edits:
            checkpoint["inexact"].append(f"{listing(watch.env_edits)} since the run was saved")

        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._note_last_writes, watch)
            run = prepare(requested, checkpoint, cleanup)
            self.log.open(folder.log_file)
            tuned = job.tuned and job.tuned + ("" if in_sweep else " (tuned=none turns them off)")
            announce(run.config, run.core, tuned or ("as saved" if saved else None), self._shown_path)
            if not folder.lock.spans_machines:
                log.warning("This file system has no locks. Let no other machine write to %s.", self._shown_path)
            # A new run may leave a record of a failure to build. A saved one is left as it was until it is restored.
            if not saved:
                self._begin(job, run.config, is_new=True)
            trainer = build_trainer(run, folder, checkpoint, cleanup, typed if in_sweep else {}, code)
            # Its memory maps would keep the file on the disk long after it is replaced.
            del checkpoint
            self.stop.is_deferred = True
            # Code that swallowed the signal's exception may have left the restored state incomplete.
            if self.stop.is_set():
                raise Stopped(self.stop.signal)
            if saved:
                self._begin(job, run.config, is_new=False)
            trainer.set_task(watch)
            self._trainer = trainer
            trainer.train(self.stop)
            if finding := trainer.rounds.hidden_state:
                trainer.rounds.source.close()
                run = with_history(run, finding)
                trainer = build_trainer(run, folder, None, cleanup, {}, code, earlier=trainer)
                folder.write_config(run.config.to_dict())
                # The best policy so far does not fit the new model. One from a first warm-up is untrained.
                if trainer.rounds.updates and folder.checkpoints.best.exists():
                    log.info("The best policy so far is kept as %s.", shown_path(folder.checkpoints.set_best_aside()))
                folder.checkpoints.best.unlink(missing_ok=True)
                trainer.set_task(watch)
                self._trainer = trainer
                trainer.train(self.stop)
            if not trainer.is_finished:
                if trainer.deadline and not self.stop.is_set():
                    raise trainer.deadline.failure(self._shown_path)
                raise Stopped(self.stop.signal)
            summary = trainer.summary()
            summary["repeat_overrides"] = repeating_overrides(run.config, trainer.rounds, trainer.record.verdict_steps)
            folder.write_summary("finished", **summary, **goal_of(run.config.to_dict()))
        self._stage = "finished"
        conclude(run.config, summary, self._shown_path)
        if in_sweep and self.stop.is_set():
            raise Stopped(self.stop.signal)
        return score_of(summary)

    def record_stop(self) -> None:
        if self._stage == "running":
            self.folder.write_summary("interrupted")
            advice = "" if self._caller == "sweep" else f" To go on: rltrain resume {self._shown_path}"
            log.info("Stopped at %s.%s", position_of(self.folder.summary()), advice)
        elif self._stage == "locked":
            self.folder.remove_if_unused()

    def record_failure(self, error: Exception) -> None:
        cause = message = str(error) if isinstance(error, RltrainError) else describe(error)
        if not isinstance(error, RltrainError | OSError):
            message = "".join(traceback.format_exception(error)).rstrip()
        # A refusal leaves no folder behind. But an env's crash needs its log, and a sweep needs each job's outcome.
        is_fresh = self._stage == "locked" and not self.folder.config_file.exists()
        if is_fresh and (self._caller == "sweep" or isinstance(error, EnvError)):
            self._stage = "running"
            self.log.open(self.folder.log_file)
        log.error("%s", message)
        with contextlib.suppress(OSError):
            if self._stage == "running":
                status = "interrupted" if isinstance(error, OutOfTimeError) else "failed"
                self.folder.write_summary(status, **self._trainer.summary() if self._trainer else {}, error=cause)
            elif is_fresh:
                self.folder.remove_if_unused()

    def _is_finished(
        self, requested: Config, saved: dict[str, Any], checkpoint: dict[str, Any] | None, watch: TaskWatch
    ) -> bool:
        """Whether the saved run has done what is requested, with a score that is current. Raises if it cannot go on."""
        from rltrain.config.resolving import resolve

        config = resolve(requested, saved=Config.from_dict(saved)).to_dict()
        summary = self.folder.summary()
        warn_of_changed_variables(config, summary.get("provenance", {}))
        step, _ = clock_of(checkpoint["policy"] if checkpoint else summary)
        check_same_run(saved, config, step, self.folder.path, summary.get("budget_changed_at") is not None)
        if self.folder.has_finished(goal_of(config)) and clock_of(summary)[0] == step:
            if config["trainer"]["overlap"] != (overlap := saved["trainer"]["overlap"]) and requested.can_overlap:
                raise SettingError(
                    "trainer.overlap",
                    f"the run in {self._shown_path} has finished with {str(overlap).lower()}. Train in a new folder.",
                )
            # A script goes on to use the policy, so for it a warning about the agent's code would not be enough.
            agent_edits = edited_files(config | {"env": None}, summary) if self._caller == "script" else []
            if edits := watch.env_edits or agent_edits:
                raise RltrainError(
                    f"{listing(edits)} since the run in {self._shown_path} finished, so its policy and its score are "
                    "out of date. Train in a new folder, or raise the budget to go on from that policy."
                )
            if not watch.evaluation_changes:
                log.info("%s has already finished, with %s.", self._shown_path, describe_score(summary))
                if edited := edited_files(config, summary):
                    log.warning("%s since this run began. Its results are of the earlier code.", listing(edited))
                return True
        if not checkpoint:
            raise CheckpointError(f"The checkpoints of {self.folder.path} are gone, so the run cannot go on.")
        return False

    def _begin(self, job: Job, config: Config, is_new: bool) -> None:
        """From here on the folder is this job's, and records what becomes of it."""
        folder, stored = self.folder, config.to_dict()
        # The best policy of a run that failed before its first checkpoint may be beaten only by the same run.
        if is_new and folder.checkpoints.best.exists() and not folder.has_config(stored):
            log.info("The earlier run's best policy is kept as %s.", shown_path(folder.checkpoints.set_best_aside()))
        # A best policy of an older format takes its task from the files beside it, which are about to change.
        if best := folder.checkpoints.best_policy():
            folder.checkpoints.save_best(best)
        self._stage = "running"
        earlier = None if is_new else folder.summary().get("provenance")
        folder.write_summary("running", afresh=is_new, provenance=provenance_of(job, stored, earlier))
        folder.write_config(stored)

    def _note_last_writes(self, watch: TaskWatch) -> None:
        """An env may write to its files as late as when it is closed."""
        if self._trainer and (summary := self.folder.summary()).get("task"):
            watch.note_writes()
            if summary["task"]["written"] != watch.task.written:
                self.folder.write_summary(summary["status"], task=summary["task"] | {"written": watch.task.written})
