"""Hooks decide how much the sampler collects."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from rltrain.sampler.core import DirectSamplerCore
from rltrain.utils.settings import Count, check


@dataclass(frozen=True)
class Collect:
    """Collect this many steps, or whole episodes, in each env; then ask the hook again."""

    steps: int | None = None
    episodes: int | None = None

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.episodes is None):
            raise ValueError("Collect takes either steps or episodes.")
        name = "steps" if self.episodes is None else "episodes"
        object.__setattr__(self, name, check(name, getattr(self, name), Count))


class DirectSamplerHook(ABC):
    """A hook that keeps state should also have `state_dict()` and `load_state_dict(state)`."""

    @abstractmethod
    def next_collect(self, core: DirectSamplerCore) -> Collect | None:
        """What to collect next, or `None` to end this round."""


class StepsHook(DirectSamplerHook):
    """Training's default: the same number of steps in every round."""

    def __init__(self, steps_per_collect: int = 1) -> None:
        self._request = Collect(steps=steps_per_collect)

    def next_collect(self, core: DirectSamplerCore) -> Collect | None:
        return None if core.block.length else self._request
