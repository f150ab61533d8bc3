"""What runs inside a worker: an engine for its share of the envs, which writes into shared memory."""

import contextlib
import faulthandler
import math
import mmap
import signal
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rltrain.envs.engine import Engine, EngineBuilder, Fault
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import EnvSpec, allocate
from rltrain.system.processes import inherited
from rltrain.system.signals import signals_named
from rltrain.system.terminal import outlive_closed_output
from rltrain.utils.seeding import globals_digest, seed_globals
from rltrain.utils.trees import Array, Tree, tree_map


class SharedArrays:
    """All envs' output and actions in one file, at the same offsets in every process that maps it."""

    def __init__(self, spec: EnvSpec, num_envs: int, descriptor: int | None) -> None:
        """With no file the arrays are ordinary ones, and `size` tells how large the file must be."""
        self._memory, self.size = None if descriptor is None else mmap.mmap(descriptor, 0), 0
        self.out = BatchOutMinimalBuffers.allocate(num_envs, spec.observation_space, spec.action_space, self._zeros)
        # Whatever its dtype, a `Discrete` action reaches an engine as int64.
        actions = Discrete(1) if isinstance(spec.action_space, Discrete) else spec.action_space
        self.actions: Tree = allocate(actions, num_envs, zeros=self._zeros)

    def _zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        offset = self.size
        # Whole cache lines, so that no two fields share one.
        self.size += math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / 64) * 64
        return np.zeros(shape, dtype) if self._memory is None else np.ndarray(shape, dtype, self._memory, offset)


class Worker:
    engine: Engine

    def __init__(self, memory_descriptor: int, torch_seed: int | None = None) -> None:
        """Only a process has a `torch_seed`, since a thread shares the run's generator."""
        self._descriptor, self._torch_seed = memory_descriptor, torch_seed
        self._first_globals = ""

    def run(self, command: str, arguments: Sequence[Any]) -> Any:
        """Runs one of the methods below, or else the engine's. An exception becomes the answer."""
        try:
            return (getattr(self, command, None) or getattr(self.engine, command))(*arguments)
        except Exception as error:
            return error

    def build(self, builder: EngineBuilder, rows: range, timeout_seconds: float | None) -> EnvSpec:
        self._rows, self.engine = rows, builder.build_engine(rows, timeout_seconds)
        if torch := self._own_torch():
            torch.manual_seed(self._torch_seed)
        return self.engine.spec

    def attach(self, num_envs: int) -> None:
        shared = SharedArrays(self.engine.spec, num_envs, self._descriptor)
        self.engine.attach(shared.out.view_mut(self._rows))
        self._actions = tree_map(lambda part: part[self._rows.start : self._rows.stop], shared.actions)

    def step(self) -> Sequence[Fault]:
        # This is not taken earlier, since a thread shares the global generators with the run's set-up.
        self._first_globals = self._first_globals or self._globals_digest()
        # The env gets a copy, since it may keep its last action.
        return self.engine.step(tree_map(np.copy, self._actions))

    def ask_all(self, method: str, *arguments: Any) -> dict[int, Any]:
        if method == "unsaved_randomness":
            return self._unsaved_randomness(*arguments)
        return self.engine.ask_all(method, *arguments)

    def abandon(self) -> None:
        """A hung thread may wake up after it has been replaced, and must not write into the shared memory then."""
        self.engine.attach()
        self.engine.ask(0, "abandon")

    def _unsaved_randomness(self, starts_anew: bool = False) -> dict[int, bool]:
        """Whether the global generators have moved since the first step. `starts_anew` makes the next step the first."""
        self._first_globals = "" if starts_anew else self._first_globals
        return {0: self._first_globals not in ("", self._globals_digest())}

    def _own_torch(self) -> Any:
        """A worker process has torch only if an env has imported it."""
        return None if self._torch_seed is None else sys.modules.get("torch")

    def _globals_digest(self) -> str:
        torch = self._own_torch()
        return globals_digest() + (torch.get_rng_state().numpy().tobytes().hex() if torch else "")


def serve() -> None:
    """The main program of a worker process."""
    # Schedulers signal every process of a job, and the run still needs its envs in order to stop cleanly.
    for number in signals_named("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGBREAK"):
        signal.signal(number, lambda *_: None)
    outlive_closed_output()
    connection, (memory_descriptor, crash_descriptor) = inherited()
    faulthandler.enable(crash_descriptor, all_threads=False)
    with contextlib.suppress(EOFError, ConnectionError):
        sys.path[:], seed = connection.recv()
        seed_globals(seed)
        worker, command = Worker(memory_descriptor, torch_seed=seed), ""
        while command != "close":
            command, arguments = connection.recv()
            connection.send(worker.run(command, arguments))


if __name__ == "__main__":
    serve()
