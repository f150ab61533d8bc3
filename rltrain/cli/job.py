"""One job from start to end: new or continued, finished, stopped or failed."""

import contextlib
import logging
import shlex
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rltrain.errors import CheckpointError, EnvError, RltrainError, describe
from rltrain.imports import search_current_folder
from rltrain.runs.files import write_text
from rltrain.runs.folder import RunFolder
from rltrain.runs.messages import also_to_file, show_messages
from rltrain.runs.signals import Stopped, StopRequest

if TYPE_CHECKING:
    from rltrain.trainer import Trainer

log = logging.getLogger(__name__)


class JobFailedError(Exception):
    """The failure has been shown and logged already."""


def run_job(
    path: Path,
    read_config: Callable[[], dict[str, Any]],
    typed_keys: Collection[str] = (),
    tuned: str | None = None,
    sweep_name: str | None = None,
) -> float:
    """Trains in `path` and returns the final score. Raises `Stopped` or `JobFailedError` otherwise."""
    # A launcher may run this in a process of its own.
    search_current_folder()
    show_messages()
    job = _Job(RunFolder(path), sweep_name)
    with job.stop.listening(), contextlib.ExitStack() as held:
        try:
            held.enter_context(job.folder)
            job.holds_folder = True
            if sweep_name:
                log.info("%s", sweep_name)
            return job.run(read_config(), typed_keys, tuned, held)
        except Stopped:
            job.end_stopped()
            raise
        except Exception as error:
            job.end_failed(error, held)
            raise JobFailedError(str(error)) from None


