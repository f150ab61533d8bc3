"""Refuses a config before anything is built, and gives an accepted one in its clean form."""

import copy
import dataclasses
import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Literal

from rltrain.config.components import Node, clean, first_parameter, forwards_to, is_subclass, target_of
from rltrain.config.saved import DEVICE_KEYS
from rltrain.config.secrets import revealed
from rltrain.distributed.connection import keep_local
from rltrain.learning.agent import Agent
from rltrain.networks.encoders import Encoder
from rltrain.policy.models import encoder_node, has_memory
from rltrain.run.data import validate_data
from rltrain.run.env_fit import BUILT_IN_AGENTS
from rltrain.run.evaluators import check_evaluation
from rltrain.run.loggers import validate_loggers
from rltrain.run.opponents import settled_name
from rltrain.run.optimizer import validated_optimizer
from rltrain.run.samplers import on_ray
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.imports import LIVE_PREFIX, require_extra, signature
from rltrain.utils.settings import Fraction, Natural, check

_SECTIONS = (
    "seed",
    "device",
    "env",
    "sampler",
    "buffer",
    "data",
    "agent",
    "network",
    "optimizer",
    "normalizer",
    "trainer",
    "logger",
)
_FREE_FORM = ("tag", "tags")
_ENCODER_KEYS = ("kind", "hidden", "activation", "layer_norm", "width", "spectral_norm")
_SPACES = ("observation_space", "action_space")

log = logging.getLogger(__name__)


def prepare_imports(config: Node) -> None:
    """Call before `validated`, which imports the user's modules. One of them may import Ray."""
    if isinstance(config.get("sampler"), dict) and on_ray(config) and not config["sampler"].get("address"):
        keep_local()


def validated(config: Node, typed_keys: Collection[str] = ()) -> Node:
    """`typed_keys` are those set on the command line, which may never be dropped as leftovers."""
    config = copy.deepcopy(config)

    def leftovers(section: str, names: Iterable[str]) -> list[str]:
        return [name for name in names if f"{section}.{name}" not in typed_keys or config[section].get(name) is None]

    _check_sections(config)
    # A missing variable is refused now, since loggers are built only after the folder is written to.
    revealed(config)
    config["seed"] = check("seed", config["seed"], Natural)
    config["device"] = _check_device(config["device"])
    validate_env(config["env"], may_be_unnamed=isinstance(config["data"], dict) and bool(config["data"].get("source")))
    _validate_sampler(config["sampler"], typed_keys)
    has_priority_floor = isinstance(config["buffer"], dict) and bool(config["buffer"].get("min_priority"))
    if "agent.gamma" in typed_keys:
        # A saved config has this beside the gamma that `auto` came to.
        config["agent"].pop("follows_time_limit", None)
    derived = _agent_class(config).derived_settings(config["agent"], has_priority_floor)
    config["agent"] |= derived
    auto_keys = _agent_class(config).auto_keys
    agent_keys = {field.name for agent in BUILT_IN_AGENTS.values() for field in dataclasses.fields(agent)}
    clean("agent", config["agent"], (*_SPACES, "network"), leftovers("agent", agent_keys), auto_keys)
    network = target_of("network", config["network"])
    if config["network"]["_target_"].startswith("rltrain."):
        config["network"]["memory"] = check("network.memory", config["network"].get("memory"), Literal["gru"] | None)
    memory, config["network"] = (
        {"memory": "gru"} if has_memory(config["network"]) else {},
        encoder_node(config["network"]),
    )
    if config["network"].get("activation") == "auto" and not is_subclass(network, Encoder):
        # Only an Encoder is known to take an activation by its name.
        config["network"]["activation"] = None
    offered = [name for name, value in config["network"].items() if value is not None]
    clean("network", config["network"], first_parameter(network), leftovers("network", _ENCODER_KEYS), auto_keys)
    if forwards_to(network, Encoder) and (lost := [name for name in offered if name not in config["network"]]):
        keys = ", ".join(f"network.{name}" for name in lost)
        log.warning("%s does not name %s among its arguments, and so goes without.", network.__name__, keys)
    config["network"] |= memory
    config["optimizer"] = validated_optimizer(config["optimizer"])
    clean("normalizer", config["normalizer"])
    clean("trainer", config["trainer"], auto_keys=auto_keys)
    for name in ("opponent", "eval_opponent"):
        config["trainer"][name] = settled_name(config["trainer"][name])
    if start := config["trainer"]["init_from"]:
        config["trainer"]["init_from"] = str(Path(start).expanduser().absolute())
    validate_loggers(config["logger"])
    _validate_buffer(config, auto_keys)
    validate_data(config, _agent_class(config), typed_keys)
    check_evaluation(config)
    if on_ray(config) and str(config["env"].get("id")).startswith((f"{LIVE_PREFIX}:", "__main__:")):
        raise SettingError("sampler", "Ray's actors must be able to import the env. Move it to a module.")
    if on_ray(config):
        require_extra("ray", "sampler", "ray")
    _warn_of_idle_keys(config, typed_keys)
    return config


def is_on_policy(config: Node) -> bool:
    return _agent_class(config).is_on_policy


def _agent_class(config: Node) -> type[Agent]:
    agent = target_of("agent", config["agent"])
    if not (isinstance(agent, type) and issubclass(agent, Agent)):
        raise SettingError("agent._target_", "must be a subclass of rltrain.agents.Agent.")
    return agent


