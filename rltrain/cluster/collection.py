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
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from rltrain.agents.model import Model
from rltrain.cluster.actor import Collector, Request, Round
from rltrain.cluster.settings import EXPLORATION_KEYS, RaySettings, inline
from rltrain.collection import Collection, Demand, News
from rltrain.config.components import Node
from rltrain.config.models import describe_model
from rltrain.errors import EnvError
from rltrain.sampling.trajectory import TrajectoryBlock
from rltrain.seeding import derive_seed

log = logging.getLogger(__name__)

_POLL_SECONDS, _PATIENCE_SECONDS, _CLOSE_SECONDS = 0.1, 60.0, 2.0
_FRUITLESS_DEATHS = 3


@dataclass(eq=False)
class _Share:
    """Some of the envs, and whichever actor has them now."""

    number: int
    envs: range
    block: TrajectoryBlock
    actor: Any = None
    pending: deque[Any] = field(default_factory=deque)
    weights: Any = None
    """The newest that this actor was sent."""
    is_new: bool = True
    deaths: int = 0
    """Since its last round."""
    heard_at: float = 0.0
    """On the clock of the time that the learner has spent waiting."""
    recent_steps: int = 0

    def __str__(self) -> str:
        return f"Actor {self.number} (envs {self.envs[0]} to {self.envs[-1]})"


