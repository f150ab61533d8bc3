"""The two inputs that the host refills before each call: hyperparameters and noise."""

import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.backends.executor import Executor
from rltrain.backends.native.draws import Draw
from rltrain.learning.model import Model
from rltrain.networks.noise import Noise
from rltrain.utils.errors import RltrainError, describe
from rltrain.utils.trees import Array, Tree, leaves, tree_map

_ZETA_EXPONENT = 2.0


class Feed:
    """Calls `function(noise, hyper, **inputs)` with vectors that the host refills, as a compiled program needs."""

    def __init__(
        self,
        model: Model,
        executor: Executor,
        function: Callable[..., Tree],
        inputs: Tree,
        random: np.random.Generator,
        rewinds_generator: bool = True,
    ) -> None:
        """A dry run shows how much noise the function takes, and whether it runs at all.

        Rewinding torch's generator afterwards keeps a run reproducible, but also undoes other threads' draws.
        """
        self._model, self._function = model, function
        hyper = model.agent.hyperparameters(0.0, 0)
        self._names, vector = list(hyper), torch.tensor(list(hyper.values()), dtype=torch.float32)
        self.hyper, self.inputs = vector.numpy(), inputs | {"hyper": vector}
        counter = Noise(device=model.device)
        try:
            with torch.random.fork_rng(devices=[], enabled=rewinds_generator):
                self.example = executor.dry_run(functools.partial(self, counter), self.inputs, model.python_objects())
        except RltrainError:
            raise
        except Exception as error:
            raise RltrainError(f"The agent or its network failed on a first batch: {describe(error)}") from error
        self.inputs["noise"] = {kind: torch.zeros(size) for kind, size in counter.used.items()}
        self.noise: dict[str, Array] = tree_map(Tensor.numpy, self.inputs["noise"])
        self.draws = [Draw(random, kind, array) for kind, array in self.noise.items() if len(array)]
        # For a single name, `itemgetter` would give no tuple.
        self._values_of: Callable[[Any], Any] = operator.itemgetter(*hyper) if len(hyper) > 1 else dict.values
        self._write_hyper = functools.partial(struct.Struct(f"{len(hyper)}f").pack_into, self.hyper.data, 0)

    def __call__(self, noise: Noise | dict[str, Tensor], hyper: Tensor, **inputs: Tree) -> Tree:
        named = dict(zip(self._names, hyper.unbind(), strict=True))
        return self._function(noise if isinstance(noise, Noise) else Noise(noise), named, **inputs)

    def refresh(self, progress: float, updates: int) -> None:
        self.set(self._model.hyperparameters(progress, updates))

    def set(self, hyper: dict[str, float]) -> None:
        self._write_hyper(*self._values_of(hyper))

    def draw_noise(self) -> None:
        for draw in self.draws:
            draw.fill()


class Hold:
    """Temporally extended exploration: noise is kept for a zeta-distributed number of steps (Dabney et al. 2021)."""

    def __init__(self, longest: int, random: np.random.Generator) -> None:
        self._longest, self._random = longest, random
        self.steps_left, self.last_observation = 0, b""

    def end_if_stuck(self, observations: Tree) -> None:
        """Ends a hold that has left the first env's observation as it was, since pushing at a wall explores nothing."""
        observation = b"".join([part[:1].tobytes() for part in leaves(observations)])
        if observation == self.last_observation:
            self.steps_left = 0
        self.last_observation = observation

    def is_over(self) -> bool:
        """Counts a step, and returns whether new noise is due."""
        if self.steps_left:
            self.steps_left -= 1
            return False
        if self._longest > 1:
            self.steps_left = min(self._random.zipf(_ZETA_EXPONENT), self._longest) - 1
        return True
