"""A run with no env has no score, so it reports its losses and its support on episodes that it never trained on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rltrain.backends.executor import Executor
from rltrain.learning.model import Model
from rltrain.replay.buffer import ReplayBuffer
from rltrain.training.evaluation import own_randomness
from rltrain.training.support import Support
from rltrain.training.updater import Updater

_BATCH_SIZE, _BATCHES = 256, 24


class HeldOut(NamedTuple):
    buffer: ReplayBuffer
    support: Support | None


class HeldOutScorer:
    """Runs the agent's own updates on the same batches each time, and keeps nothing of them but their losses."""

    def __init__(self, held_out: HeldOut | None, model: Model, executor: Executor) -> None:
        buffer = held_out.buffer if held_out else None
        self._support, self._executor = held_out.support if held_out else None, executor
        self._buffer, self._model, self._random = buffer, model, np.random.default_rng(0)
        if buffer is not None:
            self._first_draw = buffer.sampling_state()
            with self._without_side_effects():
                batch = buffer.empty_batch(_BATCH_SIZE, model.has_masks)
                self._updater = Updater(model, batch, executor, self._random, learns=False)
                self._updater.bind()

    def score(self, progress: float, pause: Callable[[], bool]) -> dict[str, Any] | None:
        if self._buffer is None:
            return {"return_mean": None}
        self._buffer.load_sampling_state(self._first_draw)
        self._random.bit_generator.state = np.random.default_rng(0).bit_generator.state
        with self._without_side_effects():
            for number in range(_BATCHES):
                self._buffer.sample(_BATCH_SIZE, self._updater.batch)
                self._updater.update(progress, number)
            support = self._support.figures(self._executor, progress) if self._support else {}
        metrics = self._updater.drain_metrics().items()
        losses = {
            tag.replace("loss/", "loss_").removeprefix("agent/"): value
            for tag, value in metrics
            if "loss/" in tag or "_error" in tag
        }
        return {"return_mean": None, "held_out": losses | support}

    @contextlib.contextmanager
    def _without_side_effects(self) -> Iterator[None]:
        """Keeps these updates out of any `torch.optim` optimizer's state, and dropout out of training's random stream."""
        optimizers = self._model.torch_optimizers()
        networks = {n: n.optimizer for n in self._model.networks if n.optimizer in optimizers}
        for network in networks:
            network.optimizer = None
        try:
            with own_randomness(0):
                yield
        finally:
            for network, optimizer in networks.items():
                network.optimizer = optimizer