def _check_sections(config: Node) -> None:
    if unused := [key for key in config if key not in (*_SECTIONS, *_FREE_FORM)]:
        is_section = isinstance(config[unused[0]], dict)
        hint = (
            " If it is a file of yours, begin it with `# @package _global_`."
            if is_section
            else " For a label, use +tag=TEXT."
        )
        raise SettingError(str(unused[0]), f"nothing uses this key.{suggest(str(unused[0]), _SECTIONS) or hint}")
    if missing := [key for key in _SECTIONS if key not in config]:
        raise SettingError(missing[0], "is missing. Begin your own config file with `defaults: [config, _self_]`.")


def _check_device(device: Any) -> str:
    name = str(device).lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise SettingError("device", f"must be auto, cpu, cuda or cuda:N, not {device!r}.")
    return name


def validate_env(env: Node, may_be_unnamed: bool = False) -> None:
    target_of("env", env)
    if "id" in env and env["id"] is None:
        if may_be_unnamed:
            validate_env(named := env | {"id": "unnamed"})
            env |= named | {"id": None}
            return
        raise SettingError("env.id", "this family of envs needs one. Add env.id=NAME.")
    wrappers = env.pop("wrappers", None) or []
    clean("env", env)
    listed = wrappers if isinstance(wrappers, list) else [wrappers]
    nodes: list[Node] = [{"_target_": wrapper} if isinstance(wrapper, str) else wrapper for wrapper in listed]
    for position, node in enumerate(nodes):
        key = f"env.wrappers.{position}"
        clean(key, node, first_parameter(target_of(key, node)))
        node["_partial_"] = True
    env["wrappers"] = nodes


def _validate_sampler(sampler: Node, typed_keys: Collection[str]) -> None:
    target_of("sampler", sampler)
    hook = sampler.pop("hook", None)
    clean("sampler", sampler, ("env", "seed", "hook", "evaluation"))
    clean("sampler.hook", hook, ("steps_per_collect",))
    sampler["hook"] = hook
    hook_class = target_of("sampler.hook", hook)
    if not hasattr(hook_class, "next_collect"):
        raise SettingError("sampler.hook._target_", f"{hook['_target_']} has no next_collect method.")
    if "sampler.steps_per_collect" in typed_keys and "steps_per_collect" not in signature(hook_class).parameters:
        raise SettingError("sampler.steps_per_collect", f"is unused, since {hook['_target_']} does not take it.")
    if sampler.get("num_workers") and sampler.get("mode") == "inline":
        raise SettingError(
            "sampler.num_workers", "is unused with sampler=inline. Add sampler=processes or sampler=threads."
        )


def _validate_buffer(config: Node, auto_keys: Collection[str]) -> None:
    buffer, trainer = config["buffer"], config["trainer"]
    is_rollout = getattr(target_of("buffer", buffer), "is_on_policy", False)
    if is_on_policy(config) != is_rollout:
        use = "learns from replay. Use buffer=per, uniform or lap" if is_rollout else "uses no replay. Leave buffer out"
        raise SettingError("buffer", f"this agent {use}.")
    for name in ("learning_starts", "updates_per_step"):
        if is_rollout and trainer[name] is not None:
            raise SettingError(
                f"trainer.{name}", "is a replay setting. PPO has sampler.steps_per_collect and buffer.epochs."
            )
        if not is_rollout and trainer[name] is None:
            raise SettingError(f"trainer.{name}", "must be a number for an agent that learns from replay.")
    per = buffer.get("per")
    if per is not None and not (isinstance(per, dict) and "_target_" in per):
        raise SettingError("buffer.per", "is unused with this buffer, or is not a section. Use buffer=per.")
    _validate_priority(buffer, config["device"])
    is_derived = per is not None and per.get("n_opts_final", 1) is None
    if is_derived:
        buffer["per"]["n_opts_final"] = 1
    hindsight = buffer.pop("hindsight", None)
    clean("buffer", buffer, (*_SPACES, "seed", "num_envs", "gamma", "frame_stack"), auto_keys=auto_keys)
    if hindsight != "auto" or "buffer.hindsight" not in auto_keys:
        hindsight = check("buffer.hindsight", hindsight, Fraction | None)
    if hindsight and is_rollout:
        raise SettingError("buffer.hindsight", "needs replay, and this agent uses none. Use agent=auto.")
    buffer |= {"hindsight": hindsight} if hindsight else {}
    if is_derived:
        buffer["per"]["n_opts_final"] = None


def _validate_priority(buffer: Node, device: str) -> None:
    rule = buffer.get("priority")
    if rule is None or rule == {"_target_": None}:
        buffer.pop("priority", None)
        return
    if not isinstance(target_of("buffer.priority", rule), type):
        # A function is the rule itself, with any settings as its keywords.
        rule["_partial_"] = True
    if buffer.get("per") is None:
        raise SettingError("buffer.priority", "is unused with this buffer. Add buffer=per.")
    if device.startswith("cuda"):
        raise SettingError("buffer.priority", "cannot run with device=cuda, where priorities come a batch late.")


def _warn_of_idle_keys(config: Node, typed_keys: Collection[str]) -> None:
    """Not refused, since a sweep over a switch has to set these for both sides."""
    idle = _agent_class(config).idle_keys(config["agent"])
    if not config["optimizer"]["_target_"].endswith((".Adam", ".AdamW")):
        idle["agent.adam_epsilon"] = "with this optimizer"
    if config["device"] in ("auto", "cpu"):
        idle |= dict.fromkeys(DEVICE_KEYS[1:], "on the CPU")
    for key, when in idle.items():
        if key in typed_keys:
            log.warning("%s has no effect %s.", key, when)
