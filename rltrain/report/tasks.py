"""Sorts finished runs by the task that they were scored on."""

import json
from collections import defaultdict
from collections.abc import Sequence

from rltrain.report.runs import Run
from rltrain.storage.task import MAX_STEPS, OPPONENT, SAMPLE_KEYS, USUAL_MAX_STEPS
from rltrain.utils.reachable_code import short_hash

VERSION = "env.version"


def assign_evaluations(runs: Sequence[Run]) -> list[str]:
    """Fills in each run's `evaluation`. Returns a note for each env whose code, data or opponent parts its runs."""
    by_settings, notes = defaultdict(list), []
    for run in runs:
        run.evaluation = {key: value for key, value in run.task.settings.items() if key not in SAMPLE_KEYS}
        if run.evaluation.get(MAX_STEPS) == USUAL_MAX_STEPS and not run.task.has_long_episodes:
            del run.evaluation[MAX_STEPS]
        by_settings[canonical(run.evaluation)].append(run)
    for alike in by_settings.values():
        versions = _versions(alike)
        for members in versions:
            first = members[0]
            shown = {VERSION: short_hash([first.task.contents, first.task.sources])[:7]} if len(versions) > 1 else {}
            if OPPONENT in first.evaluation:
                shown[OPPONENT] = first.settings[OPPONENT]
            for run in members:
                run.evaluation |= shown
        if len(versions) > 1:
            names = sorted(
                {name for members in versions for run in alike for name in members[0].task.content_changes(run.task)}
            )
            env = alike[0].evaluation.get("env.id", "this env")
            notes.append(f"The runs on {env} differ in {', '.join(names[:5])}, so each version is ranked apart.")
    return notes


def canonical(value: object) -> str:
    """Equal for 1 and 1.0."""
    text = json.dumps(value, default=str)
    return json.dumps(
        json.loads(text, parse_float=lambda s: int(n) if (n := float(s)).is_integer() else n), sort_keys=True
    )


def _versions(runs: Sequence[Run]) -> list[list[Run]]:
    """An older run recorded only its files' hashes. It comes last, and joins a version in which some run had those."""
    by_task = defaultdict(list)
    versions: list[list[list[Run]]] = []
    for run in sorted(runs, key=lambda run: -len(run.task.contents)):
        by_task[canonical(vars(run.task) | {"settings": None})].append(run)
    for same in by_task.values():
        task, agree = same[0].task, all if same[0].task.contents else any
        fitting = (version for version in versions if agree(not task.content_changes(runs[0].task) for runs in version))
        if version := next(fitting, None):
            version.append(same)
        else:
            versions.append([same])
    return [[run for same in version for run in same] for version in versions]
