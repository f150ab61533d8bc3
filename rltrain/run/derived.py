"""Settings that follow from others. They are worked out once, saved, and reused on resume."""

import logging

from rltrain.backends.executor import CompileMode
from rltrain.backends.native.libraries import has_compiler
from rltrain.config.components import Node, factory, target_of
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.budget import budget_of, is_offline

log = logging.getLogger(__name__)

# About where a cold compile pays for itself within one run.
_UPDATES_WORTH_COMPILING = 3000


def derive(config: Node, saved: Node | None = None, spec: EnvSpec | None = None) -> None:
    """Fills in each `auto` and `null`: from a saved run's config, or else for a new run's env."""
    agent = target_of("agent", config["agent"])
    for key in agent.auto_keys:
        *path, name = key.split(".")
        if (section := _section(config, path)).get(name) != "auto":
            continue
        if not saved:
            steps = config["trainer"]["schedule_steps"] or budget_of(config)
            section[name] = agent.auto_settings(spec, steps, bool(config["data"]["source"]))[key]
        elif name in _section(saved, path):
            section[name] = _section(saved, path)[name]
        else:
            # The run is older than the key, and the class's default is how it behaved.
            del section[name]
    if config["buffer"].get("hindsight", 0) is None:
        del config["buffer"]["hindsight"]
    trainer, per = config["trainer"], config["buffer"].get("per")
    earlier = saved["trainer"] if saved else {}
    if trainer["schedule_steps"] is None:
        trainer["schedule_steps"] = earlier.get("schedule_steps", budget_of(config))
    settings, data_updates = factory("trainer", trainer)(), config["data"]["updates"] or 0

    def updates_by(steps: int) -> int:
        return int(steps if is_offline(config) else data_updates + settings.replay_updates_by(steps))

    if per and per.get("n_opts_final", 1) is None:
        saved_per = (saved and saved["buffer"].get("per")) or {}
        per["n_opts_final"] = saved_per.get("n_opts_final", max(1, updates_by(settings.schedule_steps)))
    if trainer["compile"] == "auto":
        steps = max(budget_of(config), settings.schedule_steps)
        updates = steps * config["buffer"].get("epochs", 0) // settings.batch_size or updates_by(steps)
        trainer["compile"] = earlier.get("compile", updates >= _UPDATES_WORTH_COMPILING)
    if config["device"] == "auto":
        config["device"] = "cpu"


def _section(config: Node, path: list[str]) -> Node:
    for name in path:
        config = config.get(name) or {}
    return config


def compile_mode(config: Node) -> CompileMode:
    choice = config["trainer"]["compile"]
    if choice is True and not has_compiler():
        log.warning("There is no C++ compiler (g++, clang++ or $CXX), so updates run traced, which is slower.")
        return "traced"
    return "eager" if choice == "eager" else "compiled" if choice else "traced"
