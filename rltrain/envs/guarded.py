"""What engines share whose envs all step in one call, and so fail together."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rltrain.envs.engine import Engine, EngineStatus, Fault
from rltrain.envs.faults import ENV_FAILURES, fault_from
from rltrain.envs.lasting_state import EnvState, LastingState, layers_of
from rltrain.envs.reachable import reachable_state
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.system.watchdog import Watchdog


class GuardedEngine(Engine):
    def __init__(self, build: Callable[[], Any], timeout_seconds: float | None) -> None:
        self._build, self._env = build, build()
        self._lasting = LastingState(self._layers())
        self._broken = self._abandoned = False
        self._calls = itertools.count(1)
        self._watchdog = Watchdog(timeout_seconds)

    def env_states(self) -> dict[int, EnvState]:
        return {0: self._lasting.read()}

    def reachable_states(self) -> dict[int, dict[str, str]]:
        return reachable_state({0: self._layers()})

    def load_env_states(self, states: Mapping[int, list[Any] | None]) -> None:
        self._lasting.load(states.get(0))

    def mark_broken(self, row: int) -> None:
        """One row cannot be rebuilt, so it is only reset."""

    def abandon(self) -> None:
        self._abandoned = True

    def close(self) -> None:
        self._close_env()
        self._watchdog.stop()

    def first_layers(self) -> list[Any]:
        return self._layers()

    def _layers(self) -> list[Any]:
        return layers_of(self._env)

    def _guard(
        self, call: Callable[[], Any], write: Callable[..., None], out: BatchOutMinimalBuffers
    ) -> Sequence[Fault]:
        try:
            self._watchdog.call = next(self._calls)
            result = call()
            self._watchdog.call = 0
            if not self._abandoned:
                write(result, out)
            return ()
        except ENV_FAILURES as error:
            self._watchdog.call = 0
            self._broken = True
            fault = fault_from(0, error)
            if not self._abandoned:
                out.engine_status[:] = EngineStatus.LOST
                out.engine_status[0] = fault.status
            return [Fault(0, fault.status, f"in the batch of envs that begins with this one, {fault.detail}")]

    def _rebuild_if_broken(self) -> None:
        if self._broken:
            self._close_env()
            self._env, self._broken = self._build(), False
            self._lasting = LastingState(self._layers())

    def _close_env(self) -> None:
        with contextlib.suppress(*ENV_FAILURES):
            self._watchdog.call = next(self._calls)
            self._env.close()
