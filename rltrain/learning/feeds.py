"""The two inputs that the host refills before each call: hyperparameters and noise."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.backends.executor import Executor
from rltrain.learning.agent import Agent, Hyper
from rltrain.learning.model import Model
from rltrain.networks.noise import Noise
from rltrain.utils.errors import RltrainError, describe
from rltrain.utils.trees import Tree

_ZETA_EXPONENT = 2.0


class HyperFeed:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._names = list(agent.hyperparameters(0.0, 0))
        self.vector = torch.zeros(len(self._names))
        self._array = self.vector.numpy()
        self.refresh(0.0, 0)

    def refresh(self, progress: float, updates: int) -> None:
        self.set(self._agent.hyperparameters(progress, updates))

    def set(self, values: dict[str, float]) -> None:
        self._array[:] = [values[name] for name in self._names]

    def by_name(self, vector: Tensor) -> Hyper:
        return dict(zip(self._names, vector.unbind(), strict=True))


class NoiseFeed:
    def __init__(
        self,
        model: Model,
        executor: Executor,
        function: Callable[..., Tree],
        inputs: Tree,
        random: np.random.Generator,
        rewinds_generator: bool = True,
    ) -> None:
        """Runs `function(noise, **inputs)` once, which shows how much noise it takes and whether it runs at all.

        Rewinding torch's generator afterwards keeps a run reproducible, but also undoes other threads' draws.
        """
        counter = Noise(device=model.device)
        try:
            with torch.random.fork_rng(devices=[], enabled=rewinds_generator):
                self.example = executor.dry_run(functools.partial(function, counter), inputs, model.python_objects())
        except RltrainError:
            raise
        except Exception as error:
            raise RltrainError(f"The agent or its network failed on a first batch: {describe(error)}") from error
        self.vectors = {kind: torch.zeros(size) for kind, size in counter.used.items()}
        draws: dict[str, Callable[..., Any]] = {"uniform": random.random, "normal": random.standard_normal}
        self._fills = [(draws[kind], vector.numpy()) for kind, vector in self.vectors.items() if len(vector)]

    def refresh(self) -> None:
        for draw, array in self._fills:
            draw(None, np.float32, array)


class Hold:
    """Temporally extended exploration: noise is kept for a zeta-distributed number of steps (Dabney et al. 2021)."""

    def __init__(self, longest: int, random: np.random.Generator) -> None:
        self._longest, self._random = longest, random
        self.steps_left = 0

    def is_over(self) -> bool:
        """Counts a step, and returns whether new noise is due."""
        if self.steps_left:
            self.steps_left -= 1
            return False
        if self._longest > 1:
            self.steps_left = min(self._random.zipf(_ZETA_EXPONENT), self._longest) - 1
        return True
