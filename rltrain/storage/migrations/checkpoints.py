"""Checkpoints and policy files."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.storage.migrations.configs import migrate_config
from rltrain.storage.migrations.runs import implied_task, stored_config
from rltrain.storage.task import Task, targets_in
from rltrain.utils.imports import is_in_script

_RENAMED_COLUMNS = {"log_chances": "log_probs", "errors": "td_errors"}


def migrate_checkpoint(parts: dict[str, Any], saved_format: int, path: Path) -> dict[str, Any]:
    """`parts` are those that were read from the file at `path`. Any of them may be missing.

    Beside `training` it adds `inexact`: the reasons why a resume from this format cannot be shown to be exact.
    """
    if "training" in parts:
        parts["inexact"] = []
    if saved_format < 3 and "policy" in parts:
        _to_unit_free_statistics(parts)
    if "config" in parts:
        parts["config"] = migrate_config(parts["config"], saved_format)
    if saved_format < 3:
        folder = path.absolute().parent.parent
        config = parts.get("config") or stored_config(folder)
        if saved_format < 2:
            _from_format_1(parts, config)
        _from_format_2(parts, implied_task(folder, config))
        if "training" in parts and "record" in parts:
            _drop_old_digests(parts, config or {})
    if policy := parts.get("policy"):
        policy["config"] = migrate_config(policy["config"], saved_format)
        # Flat weights get their names from the model that loads them.
        policy["has_names"] = saved_format > 1
    return parts


def migrate_pickled_policy(policy: dict[str, Any], saved_format: int = 2) -> dict[str, Any]:
    """A pickle names its format from 3 on. It has no folder from which to tell its task."""
    parts = {"policy": policy}
    if saved_format < 3:
        _to_unit_free_statistics(parts)
        _from_format_2(parts, Task({}).to_json())
    return parts["policy"] | {"config": migrate_config(policy["config"], saved_format)}


def _from_format_1(parts: dict[str, Any], config: dict[str, Any] | None) -> None:
    if "policy" in parts:
        parts["policy"]["env"] = _env_of_policy(config["env"] if config else {})
    if "record" in parts:
        parts["record"] |= {"agent_revision": 1, "unsaved": None, "code": {}}
    if training := parts.get("training"):
        if "rows" in (buffer := training["buffer"]):
            buffer["rows"] = {_RENAMED_COLUMNS.get(name, name): column for name, column in buffer["rows"].items()}
        if "core" in training["sampler"]:
            training["sampler"]["core"]["envs"] = {}
        training |= {"torch_optimizers": [], "unsaved": None}
        # The first steps were not recorded, so the checks that need them count as done.
        ranges = {"rewards": [math.inf, -math.inf], "scores": [math.inf, -math.inf], "random_episodes": 0}
        training["diagnosis"] = ranges | {"first": [], "recent": [], "warned": ["values", "signal"]}


def _from_format_2(parts: dict[str, Any], task: dict[str, Any]) -> None:
    if "policy" in parts:
        parts["policy"] = {"updates": 0, "network_revision": 1, "task": task} | parts["policy"]
        # Only `Auto` and a user's subclasses of it have this setting.
        if "gap_gain" in parts["policy"]["config"]["agent"]:
            _add_value_scales(parts["policy"]["weights"])
    if "record" in parts:
        parts["record"]["task"] = task
    if training := parts.get("training"):
        training |= {"checks": None, "fences": {}}
        training["diagnosis"] |= {"curve": {}, "evaluations": []}
        # The digests of the envs' state were of another kind, and cannot be compared.
        for state in training["sampler"].get("core", {}).get("envs", {}).values():
            state["salt"] = None
        if "data" in training["buffer"]:
            # Every agent lost the steps whose next observation is unknown, and the rows were taken as they came.
            training["buffer"]["rules"] = [True, False]
        for replay in (training["buffer"], training["buffer"].get("data"), training["buffer"].get("online")):
            _add_extra_columns(replay if isinstance(replay, dict) else {})


def _add_value_scales(weights: dict[str, Any]) -> None:
    """`auto`'s values were linear in its critics' outputs. A spread of 1 gives the sinh the same slope."""
    for critics, scale in (("critics", "value_scale"), ("target_critics", "target_value_scale")):
        if "centre" in (buffers := weights.get(critics, {}).get("buffers", {})):
            weights[scale] = {"centre": buffers["centre"], "spread": np.ones((), np.float32)}
            buffers["centre"] = np.zeros((), np.float32)


def _drop_old_digests(parts: dict[str, Any], config: dict[str, Any]) -> None:
    """Formats 1 and 2 sampled a user's Python state, or left it out. No digest of all of it can be compared with that."""
    record, training = parts["record"], parts["training"]
    # The buffer's digests prove nothing, since they also cover the built-in rule of LAP.
    sampled = bool(record["unsaved"])
    for holder in (record, training):
        holder["unsaved"] = None if holder["unsaved"] else holder["unsaved"]
    # A script's classes were hashed by their text, and not by their bytecode.
    record["code"] = {name: digest for name, digest in record["code"].items() if not is_in_script(name)}
    learning = [config.get(name) for name in ("agent", "network", "normalizer", "optimizer", "buffer")]
    if sampled or any(not target.startswith(("rltrain.", "torch.")) for target in targets_in(learning)):
        parts["inexact"].append("the earlier release that saved it did not record all of your code's Python state")
    if record["execution"].startswith("compiled by") and " with torch " in record["execution"]:
        record["execution"] += " (target unknown)"


def _add_extra_columns(replay: dict[str, Any]) -> None:
    """A recurrent run's memories were the one extra column of its replay, as bytes."""
    if "heads" in replay:
        rows = replay.pop("memories", None)
        replay["extras"] = {} if rows is None else {"memories": [np.zeros(rows.shape[1] // 4, np.float32), rows]}
    if "goal_rule" in replay:
        replay["goal_rule"]["evidence"] = {}


def _to_unit_free_statistics(parts: dict[str, Any]) -> None:
    """Without `unit_free`, an input was centred on `shift`, in float32, and 1e-8 was added to its variance."""
    policy = parts["policy"]
    if policy["config"]["normalizer"].get("unit_free"):
        return
    for name, moments in policy["weights"]["normalizer"].items():
        if name.startswith("observation") and moments["count"]:
            mean, shift, variance = moments["mean"], moments["shift"], moments["variance"]
            # A constant float64 input was rounded just as its mean was, and so must keep the exact mean.
            moments |= {"mean": np.where(variance > (mean - shift) ** 2, shift, mean), "variance": variance + 1e-8}
            if "inexact" in parts:
                parts["inexact"] = ["the saved run normalised observations in float32, and this one uses float64"]


def _env_of_policy(env: dict[str, Any]) -> dict[str, Any]:
    wrappers = [wrapper["_target_"] for wrapper in env.get("wrappers") or []]
    wrappers += ["Atari's preprocessing"] if env.get("_target_", "").endswith("AtariEnvs") else []
    return {"id": env.get("id"), "wrappers": wrappers, "frame_stack": env.get("frame_stack", 1)}
