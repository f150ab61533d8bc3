"""Decides every setting that a requested config leaves open. The result is stored, and a resumed run reuses it."""

import contextlib
import logging
import math
from typing import Any

from rltrain.config.conflicts import HINDSIGHT, HISTORY, conflicts_in, refuse_conflicts
from rltrain.config.parsing import BUILT_IN_AGENTS
from rltrain.config.schema import AUTO, BUDGET_KEYS, REMOVED, Config
from rltrain.replay.buffer import ReplayBuffer
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import descend

log = logging.getLogger(__name__)

# With about this many updates, compiling saves a run more time than it takes with an empty cache.
_UPDATES_WORTH_COMPILING, _SECONDS_WORTH_COMPILING = 3000, 60
_LONGEST_LAG = 32
_GAME_DEFAULTS = {"opponent": "self", "eval_opponent": "random", "timeout_reward": -1.0}


def resolve(
    requested: Config, spec: EnvSpec | None = None, saved: Config | None = None, goal_problem: str | None = None
) -> Config:
    """A new run needs the `spec` of its env or its data, and a resumed one its `saved` config.

    `goal_problem` is why this env's goals cannot be relabelled. Where hindsight cannot work, it is refused if the user
    asked for it in a new run, and otherwise turned off.
    """
    if spec:
        _check_fits_env(requested, spec)
    config = _with_saved_schedules(requested, saved) if saved else requested
    if config.budget.schedule_ends and not config.budget.is_known:
        raise SettingError("trainer.schedule_ends", "needs a number of steps as the budget, and no trainer.max_time.")
    config = _with_lengths(_with_auto_values(config, spec, saved), saved)
    if saved and config.budget.differs_from(saved.budget):
        config = _for_new_budget(config, spec, saved)
    conflicts = (f"it {error.problem}" for error in conflicts_in(config, spec) if error.key == HINDSIGHT.key)
    if spec and config.buffer.hindsight and (problem := next(conflicts, goal_problem)):
        if not (saved or HINDSIGHT.key in config.derived):
            raise SettingError(HINDSIGHT.key, problem)
        log.warning("Hindsight is off, since %s", problem)
        config = config.updated({HINDSIGHT.key: None})
    config = _with_overlap(_with_history(config, spec, saved), saved)
    refuse_conflicts(config, spec)
    return config


def _with_overlap(config: Config, saved: Config | None) -> Config:
    """Acting then lags the learner by a round, which costs nothing only if rounds are short."""
    if config.trainer.overlap != AUTO:
        return config
    sampler = config.sampler
    has_short_rounds = sampler.hook.is_built_in and sampler.steps_per_collect <= _LONGEST_LAG
    chosen = config.can_overlap and (has_short_rounds or config.uses_gpu)
    return config.updated({"trainer.overlap": saved.trainer.overlap if saved else chosen})


def _with_history(config: Config, spec: EnvSpec | None, saved: Config | None) -> Config:
    """With `auto`, a run begins with no history. The key is in `derived` if the run is to test for hidden state."""
    key, has_weights = HISTORY.key, bool(config.trainer.init_from)
    if config.network.get("history") != AUTO and key not in config.derived:
        return config
    if saved:
        value, is_tested = saved.network.history, key in saved.derived
    else:
        value = config.network.history if has_weights else None
        conflicts = [error for error in conflicts_in(config.updated({key: [1, 1]}), spec) if error.key == key]
        # A user's own class expects the env's observations, and no more.
        are_built_in = all(part.is_built_in for part in (config.agent, config.network, config.normalizer))
        is_tested = are_built_in and not conflicts and not has_weights
    return config.updated({key: value, "derived": sorted({*config.derived} - {key} | ({key} if is_tested else set()))})


