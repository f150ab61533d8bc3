"""Frame stacking for any engine."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rltrain.envs.engine import Engine, EngineStatus, Fault, InfoTotals, Traits
from rltrain.envs.lasting_state import EnvState
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import allocate
from rltrain.utils.trees import Tree, leaves


class StackedEngine(Engine):
    """Shows the last `frames` observations, oldest first. An episode's first fills its whole stack."""

    def __init__(self, engine: Engine, frames: int) -> None:
        self._engine = engine
        self.num_envs = engine.num_envs
        self.spec = engine.spec.stacked(frames)
        self._newest = allocate(engine.spec.observation_space, engine.num_envs)

    def step(self, actions: Tree, out: BatchOutMinimalBuffers) -> Sequence[Fault]:
        faults = self._engine.step(actions, self._unstacked(out))
        for stack, newest in zip(leaves(out.obs), leaves(self._newest), strict=True):
            stack[:, :-1] = stack[:, 1:]
            stack[:, -1] = newest
        if out.engine_status.any():
            self._fill(np.flatnonzero(out.engine_status == EngineStatus.STARTED).tolist(), out)
        return faults

    def reset(self, rows: Sequence[int], seeds: Sequence[int], out: BatchOutMinimalBuffers) -> Sequence[Fault]:
        faults = self._engine.reset(rows, seeds, self._unstacked(out))
        self._fill(list(rows), out)
        out.spec_hash[:] = self.spec.hash
        return faults

    def traits(self) -> Traits:
        return self._engine.traits()

    def inner_score(self, row: int) -> float:
        return self._engine.inner_score(row)

    def env_states(self) -> dict[int, EnvState]:
        return self._engine.env_states()

    def reachable_states(self) -> dict[int, dict[str, str]]:
        return self._engine.reachable_states()

    def load_env_states(self, states: Mapping[int, list[Any] | None]) -> None:
        self._engine.load_env_states(states)

    def drain_info(self, row: int | None = None) -> InfoTotals:
        return self._engine.drain_info(row)

    def first_layers(self) -> list[Any]:
        return self._engine.first_layers()

    def render(self) -> Any:
        return self._engine.render()

    def mark_broken(self, row: int) -> None:
        self._engine.mark_broken(row)

    def abandon(self) -> None:
        self._engine.abandon()

    def close(self) -> None:
        self._engine.close()

    def _unstacked(self, out: BatchOutMinimalBuffers) -> BatchOutMinimalBuffers:
        return BatchOutMinimalBuffers(**{**vars(out), "obs": self._newest})

    def _fill(self, rows: list[int], out: BatchOutMinimalBuffers) -> None:
        for stack, newest in zip(leaves(out.obs), leaves(self._newest), strict=True):
            stack[rows] = newest[rows, None]
