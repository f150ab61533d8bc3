"""What every agent is: settings, an initial state, and pure functions to act and to update."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias

from torch import Tensor

from rltrain.networks.encoders import EncoderFactory
from rltrain.networks.noise import Noise
from rltrain.specs.actions import ActionKind, ActionLayout
from rltrain.specs.limits import Limit
from rltrain.specs.spaces import EnvSpec, Space
from rltrain.specs.team import Team
from rltrain.utils.settings import Fraction, Positive
from rltrain.utils.trees import Tree

State: TypeAlias = dict[str, Any]
"""Trees of tensors. Entries whose name ends in `optimizer` are left out of a saved policy."""
Hyper: TypeAlias = dict[str, Tensor]
Metrics: TypeAlias = dict[str, Tensor]
Update: TypeAlias = tuple[State, Tensor, Metrics]
"""The new state, each transition's TD error as [B, 1], and scalars to log."""
UpdateFunction: TypeAlias = Callable[[State, Any, Noise, Hyper], Update]


@dataclass(frozen=True)
class LearningRateSchedule:
    """A factor that decays on the clock of `progress`, times a warm-up on the clock of updates."""

    decay: Literal["linear", "cosine"] = "linear"
    warmup_updates: int = 0

    def __call__(self, progress: float, updates: int, final_fraction: float) -> float:
        decayed = progress if self.decay == "linear" else (1 - math.cos(math.pi * progress)) / 2
        factor = 1 - decayed * (1 - final_fraction)
        return factor * (updates + 1) / self.warmup_updates if updates < self.warmup_updates else factor


@dataclass(kw_only=True, eq=False)
class Agent(ABC):
    """`act` and `update` are traced once and replayed. They take and return tensors of fixed shapes, change
    none that they were given, call no `.item()`, and never branch on a tensor's value.
    """

    action_kinds: ClassVar[tuple[ActionKind, ...]]
    is_on_policy: ClassVar[bool] = False
    """An on-policy agent also has `assess`, as PPO does."""
    suits_offline: ClassVar[bool] = False
    """Whether it keeps to the actions that its data shows, and so can learn from a data set alone."""
    learns_from_rewards: ClassVar[bool] = True
    scales_values: ClassVar[bool] = False
    """Whether it keeps running scales of its own. The normaliser's then settle early, so that they do not drift under it."""
    keeps_limits: ClassVar[bool] = False
    """Whether it has `OFFSETS` in its state, and learns a policy for each value of them in `batch.extras`."""
    traced_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that `hyperparameters` passes on unchanged."""
    memory_losses: ClassVar[tuple[str, ...] | None] = None
    """The state's networks whose losses also train a memory. An agent that names none takes no memory."""
    memory_lr_factor: ClassVar[float] = 1.0
    progress_when_extended: ClassVar[float] = 1.0
    """The `progress` at which the schedules stay once a run is extended past their end."""
    auto_keys: ClassVar[tuple[str, ...]] = ()
    """The config keys that may be `auto`, for `auto_settings` to fill in once the env is known."""
    trains_teams: ClassVar[bool] = False
    revision: ClassVar[int] = 1
    """Goes up when the algorithm changes, so that a run saved before then does not claim an exact resume."""

    observation_space: Space
    """As encoders see it: float32, with categories one-hot and images channels first."""
    action_space: Space
    """`Discrete(n)`, or a flat `Box` on which -1 and 1 are the env's bounds. `layout` describes any kind."""
    network: EncoderFactory
    gamma: Fraction
    lr: Positive
    final_lr_fraction: Fraction
    max_grad_norm: Positive | None

    _lr_schedule = LearningRateSchedule()
    chooses_horizon = False
    """A run sets this if `agent.gamma` is `auto`. A gamma that the user typed is the whole objective."""
    limits: tuple[Limit, ...] = field(default=(), init=False)
    """A run sets these before `build`."""
    team: Team | None = field(default=None, init=False)
    """In a team, `observation_space` has one agent from each group, and observations arrive as `Groups`."""
    reads_wild_marks = False
    """`build` sets this if the agent imputes the readings that the normaliser marks as wild."""

    @cached_property
    def layout(self) -> ActionLayout:
        return ActionLayout.of(self.action_space)

    @classmethod
    def derived_settings(cls, settings: Mapping[str, Any], has_priority_floor: bool) -> dict[str, Any]:
        """Values for those of the agent's settings that are null."""
        # LAP's floor under priorities is unbiased only together with a Huber loss (Fujimoto et al. 2020).
        return {"huber": has_priority_floor} if settings.get("huber", False) is None else {}

    @staticmethod
    def auto_settings(spec: EnvSpec, total_steps: int, has_data: bool = False) -> dict[str, Any]:
        """A value for each of `auto_keys`."""
        return {}

    @classmethod
    def idle_keys(cls, settings: Mapping[str, Any]) -> dict[str, str]:
        """The config keys that have no effect under the agent's `settings`, each with the reason."""
        return {}

    def use_lr_schedule(self, schedule: LearningRateSchedule) -> None:
        self._lr_schedule = schedule

    def longest_hold(self) -> int:
        """The most steps of temporally extended exploration, which also applies to the warm-up's random play."""
        return 1

    def novelty_strength(self) -> float:
        """The exploration bonus for a state's first visit while rewards are sparse, in the units of scaled rewards."""
        return 0.0

    def check_self_play(self) -> None:  # noqa: B027
        """Raises `SettingError` if this agent cannot play both seats of a game."""

    @abstractmethod
    def build(self) -> State:
        """Makes the networks, and returns the initial state."""

    def hyperparameters(self, progress: float, updates: int) -> dict[str, float]:
        """The numbers that reach `act` and `update` as tensors, and so can change with no new compile.

        `progress` goes from 0 to 1 over `trainer.schedule_steps`; `updates` is how many are done.
        """
        lr = self.lr * self._lr_schedule(progress, updates, self.final_lr_fraction)
        hyper = {"lr": lr, "max_grad_norm": self.max_grad_norm or 1e30}
        for name in self.traced_settings:
            hyper[name] = getattr(self, name)
        return hyper

    @abstractmethod
    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        """An action for each row: exploring if there is noise, else greedy."""

    @abstractmethod
    def update(self, state: State, batch: Any, noise: Noise, hyper: Hyper) -> Update: ...

    def update_cycle(self) -> Sequence[UpdateFunction]:
        """The updates to take in turn. This is how an agent does some work only every few steps."""
        return [self.update]


def idle_while(settings: Mapping[str, Any], switch: str, position: bool, *names: str) -> dict[str, str]:
    """For `idle_keys`: the settings `names`, if `switch` is in that position."""
    if settings.get(switch) is not position:
        return {}
    return {f"agent.{name}": f"while agent.{switch} is {str(position).lower()}" for name in names}
