"""Collection by Ray actors, as in Ape-X (Horgan et al. 2018).

The learner asks each actor for a few rounds ahead, and for another only when it takes one. That is all the
back-pressure there is, and it bounds both memory and lag.
"""

import contextlib
import copy
import logging
import math
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any, TypeAlias

import numpy as np
import ray
from ray.exceptions import RayError

from rltrain.config.schema import EXPLORATION_KEYS, RaySettings
from rltrain.distributed.connection import enter_worker, last_line
from rltrain.learning.model import Model
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.training.sources import CollectionPlan, CollectionStats, ExperienceSource
from rltrain.utils.errors import ActorError, RltrainError, describe
from rltrain.utils.seeding import derive_seed

SourceBuilder: TypeAlias = Callable[[range, int, contextlib.ExitStack], tuple[ExperienceSource, Model]]
"""Builds an actor's source and model from its envs and a seed. It must pickle."""
log = logging.getLogger(__name__)

_POLL_SECONDS, _CLOSE_SECONDS, _LONGEST_TICK_SECONDS = 0.1, 2.0, 5.0
_PATIENCE_SECONDS, _MOST_DEATHS_IN_A_ROW = 60.0, 3


@dataclass
class Request:
    hyper: dict[str, float] | None
    updates: int
    """How many updates the actor's weights have had."""
    last_step: float = math.inf

    def exploration(self) -> dict[str, float] | None:
        return self.hyper


@dataclass
class Round:
    block: dict[str, Any]
    stats: CollectionStats
    counts: Counter[str]
    """Of this round alone."""
    request: Request
    warnings: list[str]


class Collector:
    """What runs in a Ray actor: a direct sampler over its share of the envs, and a copy of the policy."""

    def __init__(self, build: SourceBuilder, envs: range, seed: int) -> None:
        """Builds nothing yet, since Ray reports a constructor's failure as a death."""
        self._build, self._envs, self._seed = build, envs, seed
        self._cleanup = contextlib.ExitStack()
        self._source: ExperienceSource | None = None
        self._counted: Counter[str] = Counter()
        self._log = BufferingHandler(capacity=sys.maxsize)
        logging.getLogger("rltrain").addHandler(self._log)

    def collect(self, request: Request, weights: dict[str, Any] | None) -> Round | str:
        """A failure comes back as its message, since the learner may not be able to unpickle a user's exception."""
        try:
            if self._source is None:
                enter_worker()
                self._source, self._model = self._build(self._envs, self._seed, self._cleanup)
            if weights:
                self._model.load(weights)
            self._source.collect(request, pause=lambda: False)
        except Exception as error:
            return str(error) if isinstance(error, RltrainError) else describe(error)
        before, self._counted = self._counted, self._source.counts()
        # A copy, since Ray may still be sending this round while the next one is collected.
        block = copy.deepcopy(self._source.block.state_dict())
        warnings = [record.getMessage() for record in self._log.buffer]
        self._log.flush()
        return Round(block, self._source.drain(), self._counted - before, request, warnings)

    def close(self) -> None:
        self._cleanup.close()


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


