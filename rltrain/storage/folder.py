"""A run's folder: its lock, config and summary."""

import functools
import json
import logging
import math
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import yaml

from rltrain.storage.checkpoints import Checkpoints
from rltrain.storage.config_text import as_yaml, read_yaml
from rltrain.storage.migrations import FORMAT
from rltrain.storage.migrations.configs import config_format, migrate_config
from rltrain.storage.migrations.runs import migrate_summary
from rltrain.storage.task import Task
from rltrain.system.files import ProcessLock, patiently, write_text
from rltrain.system.shell import quote
from rltrain.utils.errors import RltrainError
from rltrain.utils.numbers import significant

log = logging.getLogger(__name__)

_SECTIONS = ("env", "sampler", "network", "normalizer", "trainer", "logger", "buffer", "agent")
_PACKAGES = ("rltrain", "torch", "gymnasium", "numpy", "numba", "hydra-core")


class RunFolder:
    """As a context manager it holds the folder's lock, which is freed however the process ends."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config_file = self.path / "config.yaml"
        self.summary_file = self.path / "summary.json"
        self.log_file = self.path / "train.log"
        self.lock = ProcessLock(self.path / ".lock")
        self.checkpoints = Checkpoints(self.path)

    def __enter__(self) -> Self:
        self.path.mkdir(parents=True, exist_ok=True)
        if not self.lock.try_acquire():
            raise RltrainError(f"Another process is writing to {self.path}. Wait for it, or choose another folder.")
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    @classmethod
    def of_run(cls, path: str | Path) -> Self:
        folder = cls(path)
        if not (folder.config_file.is_file() or folder.checkpoints.states()):
            runs = sorted(file.parent for file in folder.path.glob("*/config.yaml"))
            hint = f" Name one of the runs inside it, such as {shown_path(runs[0])}." if runs else ""
            raise RltrainError(f"{path} is not a run's folder: it has no config.yaml.{hint}")
        return folder

    def config(self) -> dict[str, Any]:
        """From `config.yaml`, or if that is damaged, from the checkpoint."""
        try:
            return read_config(self.config_file)
        except RltrainError as error:
            if not self.checkpoints.states():
                raise
            log.warning("%s Using the checkpoint's copy.", error)
            return dict(self.checkpoints.load_latest(["config"])["config"])

    def summary(self) -> dict[str, Any]:
        """Empty if there is none, or none that can be read: a checkpoint holds all that it says."""
        try:
            summary = dict(json.loads(patiently(self.summary_file.read_bytes)))
        except (FileNotFoundError, ValueError, TypeError):
            return {}
        return migrate_summary(summary, self.path) if {"status", "env_steps"} <= summary.keys() else {}

    def saved_run(self) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        """The config that a resume must match, and the latest checkpoint. Until its first checkpoint, any run may start here."""
        if self.checkpoints.states():
            # The checkpoint's copy of the config, since config.yaml may have been edited.
            checkpoint = self.checkpoints.load_latest()
            return checkpoint["config"], checkpoint
        if (summary := self.summary()).get("checkpoint_step") is not None:
            return self.config(), None
        for file in (self.config_file, self.summary_file, self.path / "metrics.jsonl"):
            if file.exists() and "weights_sha256" not in summary and not self.checkpoints.best.exists():
                raise RltrainError(f"{self.path} holds a {file.name} that is no run's. Choose another hydra.run.dir.")
        return None, None

    def task(self, checkpoint: dict[str, Any] | None = None) -> Task:
        """That of the checkpoint's scores, or else of the summary's. Only the summary has what the env wrote on closing."""
        latest = self.summary().get("task") or {"settings": {}, "written": []}
        task = Task(**checkpoint["record"]["task"] if checkpoint else latest)
        return replace(task, written=sorted({*task.written, *latest["written"]}))

    def write_config(self, config: dict[str, Any]) -> None:
        write_text(self.config_file, config_file_text(config))

    def has_config(self, config: dict[str, Any]) -> bool:
        return self.config_file.exists() and self.config_file.read_bytes() == config_file_text(config).encode()

    def has_finished(self, goal: dict[str, Any]) -> bool:
        summary = self.summary()
        return all(summary.get(name) == value for name, value in (goal | {"status": "finished"}).items())

    def is_in_use(self) -> bool:
        """By another process. Asking takes the lock for a moment."""
        if not self.lock.path.exists():
            return False
        try:
            with self:
                return False
        except RltrainError:
            return True

    def record_failure(self, problem: str) -> None:
        """For a run that could not do so itself."""
        with self, self.log_file.open("a", encoding="utf-8") as log:
            print(problem, file=log)
            self.write_summary("failed", error=problem)

    def write_summary(self, status: str, afresh: bool = False, **fields: Any) -> None:
        """Fields that are not given keep their values, unless the run starts `afresh` or they came with the last score."""
        counters = {"env_steps": 0, "updates": 0, "train_seconds": 0.0, "resume_exact": True}
        blank = counters | dict.fromkeys(("eval_return", "best_eval_return", "weights_sha256", "checkpoint_step"))
        kept = {} if afresh else self.summary()
        if "eval_return" in fields:
            kept = {name: value for name, value in kept.items() if not name.endswith(("_rate", "held_out", "limits"))}
        summary = {"status": status} | blank | kept | {"status": status, "error": None} | fields
        write_text(
            self.summary_file, json.dumps(summary | {"versions": _versions(), "format": FORMAT}, indent=2) + "\n"
        )

    def remove_if_unused(self) -> None:
        """Leaves nothing behind of a run that was refused."""
        if all(file.name.startswith(self.lock.path.name) for file in self.path.iterdir()):
            # Windows removes no file that is open.
            self.lock.release()
            self.lock.path.unlink(missing_ok=True)
            if self.path.resolve() != Path.cwd() and not any(self.path.iterdir()):
                self.path.rmdir()


@functools.cache
def _versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in _PACKAGES}


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = read_yaml(path)
        saved_format = config_format(path.read_bytes())
    except (yaml.YAMLError, ValueError, OSError, RecursionError) as error:
        raise RltrainError(f"{path} cannot be read: {' '.join(str(error).split())[:300]}.") from None
    if not (isinstance(config, dict) and all(isinstance(config.get(name), dict) for name in _SECTIONS)):
        raise RltrainError(f"{path} is not the config of an rltrain run.")
    return migrate_config(config, saved_format)


def config_file_text(config: dict[str, Any]) -> str:
    """The format is in a comment, so that the file is still a config that Hydra can take."""
    return f"# rltrain format {FORMAT}\n{as_yaml(config)}"


def score_of(summary: dict[str, Any]) -> float:
    return math.nan if summary["eval_return"] is None else float(summary["eval_return"])


def describe_score(summary: dict[str, Any], episodes: int | None = None) -> str:
    if summary.get("score_source") == "none":
        return f"no score, since there is no env to evaluate in{held_out_text(summary)}"
    if summary["eval_return"] is None:
        return "no score, since no training episode has ended"
    score = f"score {significant(summary['eval_return'])}"
    if summary.get("score_source") == "training":
        return f"{score} (the recent training return, with no evaluation)"
    verdicts = summary.get("limits", {}).values()
    episodes = episodes and max([episodes, *(verdict["episodes"] for verdict in verdicts)])
    score += f" ({episodes}-episode evaluation)" if episodes else ""
    return score if all(verdict["met"] for verdict in verdicts) else f"{score}, with limits not met"


def held_out_text(summary: dict[str, Any]) -> str:
    figures = summary.get("held_out", {}).items()
    losses = ", ".join(f"{name} {significant(loss)}" for name, loss in figures if not name.startswith("support_"))
    return f" (held out: {losses})" if losses else ""


def shown_path(path: Path) -> str:
    """As it can be pasted into a shell."""
    return quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
