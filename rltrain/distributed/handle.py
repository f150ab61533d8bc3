"""The learner's end of one actor: asking it for rounds, and replacing it when it is lost."""

import logging
import math
from collections import deque
from typing import Any

import ray

from rltrain.config.schema import RaySettings
from rltrain.distributed.collector import Collector, Request, Round, SourceBuilder
from rltrain.distributed.worker import last_line
from rltrain.learning.model import Model
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.errors import ActorError
from rltrain.utils.seeding import derive_seed

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 60.0
_MOST_DEATHS_IN_A_ROW = 3


class ActorHandle:
    """A fixed share of the envs, and the actor that steps them at present."""

    def __init__(
        self, number: int, envs: range, build: SourceBuilder, seed: int, settings: RaySettings, model: Model
    ) -> None:
        self.number, self.block = number, TrajectoryBlock(model.spec, len(envs), model.has_masks, envs.start)
        self.actor: Any = None
        self.pending: deque[Any] = deque()
        self.is_new = True
        """This actor has given no round yet."""
        self.replacements = 0
        self._build, self._seed, self._settings = build, seed, settings
        self._weights: Any = None
        self._deaths, self._silence = 0, 0.0

    def __str__(self) -> str:
        return f"Actor {self.number} (envs {self.block.envs[0]} to {self.block.envs[-1]})"

    def ask(self, request: Request, weights: Any, env_steps: int) -> None:
        """`weights` is a reference to the newest, which travels only if this actor lacks them."""
        if self.actor is None:
            # No two actors, a dead one's successor included, may play the same episodes.
            seed = derive_seed(self._seed, "actor", self.number, env_steps, self._deaths)
            # A local Ray serves this run alone, so its actors need reserve no cores.
            cpus = self._settings.cpus_per_actor if self._settings.address else 0
            remote: Any = ray.remote(num_cpus=cpus)(Collector)
            self.actor = remote.remote(self._build, self.block.envs, seed)
        self.pending.append(self.actor.collect.remote(request, None if weights is self._weights else weights))
        self._weights = weights

    def receive(self) -> Round | None:
        """Puts the oldest round into `block`, unless the actor is lost."""
        try:
            answer: Round | str = ray.get(self.pending.popleft())
        except ray.exceptions.RayError as error:
            self._replace(f"died ({last_line(error)})")
            return None
        if isinstance(answer, str):
            raise ActorError(f"{self}: {answer}")
        for warning in answer.warnings:
            log.warning("%s: %s", self, warning)
        self.block.load_state_dict(answer.block)
        if self.is_new:
            # The previous actor's episodes end here, even if this one's first observations happen to match them.
            self.block.cut_before[0], self.block.is_regular = True, False
        self.is_new, self._deaths, self._silence = False, 0, 0.0
        return answer

    def note_silence(self, seconds: float) -> None:
        before, self._silence = self._silence, self._silence + seconds
        limit = (self._settings.env_timeout_seconds or math.inf) * (self._settings.steps_per_collect + 1)
        is_late = before <= _PATIENCE_SECONDS < self._silence if self.is_new else self._silence > limit
        if not is_late or ray.wait([self.pending[0]], timeout=0, fetch_local=False)[0]:
            return
        if self.is_new:
            log.warning("%s has given no round yet. Ray's logs say whether it lacks a CPU or fails to start.", self)
        else:
            self._replace(f"gave no round in {limit:g} s")

    def _replace(self, event: str) -> None:
        ray.kill(self.actor)
        self._deaths += 1
        if self._deaths >= _MOST_DEATHS_IN_A_ROW:
            raise ActorError(f"{self} {event}. That makes {self._deaths} times with no step in between.")
        log.warning("%s %s. Replacing it.", self, event)
        self.replacements += 1
        self.actor = self._weights = None
        self.is_new, self._silence = True, 0.0
        self.pending.clear()
