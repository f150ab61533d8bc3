"""What runs inside a worker: an engine for its share of the envs, writing into shared memory."""

import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rltrain.envs.engine import Engine, EngineBuilder, Fault
from rltrain.specs.env_output import Arena, BatchOutMinimalBuffers
from rltrain.specs.spaces import EnvSpec, allocate
from rltrain.utils.seeding import globals_digest
from rltrain.utils.trees import Tree, tree_map


def shared_arrays(arena: Arena, spec: EnvSpec, num_envs: int) -> tuple[BatchOutMinimalBuffers, Tree]:
    out = BatchOutMinimalBuffers.allocate(num_envs, spec.observation_space, spec.action_space, arena.zeros)
    actions = (
        arena.zeros((num_envs,), np.int64)
        if isinstance(spec.action_space, Discrete)
        else allocate(spec.action_space, num_envs, zeros=arena.zeros)
    )
    return out, actions


class Shard:
    engine: Engine | None = None

    def __init__(self, memory_descriptor: int, torch_seed: int | None = None) -> None:
        """Only a process has a `torch_seed`, since a thread shares the run's generator."""
        self._descriptor, self._torch_seed = memory_descriptor, torch_seed
        self._first_globals = ""

    def run(self, command: str, arguments: Sequence[Any]) -> Any:
        """Runs one of the methods below or of the engine's. An exception becomes the answer."""
        try:
            return (getattr(self, command, None) or getattr(self.engine, command))(*arguments)
        except Exception as error:
            return error

    def build(self, builder: EngineBuilder, rows: range, timeout_seconds: float | None) -> EnvSpec:
        self._rows = rows
        self.engine = self._engine = builder.build_engine(rows, timeout_seconds)
        if torch := self._own_torch():
            torch.manual_seed(self._torch_seed)
        return self._engine.spec

    def has_unsaved_randomness(self) -> bool:
        return self._first_globals not in ("", self._globals_digest())

    def attach(self, num_envs: int) -> None:
        out, actions = shared_arrays(Arena(mmap.mmap(self._descriptor, 0)), self._engine.spec, num_envs)
        self._out = out.view_mut(self._rows)
        self._actions = tree_map(lambda part: part[self._rows.start : self._rows.stop], actions)

    def step(self) -> Sequence[Fault]:
        # Not taken earlier, since a thread shares these generators with the run's set-up.
        self._first_globals = self._first_globals or self._globals_digest()
        # A copy, since an env may keep its last action.
        return self._engine.step(tree_map(np.copy, self._actions), self._out)

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> Sequence[Fault]:
        return self._engine.reset(rows, seeds, self._out)

    def _own_torch(self) -> Any:
        """A worker has torch only if an env has imported it."""
        return None if self._torch_seed is None else sys.modules.get("torch")

    def _globals_digest(self) -> str:
        torch = self._own_torch()
        return globals_digest() + (torch.get_rng_state().numpy().tobytes().hex() if torch else "")
