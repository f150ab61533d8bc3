"""What the loop asks of its source of experience, which is a sampler in this process or Ray's actors."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from rltrain.sampler.episodes import Episode
from rltrain.specs.info import InfoTotals
from rltrain.specs.trajectory import TrajectoryBlock


class CollectionPlan(Protocol):
    @property
    def updates(self) -> int: ...

    @property
    def last_step(self) -> float:
        """A round is cut short here."""

    def exploration(self) -> dict[str, float] | None:
        """The agent's hyperparameters now, or `None` while actions are to be random."""


@dataclass
class CollectionStats:
    """What has happened since the last drain."""

    episodes: list[Episode] = field(default_factory=list)
    info: InfoTotals = field(default_factory=InfoTotals)
    scalars: dict[str, float] = field(default_factory=dict)


class ExperienceSource:
    """As it stands it has no envs, and is the source of an offline run."""

    env_steps = 0
    block: TrajectoryBlock
    """The last round."""

    def collect(self, plan: CollectionPlan, pause: Callable[[], bool]) -> bool:
        """Fills `block`. If it is paused first, it returns false, and the next call goes on."""
        return False

    def publish(self) -> None:
        """Called before each round's updates."""

    def drain(self) -> CollectionStats:
        return CollectionStats()

    def counts(self) -> Counter[str]:
        """The run's `episodes`, `env_restarts` and `engine_faults` so far."""
        return Counter()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns the reasons, if any, why it will not go on exactly as it would have."""
        return []
