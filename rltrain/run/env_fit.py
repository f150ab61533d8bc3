"""Refuses what a config asks of an env that, once built, turns out not to offer it."""

from rltrain import agents
from rltrain.config.components import Node, target_of
from rltrain.specs.spaces import EnvSpec
from rltrain.utils.errors import SettingError

BUILT_IN_AGENTS = {name.lower(): getattr(agents, name) for name in agents.__all__ if name != "Agent"}
_GAME_DEFAULTS = {"opponent": "self", "eval_opponent": "random", "timeout_reward": -1.0}


def check_fits_env(config: Node, spec: EnvSpec) -> None:
    _check_actions(config, spec)
    changed = [name for name, idle in _GAME_DEFAULTS.items() if config["trainer"][name] != idle]
    if changed and not spec.is_game:
        raise SettingError(f"trainer.{changed[0]}", "is unused, since this env is no two-player game.")


def _check_actions(config: Node, spec: EnvSpec) -> None:
    actions, kind = spec.action_space, spec.actions.kind
    agent = target_of("agent", config["agent"])
    kinds = getattr(agent, "action_kinds", (kind,))
    if kind == "unbounded" and "bounded" in kinds and kind not in kinds:
        raise SettingError(
            "agent",
            f"{agent.__name__} needs bounded actions, not {actions}. Add env.action_bounds=[-1,1], or use agent=ppo.",
        )
    if kind not in kinds:
        usable = {
            name: other
            for name, other in BUILT_IN_AGENTS.items()
            if config["data"]["source"] or not other.suits_offline
        }
        fitting = ", ".join(sorted(name for name, other in usable.items() if kind in other.action_kinds))
        raise SettingError("agent", f"{agent.__name__} cannot act in {actions}. These can: {fitting}.")
