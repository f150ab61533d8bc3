"""Finds runs under some folders, and reads what a report needs of each."""

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from rltrain.config.flat import settings_of
from rltrain.storage.folder import RunFolder, held_out_text, score_of
from rltrain.storage.manifest import FILE_NAME, Manifest
from rltrain.storage.migrations import migrate_config
from rltrain.storage.task import Task, evaluation_settings
from rltrain.utils.budget import budget_of, clock_of, length_of, position_of
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import Array
from rltrain.utils.users_code import hash_of


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]
    summary: dict[str, Any]
    curve: Array
    """A row for each evaluation: step, seconds of training, return."""
    task: Task
    evaluation: dict[str, Any] = field(default_factory=dict)
    """Flat keys that are equal for the runs whose scores compare. See `assign_evaluations`."""


@dataclass
class Found:
    finished: list[Run] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)
    unfinished: dict[Path, str] = field(default_factory=dict)
    unscored: dict[Path, str] = field(default_factory=dict)
    """They had no env."""
    left_out_settings: list[dict[str, Any]] = field(default_factory=list)
    """Of those failed and unfinished runs that have a config."""
    swept_keys: set[str] = field(default_factory=set)
    left_to_the_agent: dict[Path, list[str]] = field(default_factory=dict)
    """For a job, the swept keys that were `auto`. Their values differ from env to env."""


def find_runs(roots: Sequence[Path]) -> Found:
    found, seen = Found(), set()
    for root in roots:
        if not root.is_dir():
            raise RltrainError(f"{root} is not a folder.")
        for name, inner, files in os.walk(root, followlinks=True):
            folder = Path(name)
            inner.sort()
            if (place := folder.resolve()) in seen:
                inner.clear()
            elif FILE_NAME in files:
                manifest = Manifest(folder)
                found.swept_keys.update(swept := manifest.swept_keys())
                for job in manifest.jobs.values():
                    found.left_to_the_agent[folder / job.name] = [
                        key for key, value in settings_of(job.config).items() if value == "auto" and key in swept
                    ]
                    if not (folder / job.name / "summary.json").exists():
                        found.unfinished[folder / job.name] = "not started"
                        found.left_out_settings.append(settings_of(job.config))
                    elif manifest.search and budget_of(job.config) < (job.config["trainer"]["schedule_steps"] or 0):
                        found.unfinished[folder / job.name] = f"pruned or paused at step {budget_of(job.config):,}"
                        seen.add((folder / job.name).resolve())
            elif ("summary.json" in files and {"config.yaml", "train.log"} & set(files)) or RunFolder(
                folder
            ).checkpoints.states():
                _read(folder, found)
            seen.add(place)
    _name_code_versions(found.finished)
    if not (found.finished or found.failed or found.unfinished or found.unscored):
        raise RltrainError(f"There is no run in {', '.join(map(str, roots))}.")
    return found


def _read(folder: Path, found: Found) -> None:
    try:
        summary = RunFolder(folder).summary() or _summary_from_checkpoint(folder)
        if summary["status"] == "failed":
            found.failed[folder] = " ".join(dict.fromkeys(_ends(summary.get("error") or "no cause was recorded")))
        elif summary["status"] != "finished":
            status = "running or killed" if summary["status"] == "running" else summary["status"]
            found.unfinished[folder] = f"{status} at {position_of(summary)}"
        elif summary.get("score_source") == "none":
            found.unscored[folder] = f"{length_of(summary)}{held_out_text(summary)}"
            return
        elif summary["eval_return"] is None and summary.get("score_source") == "training":
            found.unfinished[folder] = "finished with no score, since no training episode ended"
        elif not np.isfinite(score_of(summary)):
            found.failed[folder] = "its score is not a finite number"
        else:
            found.finished.append(_finished_run(folder, summary, found))
            return
        if (folder / "config.yaml").exists():
            found.left_out_settings.append(settings_of(_config(folder)))
    except (OSError, ValueError, KeyError, TypeError, RltrainError) as error:
        found.failed[folder] = f"it cannot be read: {type(error).__name__}: {' '.join(str(error).split())}"


def _finished_run(folder: Path, summary: dict[str, Any], found: Found) -> Run:
    config, stored = _config(folder), RunFolder(folder)
    task = Task(**summary["task"]) if summary.get("task") else Task.of_run(stored, config)
    if summary.get("task"):
        if task.changes(Task(evaluation_settings(config))) and stored.checkpoints.states():
            # config.yaml has been edited since the score was recorded.
            config = stored.checkpoints.load_latest(["config"])["config"]
        task.settings = evaluation_settings(config)
    settings = settings_of(config) | dict.fromkeys(found.left_to_the_agent.get(folder, ()), "auto")
    return Run(folder, settings, summary, _curve(folder, summary), task)


def _config(folder: Path) -> dict[str, Any]:
    # OmegaConf would take most of a large report's time, so it gets only a file that seems damaged.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError):
        config = migrate_config(yaml.load((folder / "config.yaml").read_bytes(), yaml.CSafeLoader))
        if settings_of(config) and evaluation_settings(config):
            return config
    return RunFolder(folder).config()


def _name_code_versions(runs: Sequence[Run]) -> None:
    """As a setting, so that runs of other code are not pooled. A run that was resumed after an edit is a kind of its own."""

    def starts(run: Run) -> list[dict[str, Any]]:
        provenance = run.summary.get("provenance") or {}
        return [start for start in (provenance, *provenance.get("resumes", ())) if start.get("files")]

    # Files that differ only in comments have one digest of their syntax. Older runs recorded none.
    known = (start for run in runs for start in starts(run))
    syntax = {start["files"].get(name): digest for start in known for name, digest in start.get("syntax", {}).items()}
    for run in runs:
        versions = [
            sorted((name, syntax.get(sha, sha)) for name, sha in start["files"].items()) for start in starts(run)
        ]
        if text := "".join(dict.fromkeys(map(json.dumps, versions))):
            run.settings["code"] = hash_of(text.encode())[:7]


def _summary_from_checkpoint(folder: Path) -> dict[str, Any]:
    checkpoints = RunFolder(folder).checkpoints
    saved = checkpoints.load_latest(["policy", "record", "config"])
    policy, record, trainer = saved["policy"], saved["record"], saved["config"]["trainer"]
    score, goal = policy["eval_return"], trainer["stop_at_return"]
    has_ended = score is not None and (
        clock_of(policy)[0] >= budget_of(saved["config"]) or (goal is not None and score >= goal)
    )
    summary = {
        "status": "finished" if has_ended else "interrupted",
        "env_steps": policy["env_steps"],
        "updates": policy.get("updates", 0),
        "eval_return": score,
    }
    summary |= {
        "best_eval_return": (checkpoints.best_policy() or {}).get("eval_return"),
        "train_seconds": record["train_seconds"],
    }
    summary |= {name: record[name] for name in ("task", "task_since", "eval_info_per_step") if name in record}
    return (
        summary | {"weights_sha256": str(folder), "eval_info": record.get("eval_info", {})} | dict(record["eval_rates"])
    )


def _ends(text: str) -> tuple[str, str]:
    lines = text.strip().splitlines()
    return lines[0], lines[-1]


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