class RaySource(ExperienceSource):
    def __init__(self, build: SourceBuilder, seed: int, settings: RaySettings, model: Model) -> None:
        self._settings, self._model = settings, model
        count = _count_actors(settings)
        bounds = [settings.num_envs * number // count for number in range(count + 1)]
        ranges = map(range, bounds, bounds[1:])
        self._handles = [ActorHandle(number, envs, build, seed, settings, model) for number, envs in enumerate(ranges)]
        self._turns = deque(self._handles)
        self.block, self.env_steps = self._handles[0].block, 0
        self._weights: Any = None
        self._weights_updates = 0
        self._stats, self._counts = CollectionStats(), Counter[str]()
        self._lags: list[int] = []
        self._recent_steps = [0] * count
        self._ticked_at = self._drained_at = time.perf_counter()

    def collect(self, plan: CollectionPlan, pause: Callable[[], bool]) -> bool:
        while not pause():
            for handle in self._handles:
                self._ask(handle, plan)
            if (ready := self._next_ready()) and (taken := ready.receive()):
                self._take(ready, taken, plan)
                self._ask(ready, plan)
                return True
        return False

    def drain(self) -> CollectionStats:
        stats, self._stats, now = self._stats, CollectionStats(), time.perf_counter()
        pending = [future for handle in self._handles for future in handle.pending]
        done, _ = ray.wait(pending, num_returns=len(pending), timeout=0, fetch_local=False) if pending else ([], [])
        replaced = sum(handle.replacements for handle in self._handles)
        stats.scalars = {"ray/queue_depth": len(done), "ray/actors_replaced": replaced}
        if self._lags:
            stats.scalars["ray/policy_lag"] = float(np.mean(self._lags))
        for number, steps in enumerate(self._recent_steps):
            stats.scalars[f"ray/actor_{number}/steps_per_second"] = steps / (now - self._drained_at)
        self._lags, self._recent_steps, self._drained_at = [], [0] * len(self._handles), now
        return stats

    def counts(self) -> Counter[str]:
        return self._counts

    def state_dict(self) -> dict[str, Any]:
        return {"env_steps": self.env_steps, "counts": dict(self._counts)}

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        self.env_steps, self._counts = state["env_steps"], Counter(state["counts"])
        return ["Ray actors start afresh, with their hooks and restart budgets, and their episodes are cut"]

    def close(self) -> None:
        actors = [handle.actor for handle in self._handles if handle.actor]
        closing = [handle.actor.close.remote() for handle in self._handles if handle.actor and not handle.is_new]
        with contextlib.suppress(RayError):
            ray.get(closing, timeout=_CLOSE_SECONDS)
        for actor in actors:
            ray.kill(actor)

    def _ask(self, handle: ActorHandle, plan: CollectionPlan) -> None:
        settings = self._settings
        while len(handle.pending) < settings.rounds_ahead:
            if hyper := plan.exploration():
                hyper = spread_exploration(hyper, settings.exploration_spread, handle.number, len(self._handles))
                if self._weights is None or plan.updates - self._weights_updates >= settings.weights_every_updates:
                    self._weights, self._weights_updates = ray.put(self._model.arrays(optimizers=False)), plan.updates
            handle.ask(Request(hyper, self._weights_updates), self._weights, self.env_steps)

    def _next_ready(self) -> ActorHandle | None:
        """Of the actors that have a round ready, the one that has waited longest for its turn."""
        oldest = {handle.pending[0]: handle for handle in self._turns}
        ready, _ = ray.wait(list(oldest), timeout=_POLL_SECONDS)
        before, self._ticked_at = self._ticked_at, time.perf_counter()
        for handle in self._handles:
            # Capped, so that a suspended learner does not take its actors for hung.
            handle.note_silence(min(self._ticked_at - before, _LONGEST_TICK_SECONDS))
        if not ready or (handle := oldest[ready[0]]).actor is None:
            return None
        self._turns.remove(handle)
        self._turns.append(handle)
        return handle

    def _take(self, handle: ActorHandle, taken: Round, plan: CollectionPlan) -> None:
        self.block = block = handle.block
        block.length = min(block.length, math.ceil((plan.last_step - self.env_steps) / len(block.envs)))
        self.env_steps += block.length * len(block.envs)
        self._recent_steps[handle.number] += block.length * len(block.envs)
        self._counts += taken.counts
        self._stats.episodes += taken.stats.episodes
        self._stats.info.add_totals(taken.stats.info)
        if taken.request.hyper:
            self._lags.append(plan.updates - taken.request.updates)


def spread_exploration(hyper: dict[str, float], spread: float, actor: int, actors: int) -> dict[str, float]:
    """As in Ape-X, the exploration rate is raised to a power: 1 for the first actor, and 1 + `spread` for the last."""
    power = 1 + spread * actor / max(1, actors - 1)
    return hyper | {name: hyper[name] ** power for name in EXPLORATION_KEYS if name in hyper}


def _count_actors(settings: RaySettings) -> int:
    room = int(ray.cluster_resources().get("CPU", 0) / (settings.cpus_per_actor or 1))
    count = settings.num_workers or max(1, min(settings.num_envs, room - 1))
    log.debug("Ray actors: %d.", count)
    if settings.address and settings.cpus_per_actor and count > room:
        log.warning(
            "The cluster has CPUs for %d of the %d actors. Until it grows, the others' envs and their share of replay "
            "stay idle. See sampler.cpus_per_actor.", room, count,
        )  # fmt: skip
    if settings.exploration_spread and count == 1:
        log.warning("sampler.exploration_spread has no effect with one actor.")
    return count
