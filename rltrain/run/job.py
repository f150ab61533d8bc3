"""One job from start to end: new or continued, finished, stopped or failed."""

import contextlib
import logging
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rltrain.config.saved import check_same_run, goal_of
from rltrain.config.schema import Config
from rltrain.config.secrets import salted_digests, warn_of_changed_variables
from rltrain.logs.messages import RunLog, show_messages
from rltrain.run.provenance import edited_files, git_commit, users_code, users_syntax
from rltrain.run.task import TaskWatch
from rltrain.storage.folder import RunFolder, config_file_text, score_of, shown_path
from rltrain.storage.task import Task, listing
from rltrain.system import shell
from rltrain.system.files import write_text
from rltrain.system.signals import Stopped, StopRequest
from rltrain.utils.budget import clock_of, position_of
from rltrain.utils.errors import CheckpointError, EnvError, RltrainError, describe
from rltrain.utils.imports import load_libraries, search_current_folder

if TYPE_CHECKING:
    from rltrain.training.loop import Trainer

log = logging.getLogger(__name__)


class JobFailedError(SystemExit):
    """Ends the command with status 1 and no message, since the failure has been shown and logged already."""


@dataclass(frozen=True, kw_only=True)
class Origin:
    """How a job was asked for."""

    command: Sequence[str]
    typed_keys: Collection[str] = ()
    tuned: str | None = None
    config_files: dict[str, str] = field(default_factory=dict)
    sweep_values: dict[str, str] | None = None
    """What a sweep's command line set."""
    in_script: bool = False
    """Whether `rltrain.train` asked."""


def run_job(path: Path, get_config: Callable[[], dict[str, Any]], origin: Origin) -> float:
    """Trains in `path` and returns the final score. Raises `Stopped`, or `JobFailedError` from the cause."""
    # A launcher may run this in a process of its own.
    search_current_folder()
    show_messages()
    job = _Job(RunFolder(path), origin)
    with job.stop.listening(), job.log, contextlib.ExitStack() as held:
        try:
            held.enter_context(job.folder)
            job.holds_folder = True
            return job.run(get_config())
        except Stopped:
            job.end_stopped()
            raise
        except Exception as error:
            job.end_failed(error)
            raise JobFailedError(1) from error


