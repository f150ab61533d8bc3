"""Turns Hydra's output into a requested `Config`, and refuses all that is wrong with it before an env is built."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch

from rltrain import agents
from rltrain.config.components import Component, is_subclass, parameters_of, thawed
from rltrain.config.conflicts import refuse_conflicts
from rltrain.config.schema import (
    AUTO,
    DEVICE_KEYS,
    OPTIONAL_ARGUMENTS,
    TABLE_KEYS,
    BufferConfig,
    Config,
    DataSettings,
    EnvConfig,
    NetworkConfig,
    RaySettings,
    SamplerSettings,
)
from rltrain.config.secrets import revealed
from rltrain.datasets.sources import hash_of_source, is_table, locate_source
from rltrain.learning.agent import Agent
from rltrain.learning.optimizers import OptimizerSettings
from rltrain.networks.encoders import Encoder
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import keep_ray_local, require_extra
from rltrain.utils.settings import Fraction, Positive, Range, check

log = logging.getLogger(__name__)

BUILT_IN_AGENTS = {name.lower(): getattr(agents, name) for name in agents.__all__ if name != "Agent"}
OPPONENTS = ("random", "heuristic", "minimax")
OPTIMIZER_KEYS = {field.name: field for field in fields(OptimizerSettings) if field.name not in ("kind", "options")}
"""The keys of the `optimizer` section that are rltrain's. The others are those of a `torch.optim` class."""

_SPACES = ("observation_space", "action_space")
_OFFLINE_UPDATES = 50_000
_LONGEST_HISTORY = 1000


def parse(raw: Mapping[str, Any], typed_keys: Collection[str] = ()) -> Config:
    """`typed_keys` are those that the command line set, which are refused or warned of where they have no effect."""
    given = Config.from_dict(raw)
    if isinstance(given.sampler, RaySettings) and not given.sampler.address:
        keep_ray_local()
    # A missing variable is refused now, since loggers are built only after the folder is written to.
    revealed(dict(raw))
    if not is_subclass(agent := given.agent.cls, Agent):
        raise SettingError("agent._target_", "must be a subclass of rltrain.agents.Agent.")
    undecided = dict.fromkeys(agent.auto_keys, AUTO) | {"buffer.per.n_opts_final": None}
    trainer = given.trainer
    config = replace(
        given,
        env=parse_env(given.env, may_be_unnamed=bool(given.data.source)),
        sampler=_sampler(given.sampler, typed_keys),
        agent=_agent(given, typed_keys, undecided),
        network=_network(given.network, typed_keys, undecided),
        optimizer=_optimizer(given.optimizer),
        normalizer=given.normalizer.checked(),
        buffer=_buffer(given, undecided),
        loggers=tuple(map(_logger, given.loggers)),
        trainer=replace(
            trainer,
            opponent=opponent_name(trainer.opponent),
            eval_opponent=opponent_name(trainer.eval_opponent),
            init_from=_full_path(trainer.init_from) if trainer.init_from else None,
        ),
        derived=tuple(key for key in given.derived if key not in typed_keys),
    )
    refuse_conflicts(config)
    config = replace(config, data=_data(config, typed_keys))
    if config.on_ray:
        require_extra("ray", "sampler", "ray")
    _warn_of_unused_keys(config, typed_keys)
    return config


def parse_env(env: EnvConfig, may_be_unnamed: bool = True) -> EnvConfig:
    if env.get("id", "") is None and not may_be_unnamed:
        raise SettingError("env.id", "is not set. Add env.id=NAME.")
    at_default = [name for name, value in env.to_dict().items() if OPTIONAL_ARGUMENTS.get(f"env.{name}", ...) == value]
    own = ("wrappers", "max_action_change")
    env = env.without_leftovers(at_default).checked(undecided={"env.id": None}, unchecked=own)
    if (most := env.max_action_change) is not None:
        most = check("env.max_action_change", thawed(most), Positive | Sequence[Positive | None])
        env = env.updated(max_action_change=most)
    wrappers = [wrapper.checked(wrapper.first_parameter).updated(_partial_=True) for wrapper in env.wrappers]
    return env.updated(wrappers=wrappers)


def opponent_name(name: str) -> str:
    """A built-in opponent's name, or a folder's path that holds wherever the run goes on."""
    return name.lower() if name.lower() in ("self", *OPPONENTS) else _full_path(name)


def _full_path(name: str) -> str:
    return str(Path(name).expanduser().absolute())


