"""A run's config as typed, frozen values. Reading one imports neither torch nor the user's components."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from rltrain.config.components import Component, check_names, frozen, is_subclass, thawed
from rltrain.specs.limits import Limit, limits_in, section_of
from rltrain.utils.budget import Budget
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.settings import (
    Count,
    EnvCount,
    Episodes,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Range,
    Repeats,
    WorkerCount,
    check,
)
from rltrain.utils.trees import descend

AUTO: Any = "auto"
"""In a requested config, this may stand for any of the agent's `auto_keys`. Fields are typed as they are once resolved."""
REMOVED: Any = object()
"""As a value for `Config.updated`, it takes an argument away, so that the class's own default applies."""
EXPLORATION_KEYS = ("epsilon", "exploration_noise")
"""The agent's hyperparameters that `sampler.exploration_spread` applies to."""
DEVICE_KEYS = ("device", "trainer.tf32", "trainer.replay_on")
BUDGET_KEYS: dict[str, Any] = {
    "trainer.learning_starts": AUTO,
    "trainer.updates_per_step": AUTO,
    "trainer.compile": AUTO,
    "buffer.capacity": AUTO,
    "buffer.per.n_opts_final": None,
}
"""The keys that follow from the budget where they have these values. A new budget derives them again."""
OPTIONAL_ARGUMENTS: dict[str, Any] = {
    "env.eval_kwargs": {},
    "env.index_kwarg": None,
    "env.drop_keys": [],
    "env.score": "inner",
    "env.max_action_change": None,
}
"""A user's own env builder need not take these arguments while they have these values."""

TABLE_KEYS = ("observations", "actions", "reward", "time", "episode", "terminal", "missing")
"""The keys of the `data` section that say how to read a table."""

_MAY_BE_AUTO = ("trainer.learning_starts", "trainer.updates_per_step")
_LABELS = ("tag", "tags")

S = TypeVar("S")


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    """Lengths and periods are in env steps, summed over envs. With `total_steps` at 0, they are in updates."""

    _target_: str
    total_steps: Annotated[int, Range(0, 1e12)] | Literal["auto"] | None
    max_time: Any = None
    """Text such as `30m`, or null. `Budget` reads it."""
    schedule_steps: Count | None
    schedule_ends: str | None = None
    learning_starts: Natural | None
    updates_per_step: Annotated[float, Range(0, 10_000, excludes_low=True)] | None
    batch_size: Annotated[int, Range(1, 1e7)]
    eval_every: Count | None
    eval_episodes: Episodes
    eval_envs: Annotated[int, Range(0, 100_000)]
    eval_max_steps: Count | None
    eval_stochastic: bool
    eval_video: bool
    verdict_steps: Count | None
    opponent: str
    eval_opponent: str
    timeout_reward: Annotated[float, Range(-1e30, 0)]
    stop_at_return: float | None
    log_every: Count
    checkpoint_every: Count | Literal["auto"]
    init_from: str | None
    threads: Annotated[int, Range(1, 1024)]
    compile: bool | Literal["auto", "eager"]
    bf16: bool
    tf32: bool
    overlap: bool | Literal["auto"]
    replay_on: Literal["auto", "device", "host"]

    @property
    def has_eval_envs(self) -> bool:
        """Whether evaluation has envs of its own. If not, it borrows those of training, or is off."""
        return bool(self.eval_envs and self.eval_episodes)

    def replay_updates_by(self, env_steps: int, learning_starts: int | None = None) -> int:
        starts = self.learning_starts or 0 if learning_starts is None else learning_starts
        # Without the 1e-9, a product that float arithmetic puts just below a whole number would lose an update.
        return int(max(0, env_steps - starts) * (self.updates_per_step or 0) + 1e-9)


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    constructor: Component
    """The section's `_target_`, with the keys that only a user's own sampler has."""
    mode: Literal["inline", "threads", "processes", "ray"]
    num_envs: EnvCount
    steps_per_collect: Count
    num_workers: WorkerCount | None
    env_timeout_seconds: Positive | None
    max_restarts: Natural
    max_fault_rate: Fraction
    hook: Component


