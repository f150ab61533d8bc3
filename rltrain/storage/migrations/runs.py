"""`summary.json`, and what formats 1 and 2 left to be read from the other files of a run's folder."""

import contextlib
import json
from pathlib import Path
from typing import Any

import yaml

from rltrain.storage.migrations.configs import config_format, migrate_config
from rltrain.storage.task import OPPONENT, Task, evaluation_settings, module_of, saved_opponent, targets_in
from rltrain.utils.imports import is_in_script

_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError)


def migrate_summary(summary: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A summary names its format from 3 on."""
    if summary.get("format", 2) >= 3:
        return summary
    if provenance := summary.get("provenance"):
        for start in (provenance, *provenance["resumes"]):
            start |= {"syntax": {}, "variables": {}}
    return summary | {"task": implied_task(folder, stored_config(folder))}


def stored_config(folder: Path) -> dict[str, Any] | None:
    with contextlib.suppress(*_UNREADABLE):
        content = (folder / "config.yaml").read_bytes()
        return migrate_config(yaml.load(content, yaml.CSafeLoader), config_format(content))
    return None


def implied_task(folder: Path, config: dict[str, Any] | None) -> dict[str, Any]:
    """The task of a score that was stored without one. With no config it equals no other, so the run is scored again."""
    task, provenance = Task({}), dict[str, Any]()
    with contextlib.suppress(*_UNREADABLE):
        provenance = json.loads((folder / "summary.json").read_bytes())["provenance"] or {}
    with contextlib.suppress(*_UNREADABLE):
        if config:
            task = Task(evaluation_settings(config), sources=_env_sources(config, provenance))
        # The old default cap counts only where the log shows that it cut an episode.
        if b"eval_max_steps, which is 10000." in (folder / "train.log").read_bytes():
            task.settings.setdefault("trainer.eval_max_steps", 10_000)
    return task.to_json()


def _env_sources(config: dict[str, Any], provenance: dict[str, Any]) -> dict[str, str]:
    files = [provenance, *provenance.get("resumes", ())][-1].get("files", {})
    of_env, of_agent = _files_named(config["env"]), _files_named(config | {"env": None})
    # A file that was only imported cannot be attributed, so it counts as the env's if the env has any files.
    names = files.keys() - (of_agent - of_env) if of_env & files.keys() else ()
    # A script's classes were hashed by their text, which cannot be compared with a digest of their bytecode.
    sources = {name: files[name] for name in sorted(names) if not is_in_script(name)}
    return sources | ({OPPONENT: opponent} if (opponent := saved_opponent(config)) else {})


def _files_named(node: Any) -> set[str]:
    stems = {target: module_of(target).replace(".", "/") for target in targets_in(node)}
    return {name for target, stem in stems.items() for name in (target, f"{stem}.py", f"{stem}/__init__.py")}
