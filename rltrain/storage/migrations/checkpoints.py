"""Checkpoints and policy files."""

import contextlib
import math
from pathlib import Path
from typing import Any

import yaml

from rltrain.storage.migrations.configs import migrate_config

_RENAMED_COLUMNS = {"log_chances": "log_probs", "errors": "td_errors"}


def migrate_checkpoint(parts: dict[str, Any], saved_format: int, path: Path) -> dict[str, Any]:
    """`parts` are those that were read from the file at `path`. Any of them may be missing."""
    if saved_format < 2:
        _from_format_1(parts, path)
    if saved_format < 3:
        _from_format_2(parts)
    if "config" in parts:
        parts["config"] = migrate_config(parts["config"], saved_format)
    if policy := parts.get("policy"):
        policy["config"] = migrate_config(policy["config"], saved_format)
        # Flat weights get their names from the model that loads them.
        policy["has_names"] = saved_format > 1
    return parts


def _from_format_1(parts: dict[str, Any], path: Path) -> None:
    if "policy" in parts:
        parts["policy"]["env"] = _env_of_policy(path)
    if "record" in parts:
        parts["record"] |= {"agent_revision": 1, "unsaved": None, "code": {}}
    if training := parts.get("training"):
        if "rows" in (buffer := training["buffer"]):
            buffer["rows"] = migrate_columns(buffer["rows"])
        if "core" in training["sampler"]:
            training["sampler"]["core"]["envs"] = None
        training |= {"torch_optimizers": [], "unsaved": None}
        # The first steps were not recorded, so the checks that need them count as done.
        ranges = {"rewards": [math.inf, -math.inf], "scores": [math.inf, -math.inf], "random_episodes": 0}
        training["diagnosis"] = ranges | {"first": [], "recent": [], "warned": ["values", "signal"]}


def _from_format_2(parts: dict[str, Any]) -> None:
    if "policy" in parts:
        parts["policy"] = {"updates": 0, "network_revision": 1} | parts["policy"]
    if training := parts.get("training"):
        training["checks"] = None
        if "data" in training["buffer"]:
            training["buffer"]["revision"] = 1


def _env_of_policy(path: Path) -> dict[str, Any]:
    """A policy of format 1 does not describe its env, so the description comes from its run's config."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        env = yaml.safe_load((path.absolute().parents[1] / "config.yaml").read_bytes())["env"]
        wrappers = [wrapper["_target_"] for wrapper in env.get("wrappers") or []]
        wrappers += ["Atari's preprocessing"] if env["_target_"].endswith("AtariEnvs") else []
        return {"id": env.get("id"), "wrappers": wrappers, "frame_stack": env.get("frame_stack", 1)}
    return {"id": None, "wrappers": [], "frame_stack": 1}


def migrate_columns(columns: dict[str, Any]) -> dict[str, Any]:
    kept = {name: column for name, column in columns.items() if name not in _RENAMED_COLUMNS}
    return kept | {new: columns[old] for old, new in _RENAMED_COLUMNS.items() if old in columns}