@dataclass(frozen=True, kw_only=True)
class RaySettings(SamplerSettings):
    address: str | None
    cpus_per_actor: NonNegative
    weights_every_updates: Count
    rounds_ahead: Repeats
    exploration_spread: NonNegative


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    _target_: str
    source: str | None
    updates: Natural | None
    share: Fraction | None
    clip_actions: bool
    observations: Sequence[str | int] | str | int | None = None
    actions: Sequence[str | int] | str | int | None = None
    reward: str | int | None = None
    time: str | int | None = None
    episode: str | int | None = None
    terminal: str | int | None = None
    missing: Sequence[float | str] | float | str | None = None
    """These seven are for a table. A tag's name may be a number, and a single item needs no brackets."""
    hash: str | None = None
    """Of the source's files. Parsing fills it in, and from then on the run takes no other data."""


def _argument(name: str, default: Any = None) -> Any:
    """An attribute for a component's argument that rltrain reads too. A user's own class may lack it."""
    return property(lambda component: component.get(name, default))


class EnvConfig(Component):
    id: str | None = _argument("id")
    frame_stack: int = _argument("frame_stack", 1)
    max_episode_steps: int | None = _argument("max_episode_steps")
    action_bounds: Sequence[float] | None = _argument("action_bounds")
    drop_keys: Sequence[str] = _argument("drop_keys", ())
    max_action_change: float | Sequence[float | None] | None = _argument("max_action_change")

    @property
    def for_constructor(self) -> Component:
        """Without `max_action_change`, which the policy keeps itself."""
        return self.without("max_action_change")

    @property
    def wrappers(self) -> list[Component]:
        """The config may give one wrapper or a list, and each by its name alone."""
        given = self.get("wrappers") or ()
        listed = given if isinstance(given, tuple) else (given,)
        nodes = ({"_target_": wrapper} if isinstance(wrapper, str) else wrapper for wrapper in listed)
        return [Component.from_dict(f"env.wrappers.{position}", node) for position, node in enumerate(nodes)]


class BufferConfig(Component):
    hindsight: float | None = _argument("hindsight")
    """The share of each batch whose goals are relabelled."""

    @property
    def for_constructor(self) -> Component:
        """Without `hindsight`, which rltrain applies itself, and without `priority` unless there is a rule."""
        return self.without("hindsight", *(() if self.get("priority") else ("priority",)))


class NetworkConfig(Component):
    @property
    def has_memory(self) -> bool:
        return bool(self.get("memory") == "gru")

    @property
    def history(self) -> Sequence[int] | None:
        """How many past actions, and how many past changes in the observation, are inputs."""
        return value if self.is_built_in and (value := self.get("history")) != AUTO else None

    @property
    def for_constructor(self) -> Component:
        """Without rltrain's own `memory` and `history`. Other values are for a user's class that has such an argument."""
        own = ["memory"] if self.get("memory") in (None, "gru") else []
        return self.without(*own, *(["history"] if self.is_built_in or self.get("history") in (None, AUTO) else []))


