"""Builds a model from the three config sections that describe it, for training or from a saved policy."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rltrain.backends.torch_settings import own_torch_settings
from rltrain.config.components import Component, thawed
from rltrain.config.schema import Config, NetworkConfig
from rltrain.learning.agent import Agent
from rltrain.learning.model import Model
from rltrain.learning.team import MemberModel, TeamModel
from rltrain.networks.encoders import LATEST_REVISION
from rltrain.networks.history import History
from rltrain.networks.normalizer import Normalizer
from rltrain.networks.unsaved import refusing_unsaved_weights
from rltrain.specs.action_limit import ActionLimit
from rltrain.specs.limits import Limit
from rltrain.specs.spaces import EnvSpec
from rltrain.specs.team import Team
from rltrain.utils.errors import CheckpointError, SettingError

log = logging.getLogger(__name__)

_RANDOM_FUNCTIONS = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson"),
    *("uniform_", "normal_", "bernoulli_", "random_", "exponential_", "cauchy_", "log_normal_", "geometric_"),
    *("rand_like", "randn_like", "randint_like"),
}
_BASES: dict[str, type] = {"agent": Agent, "network": nn.Module, "normalizer": Normalizer}


def describe_model(config: Config, spec: EnvSpec, has_masks: bool, wrappers: Sequence[str] = ()) -> dict[str, Any]:
    """`wrappers` are those found on the live env. The env's kwargs are left out, since they may hold paths."""
    env, steps = config.env, [wrapper.target for wrapper in config.env.wrappers]
    if env.target.endswith("AtariEnvs"):
        steps.append("Atari's preprocessing")
    else:
        named = {re.split("[.:]", step)[-1] for step in steps} | ({"FilterObservation"} if env.drop_keys else set())
        steps = [name for name in wrappers if name not in named] + steps
    sections = {name: getattr(config, name).to_dict() for name in _BASES}
    preprocessing = {"id": env.id, "wrappers": steps, "frame_stack": env.frame_stack}
    preprocessing["max_action_change"] = thawed(env.max_action_change)
    layout = {"spec": spec.to_json(), "spec_hash": spec.hash, "has_masks": has_masks}
    layout["limits"] = [dataclasses.asdict(limit) for limit in config.limits]
    return {"config": sections, "env": preprocessing, "network_revision": LATEST_REVISION, **layout}


def describe_built(config: Config, model: Model, wrappers: Sequence[str] = ()) -> dict[str, Any]:
    """What `build_model` needs in order to build this model again, without its weights."""
    return describe_model(config, model.spec, model.has_masks, wrappers) | {"network_revision": model.revision}


def build_model(
    description: dict[str, Any], spec: EnvSpec, device: torch.device, saved: dict[str, Any] | None = None
) -> Model:
    """`saved` is a policy whose weights will be loaded into it, and so decides the revision of its networks."""
    sections, origin = description["config"], saved or description
    for name, base in _BASES.items():
        _check_classes(name, sections[name], base)
    encoder = NetworkConfig.from_dict("network", sections["network"])
    agent, normalizer = (Component.from_dict(name, sections[name]).factory() for name in ("agent", "normalizer"))
    network, revision = encoder.for_constructor.factory(), origin["network_revision"]
    if "weights" not in origin and revision > 1:
        network = refusing_unsaved_weights(network)
    history, has_masks, most = history_of(description, spec), description["has_masks"], action_change_of(description)
    limit = ActionLimit(spec.actions, most) if most is not None else None

    def build_agent(**supplied: Any) -> Agent:
        built: Agent = agent(**supplied)
        built.limits, built.team = limits_of(description), Team(spec) if spec.is_team else None
        return built

    return (TeamModel if spec.is_team else Model)(
        spec, has_masks, build_agent, network, normalizer(), device, encoder.has_memory, revision, history, limit
    )


def limits_of(description: dict[str, Any]) -> tuple[Limit, ...]:
    return tuple(Limit(**fields) for fields in description.get("limits", ()))