def _sampler(sampler: SamplerSettings, typed_keys: Collection[str]) -> SamplerSettings:
    hook, workers = sampler.hook.checked(("steps_per_collect",)), sampler.num_workers or 0
    if not hasattr(hook.cls, "next_collect"):
        raise SettingError("sampler.hook._target_", f"{hook.target} has no next_collect method.")
    if "sampler.steps_per_collect" in typed_keys and "steps_per_collect" not in parameters_of(hook.cls)[0]:
        raise SettingError("sampler.steps_per_collect", f"is unused, since {hook.target} does not take it.")
    if sampler.mode == "inline" and workers:
        raise SettingError(
            "sampler.num_workers", "is unused with sampler=inline. Add sampler=processes or sampler=threads."
        )
    if sampler.mode == "ray" and workers > sampler.num_envs:
        raise SettingError("sampler.num_workers", f"each actor needs an env. Add sampler.num_envs={workers}, or more.")
    return replace(sampler, hook=hook)


def _agent(config: Config, typed_keys: Collection[str], undecided: Mapping[str, Any]) -> Component:
    agent = config.agent
    agent = agent.updated(**agent.cls.derived_settings(agent.arguments, bool(config.buffer.get("min_priority"))))
    built_in = {field.name for kind in BUILT_IN_AGENTS.values() for field in fields(kind)}
    agent = agent.without_leftovers(built_in, typed_keys)
    base = next((kind for kind in agent.cls.__mro__[1:] if kind in BUILT_IN_AGENTS.values()), None)
    if base and "agent" not in typed_keys:
        needed = {name for name, p in parameters_of(agent.cls)[0].items() if p.default is p.empty}
        if needed & {field.name for field in fields(base)} - {*agent.arguments, *_SPACES, "network"}:
            option = base.__name__.lower()
            raise SettingError("agent", f"{agent.name} needs the settings of {base.__name__}. Add agent={option}.")
    return agent.checked((*_SPACES, "network"), undecided)


def _network(network: NetworkConfig, typed_keys: Collection[str], undecided: Mapping[str, Any]) -> NetworkConfig:
    if network.is_built_in:
        network = network.updated(memory=check("network.memory", network.get("memory"), Literal["gru"] | None))
        network = network.updated(history=_history(network.get("history")))
    elif network.get("history") not in (None, AUTO) and "history" not in parameters_of(network.cls)[0]:
        raise SettingError("network.history", "does not work with a network of your own. Use network.memory=gru.")
    is_encoder = is_subclass(network.cls, Encoder)
    if network.get("activation") == AUTO and not is_encoder:
        # Only an Encoder is known to take an activation by its name.
        network = network.updated(activation=None)
    kept = network.without_leftovers(list(parameters_of(Encoder)[0])[1:], typed_keys)
    lost = [f"network.{k}" for k, value in network.arguments.items() if value is not None and k not in kept.arguments]
    # The author of a subclass that takes **kwargs expects every setting of Encoder to reach it.
    if lost and is_encoder and parameters_of(network.cls)[1]:
        log.warning("%s is ignored: %s has no such argument.", ", ".join(lost), network.name)
    return kept.updated(**kept.for_constructor.checked(network.first_parameter, undecided).arguments)


def _history(value: Any) -> Any:
    """`auto`, null, or [actions, changes], for which one number stands twice."""
    if value in (None, AUTO, 0):
        return value or None
    counts = value if isinstance(value, tuple) else (value, value)
    if len(counts) != 2 or not counts[0]:
        raise SettingError("network.history", "must be auto, null, a number of steps, or a pair such as [4,0].")
    return [check("network.history", count, Annotated[int, Range(0, _LONGEST_HISTORY)]) for count in counts]


def _optimizer(optimizer: Component) -> Component:
    if not is_subclass(optimizer.cls, torch.optim.Optimizer):
        raise SettingError("optimizer._target_", "must be a subclass of torch.optim.Optimizer.")
    if "lr" in optimizer.arguments:
        raise SettingError("optimizer.lr", "is not a setting. The learning rate is agent.lr.")
    own = {k: check(f"optimizer.{k}", optimizer.get(k, f.default), f.type) for k, f in OPTIMIZER_KEYS.items()}
    options = torch_options(optimizer).checked((*optimizer.first_parameter, "lr"))
    return optimizer.updated(**options.arguments, **own)


def torch_options(optimizer: Component) -> Component:
    """Only what goes to the `torch.optim` class. A key that is null keeps its default."""
    return optimizer.without(*OPTIMIZER_KEYS, *(name for name, value in optimizer.arguments.items() if value is None))


def _logger(logger: Component) -> Component:
    logger = logger.checked(("run_dir", "start_step"))
    if not hasattr(logger.cls, "log"):
        raise SettingError(f"{logger.key}._target_", f"{logger.target} is not a class with a log method.")
    if logger.is_built_in and hasattr(logger.cls, "extra"):
        require_extra(logger.cls.extra, "logger", logger.cls.extra)
    return logger


