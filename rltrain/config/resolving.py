"""Decides every setting that a requested config leaves open. The result is stored, and a resumed run reuses it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rltrain.config.conflicts import HINDSIGHT, conflicts_in, refuse_conflicts
from rltrain.config.parsing import BUILT_IN_AGENTS
from rltrain.config.schema import AUTO, REMOVED, Config
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError

log = logging.getLogger(__name__)

# About where a cold compile pays for itself within one run.
_UPDATES_WORTH_COMPILING = 3000
_GAME_DEFAULTS = {"opponent": "self", "eval_opponent": "random", "timeout_reward": -1.0}


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What resolving needs besides the config. A new run needs a `spec`, and a resumed one its `saved` config."""

    spec: EnvSpec | None = None
    """The env's, or with no env, the data's."""
    saved: Config | None = None
    goal_problem: str | None = None
    """Why this env's goals cannot be relabelled."""


def resolve(requested: Config, facts: Facts) -> Config:
    if facts.spec:
        _check_fits_env(requested, facts.spec)
    config = _with_lengths(_with_auto_values(requested, facts), facts.saved)
    config = _with_usable_hindsight(config, facts)
    refuse_conflicts(config, facts.spec)
    return config


def _with_auto_values(config: Config, facts: Facts) -> Config:
    agent, stored = config.agent.cls, config.to_dict()
    keys = [key for key in agent.auto_keys if _value_at(stored, key) == AUTO]
    if facts.saved:
        # A run that is older than a key behaved as the class's default does.
        saved = facts.saved.to_dict()
        values = {key: _value_at(saved, key) for key in keys}
    else:
        chosen = agent.auto_settings(facts.spec, config.budget.schedule_length, bool(config.data.source))
        values = {key: chosen[key] for key in keys}
    if config.device == AUTO:
        values["device"] = "cpu"
    return config.updated(values | {"derived": sorted({*config.derived, *values})})


def _with_lengths(config: Config, saved: Config | None) -> Config:
    """The settings that follow from the budget. A resumed run keeps its own, even if its budget has grown."""
    trainer, schedule_steps = config.trainer, config.budget.schedule_length

    def updates_by(steps: int) -> int:
        return steps if config.is_offline else (config.data.updates or 0) + trainer.replay_updates_by(steps)

    steps = max(config.budget.length, schedule_steps)
    updates = steps * config.buffer.get("epochs", 0) // trainer.batch_size or updates_by(steps)
    rules = {
        "trainer.schedule_steps": (None, schedule_steps),
        "trainer.compile": (AUTO, updates >= _UPDATES_WORTH_COMPILING),
        "buffer.per.n_opts_final": (None, max(1, updates_by(schedule_steps))),
    }
    stored, earlier = config.to_dict(), saved.to_dict() if saved else {}
    return config.updated(
        {
            key: _value_at(earlier, key, value)
            for key, (unset, value) in rules.items()
            if _value_at(stored, key) == unset
        }
    )


def _with_usable_hindsight(config: Config, facts: Facts) -> Config:
    """Where hindsight cannot work, it is refused if the user asked for it in a new run, and otherwise turned off."""
    if not (facts.spec and config.buffer.hindsight):
        return config
    conflicts = (f"it {error.problem}" for error in conflicts_in(config, facts.spec) if error.key == HINDSIGHT.key)
    if not (problem := next(conflicts, facts.goal_problem)):
        return config
    if not (facts.saved or HINDSIGHT.key in config.derived):
        raise SettingError(HINDSIGHT.key, problem)
    log.warning("Hindsight is off, since %s", problem)
    return config.updated({HINDSIGHT.key: None})


def _check_fits_env(config: Config, spec: EnvSpec) -> None:
    actions, kind, name = spec.action_space, spec.actions.kind, config.agent.name
    kinds = getattr(config.agent.cls, "action_kinds", (kind,))
    if kind == "unbounded" and "bounded" in kinds and kind not in kinds:
        raise SettingError(
            "agent", f"{name} needs bounded actions, not {actions}. Add env.action_bounds=[-1,1], or use agent=ppo."
        )
    if kind not in kinds:
        usable = {option: agent for option, agent in BUILT_IN_AGENTS.items() if kind in agent.action_kinds}
        fitting = sorted(option for option, agent in usable.items() if config.data.source or not agent.suits_offline)
        raise SettingError("agent", f"{name} cannot act in {actions}. These can: {', '.join(fitting)}.")
    for key, default in _GAME_DEFAULTS.items():
        if getattr(config.trainer, key) != default and not spec.is_game:
            raise SettingError(f"trainer.{key}", "is unused, since this env is not a two-player game.")


def _value_at(stored: Any, key: str, default: Any = REMOVED) -> Any:
    for name in key.split("."):
        if not (isinstance(stored, Mapping) and name in stored):
            return default
        stored = stored[name]
    return stored