def _with_auto_values(config: Config, spec: EnvSpec | None, saved: Config | None) -> Config:
    agent, stored = config.agent.cls, config.to_dict()
    keys = [key for key in agent.auto_keys if value_at(stored, key) == AUTO]
    if saved:
        # A key that the saved run lacks is removed, since that run used the class's default.
        earlier = saved.to_dict()
        values = {key: value_at(earlier, key) for key in keys}
    else:
        budget, has_data = config.budget, bool(config.data.source)
        chosen = agent.auto_settings(spec, budget.nominal_length, has_data)
        if budget.rule != "fixed" and "buffer.capacity" in keys:
            # Memory is taken only as replay fills, so it may as well suit the longest run.
            chosen["buffer.capacity"] = agent.auto_settings(spec, budget.length, has_data)["buffer.capacity"]
        values = {key: chosen[key] for key in keys}
    if config.device == AUTO:
        values["device"] = "cpu"
    # A run that began with returns of a fixed length, as those of earlier releases did, keeps them.
    fixed = {"buffer.n_step"} - {*saved.derived} if saved else set()
    return config.updated(values | {"derived": sorted({*config.derived, *values} - fixed)})


def _with_lengths(config: Config, saved: Config | None) -> Config:
    """The settings that follow from the budget whatever the agent is. A resumed run keeps its own."""
    trainer, budget = config.trainer, config.budget

    def updates_by(steps: int) -> int:
        return steps if config.is_offline else (config.data.updates or 0) + trainer.replay_updates_by(steps)

    steps = budget.length if budget.schedule_ends else max(budget.length, budget.nominal_length)
    updates = steps * config.buffer.get("epochs", 0) // trainer.batch_size or updates_by(steps)
    has_time = (budget.max_seconds or math.inf) >= _SECONDS_WORTH_COMPILING
    rules = {
        "trainer.compile": has_time and updates >= _UPDATES_WORTH_COMPILING,
        "buffer.per.n_opts_final": max(1, updates_by(budget.nominal_length)),
    }
    stored, earlier = config.to_dict(), saved.to_dict() if saved else {}
    values = {
        key: value_at(earlier, key, value) for key, value in rules.items() if value_at(stored, key) == BUDGET_KEYS[key]
    }
    return config.updated(values | {"derived": sorted({*config.derived, *values})})


def _with_saved_schedules(config: Config, saved: Config) -> Config:
    """The ends that were planned for one budget do not hold for another."""
    steps, ends = config.trainer.schedule_steps or saved.trainer.schedule_steps, config.trainer.schedule_ends
    if ends == saved.trainer.schedule_ends and config.budget.settings != saved.budget.settings:
        ends = None
    return config.updated({"trainer.schedule_steps": steps, "trainer.schedule_ends": ends})


def _for_new_budget(config: Config, spec: EnvSpec | None, saved: Config) -> Config:
    """Gives a resumed run the settings of a new run with its budget. With no `spec`, or to wind down, it keeps its own."""
    keys, earlier = [key for key in BUDGET_KEYS if key in config.derived], saved.to_dict()
    kept = config.updated({key: value_at(earlier, key) for key in keys})
    if not spec or config.budget.schedule_ends:
        return kept
    fresh = _with_lengths(_with_auto_values(config.updated({key: BUDGET_KEYS[key] for key in keys}), spec, None), None)
    fresh = fresh.updated({"trainer.compile": kept.trainer.compile or fresh.trainer.compile})
    if "buffer.capacity" not in keys:
        return fresh
    # A class that saves its state in its own way may keep anything by slot, and so cannot be moved to a larger ring.
    can_grow = getattr(config.buffer.cls, "load_state_dict", None) is ReplayBuffer.load_state_dict
    return fresh.updated({"buffer.capacity": max(kept.buffer.get("capacity"), can_grow * fresh.buffer.get("capacity"))})


def _check_fits_env(config: Config, spec: EnvSpec) -> None:
    actions, kind, name = spec.action_space, spec.actions.kind, config.agent.name
    # An agent that cannot train a team is refused for that, and not for the team's actions.
    kinds = (kind,) if spec.is_team else getattr(config.agent.cls, "action_kinds", (kind,))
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


def value_at(stored: Any, key: str, default: Any = REMOVED) -> Any:
    with contextlib.suppress(KeyError, TypeError):
        return descend(stored, tuple(key.split(".")))
    return default
