"""What a budget adds to a job: going on under another one, winding down at once, and repeating a timed run."""

import json
import logging
import math
from typing import Any

from rltrain.config.resolving import value_at
from rltrain.config.schema import BUDGET_KEYS, Config
from rltrain.replay.growth import grown
from rltrain.system import stopwatch
from rltrain.training.plan import Plan
from rltrain.training.rounds import Rounds
from rltrain.utils.budget import Budget
from rltrain.utils.durations import as_duration
from rltrain.utils.errors import SettingError

log = logging.getLogger(__name__)


def count_earlier_time(requested: Config, checkpoint: dict[str, Any]) -> None:
    """A start that never got to an update has used none of the run's time."""
    record, limit = checkpoint["record"], requested.budget.max_seconds
    used = max(record.get("wall_seconds", 0), record["train_seconds"]) if checkpoint["policy"]["updates"] else 0
    if limit and limit <= used and limit != Budget.stored(checkpoint["config"]).max_seconds:
        raise SettingError(
            "trainer.max_time",
            f"counts the whole run, which has had {as_duration(round(used, 1))} already. Give more, or use --finish.",
        )
    stopwatch.add(used)


def finishing(requested: Config, checkpoint: dict[str, Any] | None) -> Config:
    """For `rltrain resume --finish`."""
    if not checkpoint:
        raise SettingError("--finish", "has nothing to wind down, since this run has no checkpoint yet.")
    plan, step = _saved_plan(checkpoint)
    # After a kill, config.yaml may hold a budget that no checkpoint has been saved with.
    keys = [*plan.budget.settings, "trainer.schedule_ends", *(key for key in BUDGET_KEYS if key in requested.derived)]
    saved = {key: value_at(checkpoint["config"], key) for key in keys}
    return requested.updated(saved | plan.finishing(step, checkpoint["policy"]["updates"]))


def move_to_budget(config: Config, checkpoint: dict[str, Any], execution: str) -> None:
    """Changes a checkpoint of another budget into one that a run with the resolved `config` can load."""
    (earlier, step), plan, training = _saved_plan(checkpoint), Plan(config), checkpoint["training"]
    if not config.budget.differs_from(earlier.budget):
        return
    plan.continue_from(earlier, step, stopwatch.seconds() / (config.budget.max_seconds or math.inf))
    training["plan"], saved = plan.state_dict(), checkpoint["config"]
    if config.trainer.compile != saved["trainer"]["compile"]:
        # The new budget has made compiling worthwhile, and there is no uninterrupted run whose last bits to match.
        checkpoint["record"]["execution"] = execution
    if (capacity := config.buffer.get("capacity")) != saved["buffer"].get("capacity") and not config.is_offline:
        holder, name = (training["buffer"], "online") if config.data.source else (training, "buffer")
        holder[name] = grown(holder[name], capacity)
        log.debug("Replay grows to %s steps.", f"{capacity:,}")


def repeating_overrides(config: Config, rounds: Rounds, verdict_steps: int | None) -> list[str] | None:
    """For a run that had a time limit from its first step on. They go after those of its command."""
    plan, step = rounds.schedule.plan, rounds.schedule.step()
    if not config.budget.max_seconds or plan.state.budget_changed_at is not None:
        return None
    stored = config.to_dict()
    # A last step would complete its round and search for the limits, which a run that stopped at its target has not.
    needs_target = step < plan.length and (rounds.phase != "between" or bool(rounds.learner.multipliers))
    settings = plan.repeating(step + needs_target)
    settings |= {key: value_at(stored, key) for key in BUDGET_KEYS if key in config.derived}
    settings |= {"trainer.verdict_steps": verdict_steps} if verdict_steps else {}
    if "trainer.learning_starts" in settings:
        settings["trainer.learning_starts"] = plan.learning_starts
    # The clock may have added an evaluation or left one out, unless they borrow the training envs.
    if config.trainer.stop_at_return is not None and not needs_target:
        settings["trainer.stop_at_return"] = None
    elif needs_target and config.trainer.has_eval_envs:
        settings["trainer.eval_every"] = step
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


def _saved_plan(checkpoint: dict[str, Any]) -> tuple[Plan, int]:
    plan = Plan(Config.from_dict(checkpoint["config"]))
    plan.load_state_dict(checkpoint["training"].get("plan"))
    return plan, checkpoint["policy"]["updates" if plan.budget.is_offline else "env_steps"]
