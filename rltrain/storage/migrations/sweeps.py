"""`sweep.json`. The first two releases both wrote it as format 1."""

import re
from typing import Any

from rltrain.storage.migrations.configs import migrate_config
from rltrain.utils.overrides import typed_values

_FUSED = "rltrain.sweeps.fused.FusedLauncher"
_BASIC = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"


def migrate_manifest(saved: dict[str, Any]) -> dict[str, Any]:
    if saved["format"] >= 3:
        return saved
    launcher, search, jobs = saved.get("launcher", {}), saved.get("search"), saved["jobs"]
    for job in jobs:
        requested = job["config"].get("trainer", {}).get("schedule_steps")
        job["config"] = migrate_config(job["config"], saved["format"])
        if requested:
            # A job's config is as it was asked for, so its length is one that the user or a search set.
            job["config"]["trainer"]["schedule_steps"] = requested
        if "hold_steps" in job["config"]["agent"]:
            # The same command must find this job again. A run that has begun still keeps the settings that it has.
            job["config"]["network"].setdefault("history", "auto")
            job["config"]["agent"].setdefault("novelty", "auto")
            if (buffer := job["config"]["buffer"]).get("per") and "min_priority" not in buffer:
                buffer["per"].setdefault("relative_floor", "auto")
        job.setdefault("command", ["rltrain", *job["overrides"]])
    if launcher.get("_target_") == _FUSED:
        launcher = {"_target_": _BASIC}
        search = search and [word for word in search if not word.startswith(("hydra/launcher=", "hydra.launcher."))]
    agents = {_guessed_agent(job) for job in jobs}
    if search and "agent" not in typed_values(search) and len(agents) == 1 and (agent := agents.pop()):
        search = [f"agent={agent}", *search]
    has_lag = any(job["config"].get("trainer", {}).get("overlap") for job in jobs)
    defaults = {"trainer.overlap": "false"} if jobs and not has_lag else {}
    search = search and _without_dropped_keys(search)
    return {"launcher": launcher, "search": search, "defaults": defaults, "jobs": jobs}


def migrate_fixed_overrides(fixed: list[str], search: list[str]) -> list[str]:
    """Those that an Optuna study has stored get the changes that `search`, its stored command, has had."""
    named = [word for word in search if re.fullmatch(r"agent=\w+", word) and "agent" not in typed_values(fixed)]
    return [*named, *_without_dropped_keys(fixed)]


def _without_dropped_keys(words: list[str]) -> list[str]:
    return [word for word in words if not word.lstrip("+").startswith("normalizer.unit_free=")]


def _guessed_agent(job: dict[str, Any]) -> str | None:
    """The agent that a command got without naming it, where the same command may get another today.

    A search is stored as its command line, so that line must name the agent that its trials had.
    """
    agent, has_files = job["config"]["agent"], bool(job.get("config_files"))
    if agent["_target_"].startswith("rltrain."):
        name = agent["_target_"].rpartition(".")[2].lower()
        # A user's env file that extends a built-in one inherits its agent today.
        return name if name == "dqn" or (name == "auto" and has_files) else None
    # A user's class got DQN's file unless it extended `Auto`, or one of the user's files chose another agent.
    return "dqn" if "huber" in agent or not (has_files or "hold_steps" in agent) else None