@dataclass(frozen=True, kw_only=True)
class Config:
    """`parse` gives a requested config, which may hold `auto`. `resolve` gives one in which every value is decided."""

    seed: int
    device: str
    env: EnvConfig
    sampler: SamplerSettings
    data: DataSettings
    limits: tuple[Limit, ...]
    agent: Component
    network: NetworkConfig
    optimizer: Component
    normalizer: Component
    buffer: BufferConfig
    trainer: TrainerSettings
    loggers: tuple[Component, ...]
    labels: Mapping[str, Any]
    """`tag` and `tags`, which are the user's to fill."""
    derived: tuple[str, ...]
    """The keys that were requested as `auto`, and whose values rltrain chose."""

    def __post_init__(self) -> None:
        if self.budget.rule == "fixed" and self.trainer.total_steps is None:
            raise SettingError("trainer.total_steps", "must be a number or auto, unless trainer.max_time is set.")

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> Self:
        """Checks the fixed sections. A component's arguments are left to `parse`, since that imports its class."""
        _check_sections(raw)
        return cls(
            seed=check("seed", raw["seed"], Natural),
            device=_device(raw["device"]),
            env=EnvConfig.from_dict("env", raw["env"]),
            sampler=_sampler(raw["sampler"]),
            data=_named_section(DataSettings, "data", raw["data"]),
            limits=tuple(limits_in(raw["limits"])),
            agent=Component.from_dict("agent", raw["agent"]),
            network=NetworkConfig.from_dict("network", raw["network"]),
            optimizer=Component.from_dict("optimizer", raw["optimizer"]),
            normalizer=Component.from_dict("normalizer", raw["normalizer"]),
            buffer=BufferConfig.from_dict("buffer", raw["buffer"]),
            trainer=_named_section(TrainerSettings, "trainer", raw["trainer"]),
            loggers=_loggers(raw["logger"]),
            labels=frozen({name: raw[name] for name in _LABELS if name in raw}),
            derived=tuple(check("derived", raw.get("derived", ()), Sequence[str])),
        )

    def to_dict(self) -> dict[str, Any]:
        """The form that is stored, with every key. It shares nothing with this config."""
        sections = {name: getattr(self, name) for name in SECTIONS if name != "logger"}
        sections |= {name: dict(vars(sections[name])) for name in ("sampler", "data", "trainer")}
        sections["sampler"] = sections["sampler"].pop("constructor").to_dict() | sections["sampler"]
        sections["limits"] = section_of(self.limits)
        named = {logger.key.partition(".")[2]: logger for logger in self.loggers}
        return dict(thawed({**sections, "logger": named.get("", named), **self.labels, "derived": self.derived}))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_dict, (self.to_dict(),)

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with other values at these dotted keys, such as `{"trainer.total_steps": 500}`."""
        raw = self.to_dict()
        for key, value in changes.items():
            *path, name = key.split(".")
            section = descend(raw, tuple(path))
            section[name] = thawed(value)
            if value is REMOVED:
                del section[name]
        return self.from_dict(raw)

    @property
    def has_env(self) -> bool:
        """A user's own builder may take no id."""
        return self.env.get("id", "") is not None

    @property
    def is_offline(self) -> bool:
        return self.trainer.total_steps == 0

    @property
    def budget(self) -> Budget:
        return Budget.of(vars(self.trainer), self.data.updates, self.sampler.num_envs * self.sampler.steps_per_collect)

    @property
    def on_ray(self) -> bool:
        return isinstance(self.sampler, RaySettings)

    @property
    def can_overlap(self) -> bool:
        """An on-policy agent must act with the very weights that it then improves, and Ray's actors have their own lag."""
        return not (self.agent.cls.is_on_policy or self.on_ray or self.is_offline)

    @property
    def uses_gpu(self) -> bool:
        return self.device.startswith("cuda")


SECTIONS = (*(field.name for field in fields(Config) if field.name not in ("loggers", "labels", "derived")), "logger")


def _check_sections(raw: Mapping[str, Any]) -> None:
    for key in raw:
        if key not in (*SECTIONS, *_LABELS, "derived"):
            in_a_file = " If it is a file of yours, begin it with `# @package _global_`."
            hint = in_a_file if isinstance(raw[key], Mapping) else " For a label, use +tag=TEXT."
            raise SettingError(str(key), f"nothing uses this key.{suggest(str(key), SECTIONS) or hint}")
    for key in SECTIONS:
        if key not in raw:
            raise SettingError(key, "is missing. Begin your own config file with `defaults: [config, _self_]`.")


def _named_section(base: type[S], key: str, node: Any) -> S:
    if not is_subclass(kind := Component.from_dict(key, node).cls, base):
        raise SettingError(f"{key}._target_", f"must be a subclass of rltrain.{base.__name__}.")
    return _section(cast(type[S], kind), key, node)


def _sampler(node: Any) -> SamplerSettings:
    given = Component.from_dict("sampler", node)
    kind = RaySettings if str(given.get("mode")).lower() == "ray" else SamplerSettings
    known = given.arguments if given.is_built_in else [field.name for field in fields(kind)]
    settings = {name: value for name, value in thawed(given.arguments).items() if name in known}
    return _section(kind, "sampler", settings | {"constructor": given.without(*known)})


def _section(kind: type[S], key: str, node: Mapping[str, Any]) -> S:
    check_names(key, f"the {key} section", kind, values := dict(node))
    for field in fields(kind):  # type: ignore[arg-type]
        full_key, value = f"{key}.{field.name}", values.get(field.name, field.default)
        if field.type is Component:
            values[field.name] = value if isinstance(value, Component) else Component.from_dict(full_key, value)
        elif not (value == AUTO and full_key in _MAY_BE_AUTO):
            values[field.name] = check(full_key, value, field.type)
    return kind(**values)


def _device(device: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name := str(device).lower()):
        raise SettingError("device", f"must be auto, cpu, cuda or cuda:N, not {device!r}.")
    return name


def _loggers(section: Any) -> tuple[Component, ...]:
    """The section is one logger's node, or has a node under the name of each of several."""
    if isinstance(section, Mapping) and section and "_target_" not in section:
        return tuple(Component.from_dict(f"logger.{name}", node) for name, node in section.items())
    return (Component.from_dict("logger", section),)
