"""Finds runs under some folders, and reads what a report needs of each."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.config.comparing import settings_of
from rltrain.storage.folder import RunFolder, held_out_text, score_of
from rltrain.storage.manifest import FILE_NAME, Manifest
from rltrain.storage.migrations.runs import stored_config
from rltrain.storage.task import Task, evaluation_settings
from rltrain.utils.budget import Budget, clock_of, length_of, position_of
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import Array


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]
    summary: dict[str, Any]
    curve: Array
    """A row for each evaluation: step, seconds of training, return."""
    budget: Budget
    task: Task
    evaluation: dict[str, Any] = field(default_factory=dict)
    """Flat keys that are equal for runs whose scores can be compared. `assign_evaluations` fills them in."""

    def conditions(self) -> dict[str, Any]:
        """What runs must share to be ranked together: their evaluation, their budget, and whether they were pretrained."""
        budget = self.budget.settings | {"trainer.stop_at_return": self.budget.target_return}
        flags = "trainer.init_from" in self.settings, self.settings.get("trainer.eval_episodes") == 0
        return self.evaluation | budget | dict(zip(("is_pretrained", "is_unevaluated"), flags, strict=True))

    def evaluation_words(self) -> list[str]:
        """The env's id, and each way in which its evaluation differs from the default."""
        rest = dict(self.evaluation)
        if str(rest.get("env._target_")).startswith("rltrain."):
            del rest["env._target_"]
        opponent, max_steps = rest.pop("trainer.eval_opponent", "random"), rest.pop("trainer.eval_max_steps", 0)
        phrases = {
            f"against {opponent}": "win_rate" in self.summary or opponent != "random",
            "scored by the recent training return": self.conditions()["is_unevaluated"],
            "sampling actions": rest.pop("trainer.eval_stochastic", False),
            f"evaluated for at most {max_steps:,}": max_steps,
        }
        words = [str(rest.pop("env.id", "")), *(f"{key.partition('.')[2]}={as_text(rest[key])}" for key in rest)]
        return [*filter(None, words), *(phrase for phrase, applies in phrases.items() if applies)]


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


