"""Where an evaluation episode is cut, if it does not end by itself."""

from collections.abc import Callable
from typing import TypeVar

from rltrain.config.schema import Config
from rltrain.sampler.core import DirectSamplerCore
from rltrain.utils.errors import RltrainError

T = TypeVar("T")

_PATIENCE = 120_000
"""Many envs truncate themselves and declare no limit. This allows for a year of five-minute steps."""
ENDLESS_STEPS = 10_000
"""Where an episode outlasts `_PATIENCE`, this many steps of each are scored, so that evaluations stay affordable."""


class _EndlessError(RltrainError):
    pass


class StepLimit:
    def __init__(self, steps: int | None) -> None:
        """`None` plays whole episodes."""
        self.steps = steps

    def longest(self, core: DirectSamplerCore) -> int:
        return self.steps or max(core.traits.time_limit or 0, _PATIENCE)

    def cut(self, core: DirectSamplerCore) -> None:
        """Call after each step, within `retrying`."""
        ledger, longest = core.episodes, self.longest(core)
        if ledger.steps >= longest and ledger.steps - min(ledger.started_at) >= longest:
            if self.steps is None:
                raise _EndlessError
            core.before_reset()
            core.cut_episodes(longest)

    def retrying(self, play: Callable[[], T]) -> T:
        """If an episode turns out to be endless, `play` starts over with a fixed limit, which then stays."""
        try:
            return play()
        except _EndlessError:
            self.steps = ENDLESS_STEPS
            return play()


def configured_steps(config: Config) -> int | None:
    """The argument of `StepLimit`. A `BatchEngine` has no `TimeLimit` wrapper to show its `env.max_episode_steps`."""
    declared = config.env.max_episode_steps or 0
    return config.trainer.eval_max_steps or (declared if declared > _PATIENCE else None)


def longest_episode(config: Config, core: DirectSamplerCore) -> int:
    return StepLimit(configured_steps(config)).longest(core)
