"""What every engine does with the envs in its own process: builds them, guards their calls, and reads their state."""

import contextlib
import itertools
import traceback
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from rltrain.envs.engine import HUNG, BadOutputError, Engine, EngineStatus, Fault, Traits, format_stack
from rltrain.envs.goals import GoalFunctions
from rltrain.envs.hosted import HostedEnv, reachable_state, traits_of
from rltrain.envs.outputs import MaskFinder
from rltrain.specs.info import Info, InfoTotals, numeric_info
from rltrain.specs.limits import Limit
from rltrain.specs.spaces import EnvSpec
from rltrain.system.signals import EnvHung, Watchdog
from rltrain.utils.trees import Array

# `sys.exit()` inside an env is a failure of that env, and must not pass for a finished run.
_ENV_FAILURES = (Exception, SystemExit, EnvHung)


class LocalEngine(Engine):
    """Each builder makes an object that steps one env, or a batch of them. A batch fails and is rebuilt as a whole."""

    def __init__(self, builders: Sequence[Callable[[], Any]], num_envs: int, timeout_seconds: float | None) -> None:
        self.num_envs, self._batch_size = num_envs, num_envs // len(builders)
        self._builders = dict(zip(range(0, num_envs, self._batch_size), builders, strict=True))
        # Each of these three is keyed by the object's first row.
        self._envs: dict[int, Any] = {}
        self._hosted: dict[int, HostedEnv] = {}
        self._broken: set[int] = set()
        self._infos: list[Info] = [{}] * num_envs
        """The `info` of each env's last step."""
        self._totals = [InfoTotals() for _ in range(num_envs)]
        self._masks, self._is_abandoned = MaskFinder(), False
        self._watchdog, self._calls = Watchdog(timeout_seconds), itertools.count(1)
        try:
            for row in self._builders:
                self._build(row)
            self.spec = self._inspect_envs()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for row in self._envs:
            self._close_env(row)
        self._watchdog.stop()

    # The methods for `ask`.

    def layers(self, row: int) -> list[Any]:
        """The env's wrappers from the outermost in, and then the env."""
        return self._hosted[row].layers

    def render(self, row: int) -> Any:
        return self._envs[row].render()

    def goal_outcomes(self, row: int, *arguments: Any) -> Any:
        return self._goal_functions(*arguments)

    def load_env_state(self, row: int, state: list[Any] | None) -> None:
        self._hosted[row].load(state)

    def abandon(self, _: int) -> None:
        """Called from another thread when a step hangs. If that step ever returns, no further env is called."""
        self._is_abandoned = True

    def mark_broken(self, row: int) -> None:
        """Makes the row's next reset rebuild its env. One row of a batch cannot be rebuilt, so it is only reset."""
        if self._batch_size == 1:
            self._broken.add(row)

    def drain_episode_info(self, row: int, was_cut: bool) -> InfoTotals:
        if was_cut:
            self._totals[row].add_info("final_info/", self._infos[row])
        totals, self._totals[row] = self._totals[row], InfoTotals()
        return totals

    # The methods for `ask_all`.

    def traits(self) -> dict[int, Traits]:
        traits = traits_of(self.layers(0))
        warnings = [*(self._masks.warnings or ()), *traits.warnings]
        return {0: replace(traits, mask_source=self._masks.source, warnings=warnings)}

    def env_states(self) -> dict[int, dict[str, Any]]:
        return {row: hosted.states() for row, hosted in self._hosted.items()}

    def reachable_states(self) -> dict[int, dict[str, str]]:
        """Digests of all the state that each env's Python code can reach."""
        return reachable_state({row: hosted.layers for row, hosted in self._hosted.items()})

    def step_infos(self) -> dict[int, dict[str, Array]]:
        return {row: numeric_info(info) for row, info in enumerate(self._infos)}

    def step_costs(self, limits: Sequence[Limit]) -> dict[int, list[float | str]]:
        return {row: [limit.read(info) for limit in limits] for row, info in enumerate(self._infos)}

    def drain_info(self) -> dict[int, InfoTotals]:
        return {row: self.drain_episode_info(row, was_cut=False) for row in range(self.num_envs)}

    def heuristic_actions(self) -> dict[int, Array]:
        """The moves of a game engine's own player, if it has one, as one array under the engine's first row."""
        return {}

    def unsaved_randomness(self, starts_anew: bool = False) -> dict[int, bool]:
        """A worker answers this itself. The run's own global generators are in its checkpoints."""
        return {}

    @abstractmethod
    def _inspect_envs(self) -> EnvSpec:
        """Called once the envs are built. If it raises, they are closed."""

    def _host(self, row: int, env: Any) -> dict[int, HostedEnv]:
        return {row: HostedEnv(env)}

    @cached_property
    def _goal_functions(self) -> GoalFunctions:
        return GoalFunctions(lambda: self.layers(0))

    def _guard(
        self, row: int, write: Callable[..., None], call: Callable[..., Any], *arguments: Any
    ) -> Sequence[Fault]:
        """Runs `call` under the watchdog, and then `write(row, result)`. A failure of either becomes a fault."""
        if self._is_abandoned:
            return ()
        try:
            self._watchdog.call = next(self._calls)
            result = call(*arguments)
            self._watchdog.call = 0
            write(row, result)
            return ()
        except _ENV_FAILURES as error:
            self._watchdog.call = 0
            status, detail = _describe_failure(error)
        self._broken.add(row)
        self.out.engine_status[row : row + self._batch_size] = EngineStatus.LOST
        self.out.engine_status[row] = status
        where = "in the batch of envs that begins with this one, " if self._batch_size > 1 else ""
        return [Fault(row, status, where + detail)]

    def _take_info(self, row: int, info: Info, is_final: bool) -> None:
        self._infos[row] = info
        self._totals[row].add_info("info/", info)
        if is_final:
            self._totals[row].add_info("final_info/", info)

    def _build(self, row: int) -> None:
        env = self._builders[row]()
        self._hosted |= self._host(row, env)
        self._envs[row] = env

    def _rebuild_if_broken(self, row: int) -> None:
        """The new env gets the cross-episode state that the old one had before its last episode."""
        if row in self._broken:
            states = {own: self._hosted[own].before_episode for own in self._hosted_rows(row)}
            self._close_env(row)
            self._build(row)
            for own, state in states.items():
                self.load_env_state(own, state)
            self._broken.discard(row)

    def _close_env(self, row: int) -> None:
        for own in self._hosted_rows(row):
            self._hosted[own].release()
        with contextlib.suppress(*_ENV_FAILURES):
            self._watchdog.call = next(self._calls)
            self._envs[row].close()

    def _hosted_rows(self, row: int) -> list[int]:
        return [own for own in range(row, row + self._batch_size) if own in self._hosted]


def _describe_failure(error: BaseException) -> tuple[EngineStatus, str]:
    if isinstance(error, BadOutputError):
        return EngineStatus.BAD_OUTPUT, str(error)
    stack = format_stack(traceback.extract_tb(error.__traceback__))
    if isinstance(error, EnvHung):
        return EngineStatus.HUNG, f"{HUNG}\n{stack}"
    return EngineStatus.RAISED, f"it raised:\n{stack}{''.join(traceback.format_exception_only(error))}"