class _Job:
    def __init__(self, folder: RunFolder, origin: Origin) -> None:
        self.folder, self.holds_folder = folder, False
        self.stop, self.log = StopRequest(), RunLog()
        self._origin, self._in_sweep, self._is_accepted = origin, origin.sweep_values is not None, False
        self._trainer: Trainer | None = None
        self._shown_path = shown_path(folder.path)

    def run(self, raw: dict[str, Any]) -> float:
        # This takes seconds that a stop must be able to cut short.
        load_libraries()
        from rltrain.config.parsing import parse
        from rltrain.config.resolving import Facts, resolve
        from rltrain.run.announcements import announce, conclude
        from rltrain.run.assembly import build_trainer, prepare

        requested = parse(raw, self._origin.typed_keys)
        config = requested.to_dict()
        code = users_code(config)
        saved, checkpoint = self._saved_run()
        earlier = Task.of_run(self.folder, saved, checkpoint) if saved else None
        watch = TaskWatch(config, earlier, self._origin.in_script)
        edits = watch.training_edits(earlier) if earlier else []
        if saved and earlier:
            config = resolve(requested, Facts(saved=Config.from_dict(saved))).to_dict()
            warn_of_changed_variables(config, self.folder.summary().get("provenance", {}))
            if self._has_finished(saved, config, checkpoint):
                self._check_same_env(edits)
                if not earlier.changes(watch.task):
                    return self._finished_score(config)
            if not checkpoint:
                raise CheckpointError(f"The checkpoints of {self.folder.path} are gone, so the run cannot go on.")

        def commit() -> None:
            self._is_accepted = True
            self.folder.write_summary("running", provenance=self._provenance(config, code))
            write_text(self.folder.config_file, config_file_text(config))

        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._note_last_writes, watch)
            run = prepare(requested, checkpoint, cleanup)
            config = run.config.to_dict()
            self.log.open(self.folder.log_file)
            announce(run.config, run.core, self._tuned_words(bool(saved)), self._shown_path)
            if not self.folder.lock.spans_machines:
                log.warning("This file system has no locks. Let no other machine write to %s.", self._shown_path)
            if not saved:
                self._keep_earlier_best(config)
                self.folder.write_summary("running", afresh=True)
                commit()
            trainer = build_trainer(run, self.folder, checkpoint, cleanup, self._origin.sweep_values or {}, code)
            # Its maps would keep the file on the disk long after it is replaced.
            del checkpoint
            self.stop.is_deferred = True
            # Code that swallowed the signal's exception may have left the restored state incomplete.
            if self.stop.is_set():
                raise Stopped(self.stop.signal)
            # The env's module is imported by now, and this pins the source that later jobs of this process will run.
            users_code(config)
            if edits and trainer.record.resume_exact:
                log.warning("The resume is not exact: %s since the run was saved.", listing(edits))
                trainer.record.resume_exact = False
            commit()
            trainer.set_task(watch, earlier)
            self._trainer = trainer
            trainer.train(self.stop)
            if not trainer.is_finished:
                raise Stopped(self.stop.signal)
            summary = trainer.summary()
            self.folder.write_summary("finished", **summary, **goal_of(config))
        conclude(run.config, summary, self._shown_path)
        if self.stop.is_set() and self._in_sweep:
            self._is_accepted = False
            raise Stopped(self.stop.signal)
        return score_of(summary)

    def end_stopped(self) -> None:
        if self._is_accepted:
            self.folder.write_summary("interrupted")
            advice = "" if self._in_sweep else f" To go on: rltrain resume {self._shown_path}"
            log.info("Stopped at %s.%s", position_of(self.folder.summary()), advice)
        elif self.holds_folder:
            self.folder.remove_if_unused()

    def end_failed(self, error: Exception) -> None:
        is_explained = isinstance(error, RltrainError | OSError)
        if isinstance(error, RltrainError):
            message = str(error)
        elif isinstance(error, OSError):
            message = describe(error)
        else:
            message = "".join(traceback.format_exception(error)).rstrip()
        # A refusal leaves a folder as it found it, but a sweep must be able to tell what became of each job.
        is_fresh = self.holds_folder and not (self._is_accepted or self.folder.config_file.exists())
        records = is_fresh and (self._in_sweep or isinstance(error, EnvError))
        if records:
            self.log.open(self.folder.log_file)
        log.error("%s", message)
        with contextlib.suppress(OSError):
            if records or self._is_accepted:
                progress = self._trainer.summary() if self._trainer else {}
                self.folder.write_summary("failed", **progress, error=message if is_explained else describe(error))
            elif is_fresh:
                self.folder.remove_if_unused()

    def _tuned_words(self, is_resumed: bool) -> str | None:
        if self._origin.tuned and not self._in_sweep:
            return f"{self._origin.tuned} (tuned=none turns them off)"
        return self._origin.tuned or ("as saved" if is_resumed else None)

    def _provenance(self, config: dict[str, Any], code: dict[str, str]) -> dict[str, Any]:
        """That of the run's start. Each later start adds its own under `resumes`."""
        now: dict[str, Any] = {
            "command": shell.join(self._origin.command),
            "commit": git_commit(),
            "tuned": self._origin.tuned,
        }
        now |= {"files": code, "config_files": self._origin.config_files, "variables": salted_digests(config)}
        now["syntax"] = users_syntax(config)
        first = self.folder.summary().get("provenance")
        if not first or not self.folder.checkpoints.states():
            return now | {"resumes": []}
        return dict(first) | {"resumes": [*first["resumes"], now]}

    def _keep_earlier_best(self, config: dict[str, Any]) -> None:
        """Of a run that failed before its first checkpoint. The same run may beat it, and another sets it aside."""
        checkpoints, file = self.folder.checkpoints, self.folder.config_file
        if checkpoints.best.exists() and not (file.exists() and file.read_bytes() == config_file_text(config).encode()):
            log.info("The earlier run's best policy is kept as %s.", shown_path(checkpoints.set_best_aside()))

    def _note_last_writes(self, watch: TaskWatch) -> None:
        """An env may write to its files only when it is closed."""
        if self._trainer and (summary := self.folder.summary()).get("task"):
            watch.note_writes()
            if summary["task"]["written"] != watch.task.written:
                self.folder.write_summary(summary["status"], task=summary["task"] | {"written": watch.task.written})

    def _check_same_env(self, edits: list[str]) -> None:
        if edits:
            raise RltrainError(
                f"{listing(edits)} since the run in {self._shown_path} finished, so its policy and its score are of an "
                f"earlier env. Train in a new folder, or raise the budget to go on in the present env."
            )

    def _finished_score(self, config: dict[str, Any]) -> float:
        from rltrain.run.announcements import describe_score

        summary = self.folder.summary()
        log.info("%s has already finished, with %s.", self._shown_path, describe_score(summary))
        if edited := edited_files(config, summary):
            log.warning("%s since this run began. Its results are of the earlier code.", listing(edited))
        return score_of(summary)

    def _saved_run(self) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        """The settings that this folder is bound to, and its checkpoint. With no checkpoint yet it is bound to none."""
        folder, summary = self.folder, self.folder.summary()
        if folder.checkpoints.states():
            # Its own copy of the config, since config.yaml may have been edited.
            checkpoint = folder.checkpoints.load_latest()
            return checkpoint["config"], checkpoint
        if summary.get("checkpoint_step") is not None:
            return folder.config(), None
        for file in (folder.config_file, folder.summary_file, folder.path / "metrics.jsonl"):
            if file.exists() and "weights_sha256" not in summary and not folder.checkpoints.best.exists():
                raise RltrainError(f"{folder.path} holds a {file.name} that is no run's. Choose another hydra.run.dir.")
        return None, None

    def _has_finished(self, saved: dict[str, Any], config: dict[str, Any], checkpoint: dict[str, Any] | None) -> bool:
        """Raises if the run cannot go on with `config`."""
        summary = self.folder.summary()
        step, _ = clock_of(checkpoint["policy"] if checkpoint else summary)
        check_same_run(saved, config, step, self.folder.path)
        return self.folder.has_finished(goal_of(config)) and clock_of(summary)[0] == step
