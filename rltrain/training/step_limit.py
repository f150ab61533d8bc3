"""Where an evaluation episode is cut, if it does not end by itself."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from rltrain.sampler.core import DirectSamplerCore
from rltrain.utils.errors import RltrainError

log = logging.getLogger(__name__)

T = TypeVar("T")

_PATIENCE = 120_000
"""Many envs truncate by themselves and declare no time limit. This allows for a year of five-minute steps."""
ENDLESS_STEPS = 10_000
"""Once an episode has outlasted `_PATIENCE`, only this many steps of each are scored, to keep evaluations affordable."""
_SECONDS_TO_WARN = 30.0


class _LongEpisodeError(RltrainError):
    pass


class StepLimit:
    def __init__(self, eval_max_steps: int | None, max_episode_steps: int | None = None) -> None:
        # A `BatchEngine` has no `TimeLimit` wrapper, so its limit shows only in the config.
        self.steps, self._declared = eval_max_steps, max_episode_steps or 0
        self._patience, self._waiting_since, self._has_warned = _PATIENCE, 0.0, False

    def longest(self, core: DirectSamplerCore) -> int:
        return self.steps or max(core.traits.time_limit or 0, self._declared, self._patience)

    def assume_endless(self) -> None:
        self.steps = self.steps or ENDLESS_STEPS

    def cut(self, core: DirectSamplerCore) -> None:
        """Call after each step, within `retrying`."""
        episodes = core.episodes
        if not (self.steps or self._declared or core.traits.time_limit or self._has_warned or episodes.finished):
            self._warn_if_slow(episodes.steps - min(episodes.started_at))
        if episodes.steps >= (longest := self.longest(core)) and episodes.steps - min(episodes.started_at) >= longest:
            if self.steps is None:
                raise _LongEpisodeError
            core.before_reset()
            core.cut_episodes(longest)

    def retrying(self, play: Callable[[], T], play_one_env: Callable[[], object] | None = None) -> T:
        """If an episode turns out to be endless, `play` starts over with a fixed limit, which then stays.

        A long episode is first followed to its end with `play_one_env`, so that not every env pays for finding out.
        """
        try:
            if play_one_env:
                self._patience = ENDLESS_STEPS
                try:
                    return play()
                except _LongEpisodeError:
                    self._patience = _PATIENCE
                    play_one_env()
            return play()
        except _LongEpisodeError:
            self.assume_endless()
            return play()
        finally:
            self._patience = _PATIENCE

    def _warn_if_slow(self, length: int) -> None:
        if length == 1:
            self._waiting_since = time.monotonic()
        elif length and (waited := time.monotonic() - self._waiting_since) >= _SECONDS_TO_WARN:
            self._has_warned = True
            log.warning(
                "An evaluation episode has run for %s steps in %.0f s, and the env declares no time limit. It may take "
                "%s steps to count as endless. If it never ends, stop and set trainer.eval_max_steps.",
                f"{length:,}", waited, f"{_PATIENCE:,}",
            )  # fmt: skip
