"""Frame stacking for any engine."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rltrain.envs.engine import Engine, EngineStatus, Fault
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import allocate
from rltrain.utils.trees import Tree, leaves


class StackedEngine(Engine):
    """Gives the last `frames` observations, oldest first. An episode's first observation fills its whole stack."""

    def __init__(self, engine: Engine, frames: int) -> None:
        self._engine, self.num_envs, self.spec = engine, engine.num_envs, engine.spec.stacked(frames)
        vars(self).update(ask=engine.ask, ask_all=engine.ask_all)

    def attach(self, out: BatchOutMinimalBuffers | None = None) -> None:
        super().attach(out)
        newest = allocate(self._engine.spec.observation_space, self.num_envs)
        self._engine.attach(replace(self.out, obs=newest, spec_hash=self.out.spec_hash.copy()))
        self._pairs = list(zip(leaves(self.out.obs), leaves(newest), strict=True))

    def step(self, actions: Tree) -> Sequence[Fault]:
        faults = self._engine.step(actions)
        for stack, newest in self._pairs:
            stack[:, :-1] = stack[:, 1:]
            stack[:, -1] = newest
        if self.out.engine_status.any():
            self._fill(np.flatnonzero(self.out.engine_status == EngineStatus.STARTED).tolist())
        return faults

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> Sequence[Fault]:
        faults = self._engine.reset(rows, seeds)
        self._fill(list(rows))
        return faults

    def close(self) -> None:
        self._engine.close()

    def _fill(self, rows: list[int]) -> None:
        for stack, newest in self._pairs:
            stack[rows] = newest[rows, None]