class Found:
    """Every run under some folders."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self.finished: list[Run] = []
        self.left_out: dict[str, dict[Path, str]] = defaultdict(dict)
        """Under `failed`, `unfinished` and `unscored`: each folder, with what became of it."""
        self.left_out_settings: list[dict[str, Any]] = []
        self.swept_keys: set[str] = set()
        self._swept_as_auto: dict[Path, list[str]] = {}
        """For each job, the swept keys that were `auto`. They are one setting, though their values differ by env."""
        self._seen: set[Path] = set()
        for root in roots:
            self._search(root)
        if not (self.finished or self.left_out):
            raise RltrainError(f"There is no run in {', '.join(map(str, roots))}.")

    def _search(self, root: Path) -> None:
        if not root.is_dir():
            raise RltrainError(f"{root} is not a folder.")
        for name, inner, files in os.walk(root, followlinks=True):
            folder = Path(name)
            inner.sort()
            has_summary = "summary.json" in files and {"config.yaml", "train.log"} & set(files)
            if folder.resolve() in self._seen:
                inner.clear()
            elif FILE_NAME in files:
                self._add_sweep(folder)
            elif has_summary or RunFolder(folder).checkpoints.states():
                try:
                    self._add_run(folder)
                except (OSError, ValueError, KeyError, TypeError, RltrainError) as error:
                    cause = " ".join(str(error).split())
                    self.left_out["failed"][folder] = f"it cannot be read: {type(error).__name__}: {cause}"
            self._seen.add(folder.resolve())

    def _add_sweep(self, folder: Path) -> None:
        manifest = Manifest(folder)
        self.swept_keys.update(swept := manifest.swept_keys())
        for job in manifest.jobs.values():
            path, settings, budget = folder / job.name, settings_of(job.config), Budget.stored(job.config)
            self._swept_as_auto[path] = [key for key in swept if settings.get(key) == "auto"]
            if not (path / "summary.json").exists():
                self.left_out["unfinished"][path] = "not started"
                self.left_out_settings.append(settings)
            elif manifest.search and budget.is_partial:
                self.left_out["unfinished"][path] = f"pruned or paused at {budget.unit} {budget.length:,}"
                self._seen.add(path.resolve())

    def _add_run(self, folder: Path) -> None:
        stored = RunFolder(folder)
        summary = stored.summary() or _summary_from_checkpoint(stored)
        if problem := _why_left_out(summary):
            self.left_out[problem[0]][folder] = problem[1]
            if problem[0] != "unscored" and stored.config_file.exists():
                self.left_out_settings.append(settings_of(_config(stored)))
            return
        config = _config(stored)
        task = Task(**summary["task"])
        if task.changes(Task(evaluation_settings(config))) and stored.checkpoints.states():
            # config.yaml has been edited since the score was recorded.
            config = stored.checkpoints.load_latest(["config"])["config"]
        settings = settings_of(config) | dict.fromkeys(self._swept_as_auto.get(folder, ()), "auto")
        self.finished.append(Run(folder, settings, summary, _curve(folder, summary), Budget.stored(config), task))


def _why_left_out(summary: dict[str, Any]) -> tuple[str, str] | None:
    status, source = summary["status"], summary.get("score_source")
    if status == "failed":
        lines = (summary.get("error") or "no cause was recorded").strip().splitlines()
        return "failed", " ".join(lines[:1] + lines[1:][-1:])
    if status != "finished":
        return "unfinished", f"{'running or killed' if status == 'running' else status} at {position_of(summary)}"
    if source == "none":
        return "unscored", f"{length_of(summary)}{held_out_text(summary)}"
    if source == "training" and summary["eval_return"] is None:
        return "unfinished", "finished with no score, since no training episode ended"
    return None if np.isfinite(score_of(summary)) else ("failed", "its score is not a finite number")


def _config(folder: RunFolder) -> dict[str, Any]:
    # `folder.config()` would take most of a large report's time, so it is used only for a file that seems damaged.
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        if (config := stored_config(folder.path)) and settings_of(config) and evaluation_settings(config):
            return config
    return folder.config()


def _summary_from_checkpoint(folder: RunFolder) -> dict[str, Any]:
    """For a run whose `summary.json` is lost or damaged."""
    saved = folder.checkpoints.load_latest(["policy", "record", "config"])
    policy, record, best = saved["policy"], saved["record"], folder.checkpoints.best_policy() or {}
    score = policy["eval_return"]
    budget = Budget.stored(saved["config"])
    is_at_end = clock_of(policy)[0] >= budget.length or (not budget.is_known and policy["progress"] == 1)
    has_ended = score is not None and (is_at_end or budget.has_reached_target(score))
    summary = {"status": "finished" if has_ended else "interrupted", "best_eval_return": best.get("eval_return")}
    # The policy's `limits` are the limits themselves, so the record's verdicts must take precedence.
    summary["limits"] = record.get("limits", {})
    return dict(record | record["eval_rates"] | policy | summary, weights_sha256=str(folder.path))


def _curve(folder: Path, summary: dict[str, Any]) -> Array:
    lines = (folder / "metrics.jsonl").read_bytes().splitlines()
    tag = "train/return" if summary.get("score_source") == "training" else "eval/return"
    rows = (json.loads(line) for line in lines if f'"{tag}"'.encode() in line and line.rstrip().endswith(b"}"))
    last_step, _ = clock_of(summary)
    seconds_a_step = summary["train_seconds"] / last_step
    # Where the evaluation changed, a step may have been scored twice. The later score is the present task's.
    by_step = {row["step"]: row for row in rows if row["step"] >= summary.get("task_since", 0)}
    points = [(step, row.get("time/train_seconds", step * seconds_a_step), row[tag]) for step, row in by_step.items()]
    return np.array(points or [(last_step, summary["train_seconds"], summary["eval_return"])], np.float64)
