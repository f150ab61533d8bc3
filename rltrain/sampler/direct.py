"""Collects rounds of steps. A hook decides how long each round is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from rltrain.sampler.core import DirectSamplerCore
from rltrain.utils.errors import RltrainError
from rltrain.utils.settings import Count, check
from rltrain.utils.trees import Array, Tree

BatchPolicy: TypeAlias = Callable[[Tree, Array | None], Array]
"""From every env's observation and mask to an action for each, in the agents' form of `specs/actions.py`."""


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


class DirectSampler:
    def __init__(self, core: DirectSamplerCore, hook: DirectSamplerHook | None = None) -> None:
        self.core = core
        self.hook = hook or StepsHook()
        self._hook_at_first = self._describe_hook()
        self._in_round = False
        self._steps_left = 0
        self._episode_goals: list[int] = []

    @classmethod
    def from_settings(cls, env: Any, hook: DirectSamplerHook | None, mode: str, num_envs: int, **options: Any) -> Self:
        """The `sampler` section's `_target_`. `options` are those of `DirectSamplerCore.build`."""
        # The hook has been given this setting, and the core does not take it.
        options.pop("steps_per_collect", None)
        return cls(DirectSamplerCore.build(env, mode, num_envs, **options), hook)

    def collect(self, policy: BatchPolicy, pause: Callable[[], bool] | None = None) -> bool:
        """Collects a round into `core.buffers_mut()`, until the hook says stop.

        `pause` is asked before each step. If it says yes, this returns false, and the next call carries
        on with the same round.
        """
        core = self.core
        if not core.is_started:
            core.reset_all_envs()
        if not self._in_round:
            core.block.clear()
            self._in_round = True
        out = core.out
        masks = out.masks if core.has_masks else None
        while self._steps_left or (self._episode_goals and self._lacks_episodes()) or self._asks_for_more():
            if pause and pause():
                return False
            core.step(policy(out.obs, masks))
            if self._steps_left:
                self._steps_left -= 1
        self._in_round = False
        return True

    def end_round(self) -> None:
        """Gives up the rest of a paused round."""
        self._in_round, self._steps_left, self._episode_goals = False, 0, []

    def state_dict(self) -> dict[str, Any]:
        return {
            "core": self.core.state_dict(),
            "round": [self._in_round, self._steps_left, self._episode_goals],
            "hook": self.hook.state_dict() if hasattr(self.hook, "state_dict") else None,
            "hook_has_changed": self._describe_hook() != self._hook_at_first,
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns the reasons, if any, why collection will not go on exactly as it would have."""
        self._in_round, self._steps_left, self._episode_goals = state["round"]
        reasons = self.core.load_state_dict(state["core"])
        if hasattr(self.hook, "load_state_dict"):
            self.hook.load_state_dict(state["hook"])
        elif state["hook_has_changed"]:
            reasons.append("the hook keeps state, but has no state_dict and load_state_dict")
        return reasons

    def _describe_hook(self) -> str:
        return repr(getattr(self.hook, "__dict__", None))

    def _lacks_episodes(self) -> bool:
        if (self.core.episodes.completed >= self._episode_goals).all():
            self._episode_goals = []
        return bool(self._episode_goals)

    def _asks_for_more(self) -> bool:
        if (request := self.hook.next_collect(self.core)) is None:
            return False
        if not isinstance(request, Collect):
            raise RltrainError(f"A hook's next_collect must return rltrain.Collect or None, not {request!r}.")
        self._steps_left = request.steps or 0
        if request.episodes:
            self._episode_goals = (self.core.episodes.completed + request.episodes).tolist()
        return True