def action_change_of(description: dict[str, Any]) -> Any:
    """The `env.max_action_change` that the policy was trained with."""
    return description["env"].get("max_action_change")


def history_of(description: dict[str, Any], spec: EnvSpec) -> History | None:
    """Under `env.max_action_change` the previous action is part of the state, so with no memory it is an input."""
    network = NetworkConfig.from_dict("network", description["config"]["network"])
    counts = network.history or ((1, 0) if action_change_of(description) and not network.has_memory else None)
    return History(spec, *counts) if counts else None


def restore_model(policy: dict[str, Any]) -> Model:
    with isolated(), _PrivateGenerator():
        model = build_model(policy, EnvSpec.from_json(policy["spec"]), torch.device("cpu"))
        load_weights(model, policy)
        if isinstance(model, TeamModel) and (name := policy.get("agent")) is not None:
            model = MemberModel(model, name, name in policy["masked_agents"])
    return model


def agents_of(policy: dict[str, Any]) -> list[str]:
    """The names of a team's agents. Any other policy has none."""
    spec = EnvSpec.from_json(policy["spec"])
    return list(Team(spec).members) if spec.is_team else []


def policy_of_agent(policy: dict[str, Any], agent: object, key: str) -> dict[str, Any]:
    """One agent's part of a team's policy, as an ordinary policy. `key` is the option that named the agent."""
    if (name := str(agent)) not in (names := agents_of(policy)):
        raise SettingError(key, f"must be one of {', '.join(names)}, not {name}." if names else "is only for a team.")
    return policy | {"agent": name}


def load_weights(model: Model, policy: dict[str, Any]) -> bool:
    """Returns whether the layers were saved in the order that they have now."""
    try:
        return model.load(policy["weights"])
    except ValueError as error:
        raise CheckpointError(f"The saved weights do not fit this agent and network: {error}.") from None


def with_names(policy: dict[str, Any]) -> dict[str, Any]:
    """Gives flat weights the names of their own model's layers, so that another model can check their shapes."""
    if policy["has_names"]:
        return policy
    try:
        return policy | {"weights": restore_model(policy).arrays(optimizers=False)}
    except SettingError as error:
        log.warning("Only the number of saved weights can be checked, since their network cannot be built: %s", error)
        return policy


def check_layout(saved: EnvSpec, spec: EnvSpec, subject: str) -> None:
    if saved.hash != spec.hash:
        raise CheckpointError(f"The env's spec_hash has changed. {subject} {saved}, but the env now {spec}.")


def _check_classes(key: str, value: Any, base: type) -> None:
    """A policy file names these classes, so it must not be able to call just any function."""
    if isinstance(value, dict) and "_target_" in value:
        target = Component.from_dict(key, value).cls
        if not (isinstance(target, type) and issubclass(target, base)):
            raise SettingError(f"{key}._target_", f"must be a subclass of {base.__module__}.{base.__name__}.")
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for name, item in items:
            _check_classes(f"{key}.{name}", item, nn.Module)
    elif isinstance(value, str) and "${" in value:
        raise SettingError(key, "must not hold '${', which Hydra would run when the policy is loaded.")


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Admits one thread at a time, and suspends the caller's autocast, gradient mode, default device and dtype.

    Threads must take turns because actors reuse their buffers, and tracing uses process-wide state.
    """
    with own_torch_settings():
        # The contexts below take as long as a small network does, so they are entered only when needed.
        if not torch.is_autocast_enabled("cpu") and torch.empty(0).is_cpu:
            yield
            return
        with torch.autocast("cpu", enabled=False), torch.device("cpu"):
            yield


class _PrivateGenerator(TorchFunctionMode):
    """Gives this thread's random draws a generator of their own.

    `torch.random.fork_rng` would not do: it also rewinds what other threads draw in the meantime.
    """

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_random = "generator" in kwargs or getattr(func, "__name__", None) in _RANDOM_FUNCTIONS
        if is_random and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)