def _buffer(config: Config, undecided: Mapping[str, Any]) -> BufferConfig:
    buffer = config.buffer
    is_rollout = getattr(buffer.cls, "is_on_policy", False)
    if config.agent.cls.is_on_policy != is_rollout:
        use = "learns from replay. Use buffer=per, uniform or lap" if is_rollout else "uses no replay. Leave buffer out"
        raise SettingError("buffer", f"this agent {use}.")
    for name in ("learning_starts", "updates_per_step"):
        value = getattr(config.trainer, name)
        if (value is None) != is_rollout or (value == AUTO and f"trainer.{name}" not in undecided):
            unused = "is a replay setting. PPO has sampler.steps_per_collect and buffer.epochs."
            needed = f"must be a number for {config.agent.name}, which learns from replay."
            raise SettingError(f"trainer.{name}", unused if is_rollout else needed)
    if (per := buffer.get("per")) is not None and not (isinstance(per, Mapping) and "_target_" in per):
        raise SettingError("buffer.per", "is unused with this buffer, or is not a section. Use buffer=per.")
    if "priority" in buffer.arguments:
        buffer = buffer.updated(priority=_priority_rule(buffer))
    if buffer.hindsight not in (None, undecided.get("buffer.hindsight")):
        buffer = buffer.updated(hindsight=check("buffer.hindsight", buffer.hindsight, Fraction | None) or None)
    supplied = (*_SPACES, "seed", "num_envs", "gamma", "frame_stack")
    return buffer.updated(**buffer.for_constructor.checked(supplied, undecided).arguments)


def _priority_rule(buffer: BufferConfig) -> Component | None:
    if buffer.get("priority") in (None, {"_target_": None}):
        return None
    rule = Component.from_dict("buffer.priority", buffer.get("priority"))
    # A function is the rule itself, with any settings as its keywords.
    rule = rule if isinstance(rule.cls, type) else rule.updated(_partial_=True)
    if buffer.get("per") is None:
        raise SettingError("buffer.priority", "is unused with this buffer. Add buffer=per.")
    return rule


def _data(config: Config, typed_keys: Collection[str]) -> DataSettings:
    """With the source's full path, its hash, and the number of updates filled in."""
    data, agent, name = config.data, config.agent.cls, config.agent.name
    path = None if data.source is None else locate_source(data.source)
    for key in (key for key in TABLE_KEYS if getattr(data, key) is not None and not is_table(path or "")):
        raise SettingError(f"data.{key}", "is unused unless data.source is a .csv or .parquet file, or a glob of them.")
    if path is None:
        unused = {"updates": data.updates, "share": data.share is not None, "clip_actions": data.clip_actions}
        for key in filter(unused.get, unused):
            raise SettingError(f"data.{key}", "is unused without data.source.")
        if agent.suits_offline:
            raise SettingError(
                "data.source",
                f"{name} learns from a data set. Add data.source=FILE.csv, .parquet or .npz, or a Minari id.",
            )
        if config.is_offline:
            raise SettingError(
                "trainer.total_steps", "must be at least 1, unless there is a data.source to learn from."
            )
        return data
    if not config.is_offline and not (config.has_env and agent.learns_from_rewards):
        reason = f"{name} would only copy itself" if config.has_env else "no env is named"
        raise SettingError("trainer.total_steps", f"must be 0, since {reason}. data.updates is the run's length.")
    if config.is_offline and data.updates == 0:
        raise SettingError("data.updates", "must be at least 1, since trainer.total_steps is 0.")
    if config.is_offline and not agent.suits_offline:
        if "agent" not in typed_keys and not config.has_env:
            raise SettingError("agent", "with no env, name one that learns from data alone: agent=iql, or agent=bc.")
        log.warning(
            "With no env steps, %s may come to trust actions that the data never shows. agent=iql does not.", name
        )
    found = hash_of_source(path)
    if data.hash not in (None, found):
        raise SettingError(
            "data.source", f"{path} has changed since this run began. Put the old data back, or start a new run."
        )
    updates: int | None = _OFFLINE_UPDATES if config.is_offline or agent.suits_offline else 0
    if config.is_offline and config.budget.rule == "time":
        updates = None
    return replace(data, source=str(path), hash=found, updates=updates if data.updates is None else data.updates)


def _warn_of_unused_keys(config: Config, typed_keys: Collection[str]) -> None:
    """These are not refused, since a sweep that turns a feature on and off passes its keys to every job."""
    idle = config.agent.cls.idle_keys(config.agent.arguments)
    if config.optimizer.name not in ("Adam", "AdamW"):
        idle["agent.adam_epsilon"] = "with this optimizer"
    if not config.uses_gpu:
        idle |= dict.fromkeys(DEVICE_KEYS[1:], "on the CPU")
    if not config.can_overlap:
        idle["trainer.overlap"] = "for an on-policy agent, on Ray or offline"
    for key, when in idle.items():
        if key in typed_keys:
            log.warning("%s has no effect %s.", key, when)
