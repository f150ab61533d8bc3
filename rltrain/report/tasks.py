"""Tells finished runs apart by the task that they were scored on, and by the code that they ran."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from rltrain.report.runs import Run
from rltrain.storage.task import OPPONENT, SAMPLE_KEYS
from rltrain.utils.users_code import short_hash

T = TypeVar("T")


def assign_code_versions(runs: Sequence[Run]) -> None:
    """Adds the setting `code`, so that runs of different code are not pooled. A resume after an edit is a version too."""

    def starts(run: Run) -> list[dict[str, Any]]:
        provenance = run.summary.get("provenance") or {}
        return [start for start in (provenance, *provenance.get("resumes", ())) if start.get("files")]

    # Files that differ only in comments have one digest of their syntax, where some run has recorded it.
    known = (start for run in runs for start in starts(run))
    syntax = {start["files"].get(name): digest for start in known for name, digest in start["syntax"].items()}
    for run in filter(starts, runs):
        versions = (canonical({name: syntax.get(sha, sha) for name, sha in s["files"].items()}) for s in starts(run))
        run.settings["code"] = short_hash(list(dict.fromkeys(versions)))[:7]


def assign_evaluations(runs: Sequence[Run]) -> list[str]:
    """Fills in each run's `evaluation`. Returns a note for each env whose runs differ in its code, data or opponent."""
    notes = []
    for run in runs:
        run.evaluation = {key: value for key, value in run.task.settings.items() if key not in SAMPLE_KEYS}
    for alike in split(runs, lambda run: run.evaluation):
        versions = _versions(alike)
        for first, *others in versions:
            if len(versions) > 1:
                first.evaluation["env.version"] = short_hash([first.task.contents, first.task.sources])[:7]
            if OPPONENT in first.evaluation:
                first.evaluation[OPPONENT] = first.settings[OPPONENT]
            for run in others:
                run.evaluation = first.evaluation
        if len(versions) > 1:
            names = {name for first, *_ in versions for run in alike for name in first.task.content_changes(run.task)}
            env = alike[0].evaluation.get("env.id", "this env")
            notes.append(
                f"The runs on {env} differ in {', '.join(sorted(names)[:5])}, so each version is ranked apart."
            )
    return notes


def split(items: Iterable[T], by: Callable[[T], Any]) -> list[list[T]]:
    parts = defaultdict(list)
    for item in items:
        parts[canonical(by(item))].append(item)
    return list(parts.values())


def canonical(value: object) -> str:
    """Text that is the same for equal values, such as 1 and 1.0."""
    plain = json.loads(
        json.dumps(value, default=str), parse_float=lambda s: int(n) if (n := float(s)).is_integer() else n
    )
    return json.dumps(plain, sort_keys=True)


def _versions(runs: Sequence[Run]) -> list[list[Run]]:
    """A run that recorded only its files' hashes comes last, and joins a version in which some run had those files."""
    versions: list[list[list[Run]]] = []
    for same in split(sorted(runs, key=lambda run: -len(run.task.contents)), lambda run: vars(run.task)):
        task, agree = same[0].task, all if same[0].task.contents else any
        fitting = (version for version in versions if agree(not task.content_changes(runs[0].task) for runs in version))
        if version := next(fitting, None):
            version.append(same)
        else:
            versions.append([same])
    return [[run for same in version for run in same] for version in versions]
