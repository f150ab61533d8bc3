"""What runs in a Ray actor: a direct sampler over its share of the envs, and a copy of the policy."""

import contextlib
import copy
import logging
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any, TypeAlias

from rltrain.distributed.worker import enter_worker
from rltrain.learning.model import Model
from rltrain.training.protocols import CollectionStats, ExperienceSource
from rltrain.utils.errors import RltrainError, describe

SourceBuilder: TypeAlias = Callable[[range, int, contextlib.ExitStack], tuple[ExperienceSource, Model]]
"""Builds an actor's source and model from its envs and a seed. It must pickle."""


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