class RayCollection(Collection):
    def __init__(self, config: Node, settings: RaySettings, model: Model) -> None:
        self._config, self._settings, self._model = config, settings, model
        cpus = int(ray.cluster_resources().get("CPU", 1) / (settings.cpus_per_actor or 1))
        count = settings.num_workers or max(1, min(settings.num_envs, cpus - 1))
        bounds = [settings.num_envs * number // count for number in range(count + 1)]
        self._shares = [
            _Share(number, envs, TrajectoryBlock(model.spec, len(envs), model.has_masks, envs.start))
            for number, envs in enumerate(map(range, bounds, bounds[1:]))
        ]
        self._turns = deque(self._shares)
        self.block, self.env_steps = self._shares[0].block, 0
        self._weights: Any = None
        self._weights_updates = 0
        self._news, self._counts = News(), Counter[str]()
        self._lags: list[int] = []
        self._waited, self._warn_at, self._drained_at = 0.0, _PATIENCE_SECONDS, time.perf_counter()
        log.debug("Ray actors: %d.", count)

    def collect(self, demand: Demand, pause: Callable[[], bool]) -> bool:
        while not pause():
            for share in self._shares:
                self._ask(share, demand)
            if (ready := self._next_ready()) and (taken := self._receive(ready)):
                self._take(ready, taken, demand)
                self._ask(ready, demand)
                return True
        return False

    def drain(self) -> News:
        news, self._news, now = self._news, News(), time.perf_counter()
        pending = [future for share in self._shares for future in share.pending]
        done, _ = ray.wait(pending, num_returns=len(pending), timeout=0, fetch_local=False) if pending else ([], [])
        news.scalars = {"ray/queue_depth": len(done), "ray/actors_replaced": self._counts["actors_replaced"]}
        if self._lags:
            news.scalars["ray/policy_lag"] = float(np.mean(self._lags))
        for share in self._shares:
            news.scalars[f"ray/actor_{share.number}/steps_per_second"] = share.recent_steps / (now - self._drained_at)
            share.recent_steps = 0
        self._lags, self._drained_at = [], now
        return news

    def counts(self) -> Counter[str]:
        return self._counts

    def state_dict(self) -> dict[str, Any]:
        return {"env_steps": self.env_steps, "counts": dict(self._counts)}

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        self.env_steps, self._counts = state["env_steps"], Counter(state["counts"])
        return ["Ray actors begin new episodes, and the old ones are cut as truncations"]

    def close(self) -> None:
        actors = [share.actor for share in self._shares if share.actor]
        closing = [share.actor.close.remote() for share in self._shares if share.actor and not share.is_new]
        with contextlib.suppress(RayError):
            ray.get(closing, timeout=_CLOSE_SECONDS)
        for actor in actors:
            ray.kill(actor)

    def _ask(self, share: _Share, demand: Demand) -> None:
        settings = self._settings
        if share.actor is None:
            # No two actors, a dead one's successor included, may play the same episodes.
            seed = derive_seed(self._config["seed"], "actor", share.number, self.env_steps, share.deaths)
            config = inline(self._config, len(share.envs)) | {"seed": seed}
            # A Ray of our own has this machine alone, and there is nobody to reserve its cores against.
            remote: Any = ray.remote(num_cpus=settings.cpus_per_actor * bool(settings.address))(Collector)
            share.actor = remote.remote(config, describe_model(config, self._model.spec, self._model.has_masks))
        while len(share.pending) < settings.rounds_ahead:
            if hyper := demand.exploration():
                power = 1 + settings.exploration_spread * share.number / max(1, len(self._shares) - 1)
                hyper = hyper | {name: hyper[name] ** power for name in EXPLORATION_KEYS if name in hyper}
                if self._weights is None or demand.updates - self._weights_updates >= settings.weights_every_updates:
                    self._weights, self._weights_updates = ray.put(self._model.arrays(optimizers=False)), demand.updates
            weights, share.weights = self._weights if share.weights is not self._weights else None, self._weights
            share.pending.append(share.actor.collect.remote(Request(hyper, self._weights_updates), weights))

    def _next_ready(self) -> _Share | None:
        """Of those whose oldest round is there, the one that was served longest ago."""
        oldest, started = {share.pending[0]: share for share in self._turns}, time.perf_counter()
        ready, _ = ray.wait(list(oldest), timeout=_POLL_SECONDS)
        # Capped, so that a suspended learner does not take its actors for hung.
        self._waited += min(time.perf_counter() - started, 2 * _POLL_SECONDS)
        self._look_for_silence()
        if not ready or (share := oldest[ready[0]]).actor is None:
            return None
        self._turns.remove(share)
        self._turns.append(share)
        return share

    def _look_for_silence(self) -> None:
        settings = self._settings
        limit = (settings.env_timeout_seconds or math.inf) * (settings.steps_per_collect + 1)
        for share in self._shares:
            silence = self._waited - share.heard_at
            if not share.is_new and silence > limit:
                self._replace(share, f"gave no round in {limit:g} s")
            elif share.is_new and silence > _PATIENCE_SECONDS and self._waited > self._warn_at:
                self._warn_at = self._waited + 10 * _PATIENCE_SECONDS
                log.warning("%s has not started. Has the cluster a free CPU for it (sampler.cpus_per_actor)?", share)

    def _receive(self, share: _Share) -> Round | None:
        try:
            answer: Round | str = ray.get(share.pending.popleft())
        except RayError as error:
            self._replace(share, f"died ({str(error).strip().splitlines()[-1][:300]})")
            return None
        if isinstance(answer, str):
            raise EnvError(f"{share}: {answer}")
        return answer

    def _replace(self, share: _Share, event: str) -> None:
        ray.kill(share.actor)
        share.deaths += 1
        if share.deaths >= _FRUITLESS_DEATHS:
            raise EnvError(f"{share} {event}. That makes {share.deaths} times with no step in between.")
        log.warning("%s %s. Replacing it.", share, event)
        self._counts["actors_replaced"] += 1
        share.actor = share.weights = None
        share.is_new, share.heard_at = True, self._waited
        share.pending.clear()

    def _take(self, share: _Share, taken: Round, demand: Demand) -> None:
        self.block = block = share.block
        block.load_state_dict(taken.block)
        if share.is_new:
            # What the last actor left open ends here, even if this one's first state happens to look the same.
            block.cut_before[0], block.is_regular = True, False
        block.length = min(block.length, math.ceil((demand.last_step - self.env_steps) / len(share.envs)))
        steps = block.length * len(share.envs)
        self.env_steps += steps
        share.recent_steps += steps
        share.is_new, share.deaths, share.heard_at = False, 0, self._waited
        self._counts += taken.counts
        self._news.episodes += taken.news.episodes
        self._news.info.add_totals(taken.news.info)
        if taken.request.hyper:
            self._lags.append(demand.updates - taken.request.updates)