class _Job:
    def __init__(self, folder: RunFolder, sweep_name: str | None) -> None:
        self.folder, self.stop, self.holds_folder = folder, StopRequest(), False
        self._sweep_name, self._is_accepted = sweep_name, False
        self._trainer: Trainer | None = None
        self._shown_path = shlex.quote(str(_shorten(folder.path)))

    def run(
        self, config: dict[str, Any], typed: Collection[str], tuned: str | None, held: contextlib.ExitStack
    ) -> float:
        # These import torch, which takes seconds that a stop must be able to cut short.
        from rltrain.config.assembly import build_trainer
        from rltrain.config.derived import derive
        from rltrain.config.saved import check_same_run, config_text
        from rltrain.config.validation import validate

        validate(config, typed)
        saved, summary = self._saved_config(), self.folder.summary()
        derive(config, saved)
        if saved:
            check_same_run(saved, config, self.folder.path)
            same_goal = all(
                saved["trainer"][key] == config["trainer"][key] for key in ("total_steps", "stop_at_return")
            )
            if summary.get("status") == "finished" and same_goal:
                log.info("%s has already finished, with a score of %.1f.", self._shown_path, summary["eval_return"])
                return float(summary["eval_return"])
            if not self.folder.checkpoints.states():
                raise CheckpointError(f"The checkpoints of {self.folder.path} are gone, so the run cannot go on.")

        def accept() -> None:
            self._is_accepted = True
            held.enter_context(also_to_file(self.folder.log_file))
            if not saved:
                for leftover in (self.folder.checkpoints.best, self.folder.summary_file):
                    leftover.unlink(missing_ok=True)
            self.folder.write_summary("running")
            write_text(self.folder.config_file, config_text(config))
            _announce(config, tuned, self._shown_path)

        with contextlib.ExitStack() as cleanup:
            self._trainer = trainer = build_trainer(config, self.folder, cleanup, accept)
            self.stop.is_deferred = True
            trainer.train(self.stop)
            if not trainer.is_finished:
                raise Stopped(self.stop.signal)
            summary = trainer.summary()
            self.folder.write_summary("finished", **summary)
        self._congratulate(config, summary)
        if self.stop.is_set() and self._sweep_name:
            self._is_accepted = False
            raise Stopped(self.stop.signal)
        return float(summary["eval_return"])

    def end_stopped(self) -> None:
        if self._is_accepted:
            self.folder.write_summary("interrupted")
            log.info(
                "Stopped at step %s. To go on: rltrain resume %s",
                f"{self.folder.summary()['env_steps']:,}",
                self._shown_path,
            )
        elif self.holds_folder:
            self.folder.remove_if_unused()

    def end_failed(self, error: Exception, held: contextlib.ExitStack) -> None:
        is_explained = isinstance(error, RltrainError | OSError)
        message = str(error) if is_explained else "".join(traceback.format_exception(error)).rstrip()
        # A refusal leaves a folder as it found it, but a sweep must be able to tell what became of each job.
        is_fresh = self.holds_folder and not (self._is_accepted or self.folder.config_file.exists())
        records = is_fresh and bool(self._sweep_name or isinstance(error, EnvError))
        if records:
            held.enter_context(also_to_file(self.folder.log_file))
        log.error("%s%s", f"{self._sweep_name} failed: " if self._sweep_name else "", message)
        with contextlib.suppress(OSError):
            if records or self._is_accepted:
                progress = self._trainer.summary() if self._trainer else {}
                self.folder.write_summary("failed", **progress, error=message if is_explained else describe(error))
            elif is_fresh:
                self.folder.remove_if_unused()

    def _saved_config(self) -> dict[str, Any] | None:
        """The settings that this folder is bound to. It is bound to none until it has a checkpoint."""
        from rltrain.config.saved import read_config

        folder = self.folder
        if folder.checkpoints.states() or folder.summary().get("checkpoint_step") is not None:
            return read_config(folder.config_file)
        if folder.config_file.exists() and not folder.summary_file.exists():
            raise RltrainError(f"{folder.path} holds a config.yaml that is no run's. Choose another hydra.run.dir.")
        return None

    def _congratulate(self, config: dict[str, Any], summary: dict[str, Any]) -> None:
        early = " (trainer.stop_at_return reached)" if summary["env_steps"] < config["trainer"]["total_steps"] else ""
        log.info(
            "Finished%s: score %.1f (%d-episode evaluation), after %s steps and %.1f s of training.",
            early, summary["eval_return"], config["trainer"]["eval_episodes"], f"{summary['env_steps']:,}",
            summary["train_seconds"],
        )  # fmt: skip
        log.info("Folder: %s", self._shown_path)
        if config["logger"]["_target_"].endswith(".TensorBoardLogger"):
            log.info("Curves: tensorboard --logdir %s", self._shown_path)


def _announce(config: dict[str, Any], tuned: str | None, path: str) -> None:
    trainer, sampler, buffer = config["trainer"], config["sampler"], config["buffer"]
    replay = "LAP" if buffer.get("min_priority") else "prioritized" if buffer.get("per") else "uniform"
    log.info(
        "Training %s on %s for %s steps, from %s, with seed %d.",
        config["agent"]["_target_"].rpartition(".")[2], config["env"].get("id", config["env"]["_target_"]),
        f"{trainer['total_steps']:,}", "rollouts" if "epochs" in buffer else f"{replay} replay", config["seed"],
    )  # fmt: skip
    way = {True: "compiled", False: "traced"}.get(trainer["compile"], "eager") if config["device"] == "cpu" else "eager"
    log.info("Envs: %d, %s. Updates: %s, on %s.", sampler["num_envs"], sampler["mode"], way, config["device"])
    if trainer["stop_at_return"] is not None:
        log.info("It stops early at an evaluation of %g (trainer.stop_at_return).", trainer["stop_at_return"])
    log.info("Tuned settings: %s.", tuned or "none")
    log.info("Folder: %s", path)
    if (trainer["learning_starts"] or 0) >= trainer["total_steps"]:
        log.warning(
            "trainer.total_steps (%d) does not pass trainer.learning_starts (%d), "
            "so the run ends in warm-up and learns nothing.",
            trainer["total_steps"], trainer["learning_starts"],
        )  # fmt: skip


def _shorten(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
