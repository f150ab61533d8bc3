"""Finds runs under some folders, and reads what a report needs of each."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from rltrain.base.errors import RltrainError
from rltrain.base.trees import Array
from rltrain.config.flat import settings_of
from rltrain.migrations.saved import migrate_config
from rltrain.storage.manifest import FILE_NAME, Manifest


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]
    summary: dict[str, Any]
    curve: Array
    """A row for each evaluation: step, seconds of training, return."""


@dataclass
class Found:
    finished: list[Run] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)
    unfinished: dict[Path, str] = field(default_factory=dict)
    left_out_settings: list[dict[str, Any]] = field(default_factory=list)
    """Of those failed and unfinished runs that have a config."""
    swept_keys: set[str] = field(default_factory=set)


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
                found.swept_keys.update(manifest.swept_keys())
                for job in manifest.jobs.values():
                    if not (folder / job.name / "summary.json").exists():
                        found.unfinished[folder / job.name] = "not started"
                        found.left_out_settings.append(settings_of(job.config))
            elif "summary.json" in files and {"config.yaml", "train.log"} & set(files):
                _read(folder, found)
            seen.add(place)
    if not (found.finished or found.failed or found.unfinished):
        raise RltrainError(f"There is no run in {', '.join(map(str, roots))}.")
    return found


def _read(folder: Path, found: Found) -> None:
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        if summary["status"] == "failed":
            found.failed[folder] = " ".join(dict.fromkeys(_ends(summary.get("error") or "no cause was recorded")))
        elif summary["status"] != "finished":
            status = "running or killed" if summary["status"] == "running" else summary["status"]
            found.unfinished[folder] = f"{status} at step {summary['env_steps']:,}"
        elif not np.isfinite(summary["eval_return"]):
            found.failed[folder] = "its score is not a finite number"
        else:
            found.finished.append(Run(folder, _settings(folder), summary, _curve(folder, summary)))
            return
        if (folder / "config.yaml").exists():
            found.left_out_settings.append(_settings(folder))
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
        found.failed[folder] = f"it cannot be read: {type(error).__name__}: {' '.join(str(error).split())}"


def _settings(folder: Path) -> dict[str, Any]:
    return settings_of(migrate_config(yaml.load((folder / "config.yaml").read_bytes(), yaml.CSafeLoader)))


def _ends(text: str) -> tuple[str, str]:
    lines = text.strip().splitlines()
    return lines[0], lines[-1]


def _curve(folder: Path, summary: dict[str, Any]) -> Array:
    lines = (folder / "metrics.jsonl").read_bytes().splitlines()
    rows = (json.loads(line) for line in lines if b'"eval/return"' in line)
    seconds_a_step = summary["train_seconds"] / summary["env_steps"]
    points = [(r["step"], r.get("time/train_seconds", r["step"] * seconds_a_step), r["eval/return"]) for r in rows]
    return np.array(points or [(summary["env_steps"], summary["train_seconds"], summary["eval_return"])], np.float64)
