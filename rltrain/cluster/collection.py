"""Collection by Ray actors, as in Ape-X (Horgan et al. 2018).

The learner asks each actor for a few rounds ahead, and for another only when it takes one. That is all the
back-pressure there is, and it bounds both memory and lag.
"""

import contextlib
import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from rltrain.agents.model import Model
from rltrain.cluster.actor import Request, Round
from rltrain.cluster.settings import EXPLORATION_KEYS, RaySettings
from rltrain.cluster.share import Share
from rltrain.collection import Collection, Demand, News
from rltrain.config.components import Node

log = logging.getLogger(__name__)

_POLL_SECONDS, _CLOSE_SECONDS, _LONGEST_TICK_SECONDS = 0.1, 2.0, 5.0


class RayCollection(Collection):
    def __init__(self, config: Node, settings: RaySettings, model: Model) -> None:
        self._settings, self._model = settings, model
        count = _count_actors(settings)
        bounds = [settings.num_envs * number // count for number in range(count + 1)]
        ranges = map(range, bounds, bounds[1:])
        self._shares = [Share(number, envs, config, settings, model) for number, envs in enumerate(ranges)]
        self._turns = deque(self._shares)
        self.block, self.env_steps = self._shares[0].block, 0
        self._weights: Any = None
        self._weights_updates = 0
        self._news, self._counts = News(), Counter[str]()
        self._lags: list[int] = []
        self._recent_steps = [0] * count
        self._ticked_at = self._drained_at = time.perf_counter()

    def collect(self, demand: Demand, pause: Callable[[], bool]) -> bool:
        while not pause():
            for share in self._shares:
                self._ask(share, demand)
            if (ready := self._next_ready()) and (taken := ready.receive()):
                self._take(ready, taken, demand)
                self._ask(ready, demand)
                return True
        return False

    def drain(self) -> News:
        news, self._news, now = self._news, News(), time.perf_counter()
        pending = [future for share in self._shares for future in share.pending]
        done, _ = ray.wait(pending, num_returns=len(pending), timeout=0, fetch_local=False) if pending else ([], [])
        replaced = sum(share.replacements for share in self._shares)
        news.scalars = {"ray/queue_depth": len(done), "ray/actors_replaced": replaced}
        if self._lags:
            news.scalars["ray/policy_lag"] = float(np.mean(self._lags))
        for number, steps in enumerate(self._recent_steps):
            news.scalars[f"ray/actor_{number}/steps_per_second"] = steps / (now - self._drained_at)
        self._lags, self._recent_steps, self._drained_at = [], [0] * len(self._shares), now
        return news

    def counts(self) -> Counter[str]:
        return self._counts

    def state_dict(self) -> dict[str, Any]:
        return {"env_steps": self.env_steps, "counts": dict(self._counts)}

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        self.env_steps, self._counts = state["env_steps"], Counter(state["counts"])
        return ["Ray actors start afresh, with their hooks and restart budgets, and their episodes are cut"]

    def close(self) -> None:
        actors = [share.actor for share in self._shares if share.actor]
        closing = [share.actor.close.remote() for share in self._shares if share.actor and not share.is_new]
        with contextlib.suppress(RayError):
            ray.get(closing, timeout=_CLOSE_SECONDS)
        for actor in actors:
            ray.kill(actor)

    def _ask(self, share: Share, demand: Demand) -> None:
        settings = self._settings
        while len(share.pending) < settings.rounds_ahead:
            if hyper := demand.exploration():
                power = 1 + settings.exploration_spread * share.number / max(1, len(self._shares) - 1)
                hyper = hyper | {name: hyper[name] ** power for name in EXPLORATION_KEYS if name in hyper}
                if self._weights is None or demand.updates - self._weights_updates >= settings.weights_every_updates:
                    self._weights, self._weights_updates = ray.put(self._model.arrays(optimizers=False)), demand.updates
            share.ask(Request(hyper, self._weights_updates), self._weights, self.env_steps)

    def _next_ready(self) -> Share | None:
        """Of those whose oldest round is there, the one that was served longest ago."""
        oldest = {share.pending[0]: share for share in self._turns}
        ready, _ = ray.wait(list(oldest), timeout=_POLL_SECONDS)
        before, self._ticked_at = self._ticked_at, time.perf_counter()
        for share in self._shares:
            # Capped, so that a suspended learner does not take its actors for hung.
            share.note_silence(min(self._ticked_at - before, _LONGEST_TICK_SECONDS))
        if not ready or (share := oldest[ready[0]]).actor is None:
            return None
        self._turns.remove(share)
        self._turns.append(share)
        return share

    def _take(self, share: Share, taken: Round, demand: Demand) -> None:
        self.block = block = share.block
        block.length = min(block.length, math.ceil((demand.last_step - self.env_steps) / len(block.envs)))
        self.env_steps += block.length * len(block.envs)
        self._recent_steps[share.number] += block.length * len(block.envs)
        self._counts += taken.counts
        self._news.episodes += taken.news.episodes
        self._news.info.add_totals(taken.news.info)
        if taken.request.hyper:
            self._lags.append(demand.updates - taken.request.updates)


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
