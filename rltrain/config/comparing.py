"""Compares stored configs, and knows which settings may change when a run is resumed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rltrain.config.schema import DEVICE_KEYS, OPTIONAL_ARGUMENTS
from rltrain.config.secrets import revealed, variables_in
from rltrain.utils.budget import Budget
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import walk

_OFFLINE_BUDGET = "data.updates, offline"
_FREE = (
    *("logger", "tag", "tags", "env.eval_kwargs", "data.source", _OFFLINE_BUDGET, *DEVICE_KEYS),
    *("trainer.total_steps", "trainer.stop_at_return", "trainer.log_every", "trainer.checkpoint_every"),
    *("trainer.max_time", "trainer.schedule_ends", "trainer.verdict_steps", "trainer.overlap"),
    *(f"trainer.eval_{name}" for name in ("every", "episodes", "envs", "max_steps", "stochastic", "video")),
    *(f"sampler.{name}" for name in ("mode", "num_workers", "env_timeout_seconds", "max_restarts", "max_fault_rate")),
    *(f"sampler.{name}" for name in ("address", "cpus_per_actor", "rounds_ahead", "weights_every_updates")),
)
"""The keys and sections that do not change what is learned from a given step. The data is known by its hash."""
INCIDENTAL = (
    "device", "logger.", "sampler.mode", "sampler.num_workers", "sampler.env_timeout_seconds", "sampler.max_",
    "sampler.address", "sampler.cpus_per_actor", "trainer.log_every", "trainer.checkpoint_every", "trainer.eval_every",
    "trainer.eval_video", "trainer.compile", "trainer.threads", "tag",
)  # fmt: skip
"""The prefixes of the keys that do not change a score, apart from rounding."""


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    """Null counts as not set. A value that the run itself may still change is shown as `auto`, unlike a typed one."""
    flat = {".".join(map(str, path)): value for path, value in walk(config)}
    derived = flat.pop("derived", ())
    return flat | {key: "auto" for key in ("agent.gamma", "buffer.n_step", "network.history") if key in derived}


def settings_of(config: dict[str, Any]) -> dict[str, Any]:
    """For showing. A built-in class goes by the name of its option, such as `agent: dqn`."""
    flat = _flattened(config)
    agent, optimizer = (_option_name(flat.pop(f"{section}._target_")) for section in ("agent", "optimizer"))
    settings = {key: v for key, v in flat.items() if not (key.endswith("._target_") and str(v).startswith("rltrain."))}
    return {"agent": agent, "buffer": buffer_option(config["buffer"]), "optimizer": optimizer} | settings


def _option_name(target: str) -> str:
    return target.rpartition(".")[2].lower() if target.startswith(("rltrain.", "torch.")) else target


def buffer_option(buffer: Mapping[str, Any]) -> str:
    if "epochs" in buffer:
        return "rollout"
    return "lap" if buffer.get("min_priority") else "per" if buffer.get("per") else "uniform"


def check_same_run(
    saved: dict[str, Any], config: dict[str, Any], step: int, folder: Path, was_extended: bool = False
) -> None:
    """Refuses to resume the run in `folder`, which has reached `step`, with settings that would make it another run."""
    before, after = flat_settings(saved), flat_settings(config)
    if len({before.get("data.hash"), after.get("data.hash")} - {None}) > 1:
        raise RltrainError(
            f"data.source has changed since the run in {folder} began. Put the old data back, or train in a new folder."
        )
    keys = [key for key in before | after if not (is_free(key) or _is_same(key, before.get(key), after.get(key)))]
    if bool(before["trainer.eval_envs"]) != bool(after["trainer.eval_envs"]):
        # Evaluating in the training envs cuts their episodes, and so changes what is learned.
        keys.append("trainer.eval_envs")
    was, now = Budget.stored(saved), Budget.stored(config)
    if config["trainer"]["schedule_steps"] == was.schedule_length:
        # Naming the length that the schedules have had keeps them from stretching with the budget.
        keys = [key for key in keys if key != "trainer.schedule_steps"]
    if was.is_offline != now.is_offline:
        keys = [*(key for key in keys if key != "data.updates"), "trainer.total_steps"]
    changes = [f"{key}: {before.get(key, '(not set)')} -> {after.get(key, '(not set)')}" for key in keys]
    least = was.shortest(step, was_extended or now.schedule_ends not in ((), was.schedule_ends))
    if was.is_offline == now.is_offline and now.rule == "fixed" and now.length < least:
        changes.append(f"{was.key}: {was.settings[was.key]} -> {now.length} (it must be at least {least})")
    if changes:
        raise RltrainError(
            f"{folder} holds a run with other settings. Undo these changes, go on as it was with rltrain resume, or train "
            "in a new folder, from this run's weights if you like (trainer.init_from).\n  " + "\n  ".join(changes)
        )


def _is_same(key: str, before: Any, after: Any) -> bool:
    # A run may have stored a secret by value, where this command gives its reference.
    if before == after or (variables_in(after) and before == revealed(after)):
        return True
    # An opponent's folder may have moved. The checkpoint has a hash of its weights, and reports if they differ.
    are_folders = key.endswith("opponent") and all(Path(str(name)).is_absolute() for name in (before, after))
    return are_folders and not Path(before).exists()


def flat_settings(config: dict[str, Any]) -> dict[str, Any]:
    """For comparing. NaN becomes text, so that it equals itself. Null counts as not set, except in an env's kwargs."""
    flat = {key: "nan" if value != value else value for key, value in _flattened(OPTIONAL_ARGUMENTS | config).items()}
    if Budget.stored(config).is_offline:
        flat[_OFFLINE_BUDGET] = flat.pop("data.updates", None)
    return flat | {
        f"env.kwargs.{k}": "null" for k, value in (config["env"].get("kwargs") or {}).items() if value is None
    }


def is_free(key: str) -> bool:
    """Whether a resumed run may change it."""
    return any(f"{key}.".startswith(f"{free}.") for free in _FREE)


def goal_of(config: dict[str, Any]) -> dict[str, Any]:
    goal = {key: config["trainer"][key] for key in ("total_steps", "stop_at_return")}
    goal["max_seconds"] = Budget.stored(config).max_seconds
    return goal if goal["total_steps"] != 0 else goal | {"data_updates": config["data"]["updates"]}
