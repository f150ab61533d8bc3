"""Finds faults in what envs return, and decides whether a run goes on after an env has failed."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rltrain.envs.engine import ONE_INSTANCE, Engine, EngineStatus, Fault
from rltrain.sampler.episodes import EpisodeTracker
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import EnvSpec, leaf_name
from rltrain.system.signals import Watchdog
from rltrain.utils.errors import EnvError
from rltrain.utils.trees import walk

_FEW = 32
log = logging.getLogger(__name__)

_FEWEST_FAULTS_FOR_A_RATE = 10


class OutputCheck:
    """Finds NaN, infinity and states with no legal action, whichever engine wrote them."""

    def __init__(self, out: BatchOutMinimalBuffers, spec: EnvSpec) -> None:
        self.has_masks = False
        self._out, self._is_game, self._actions = out, spec.is_game, spec.actions
        self._floats = {leaf_name(path): leaf for path, leaf in walk(out.obs) if leaf.dtype.kind == "f"}
        self._floats["reward"] = out.rewards
        flat = [array.reshape(-1) for array in self._floats.values()]
        self._flat: list[Any] = [
            a.data if len(a) <= _FEW and a.dtype.char in "fd" and a.dtype.isnative else a for a in flat
        ]

    def faults(self, was_reset: bool) -> list[Fault]:
        out, problems = self._out, {}
        if self.has_masks or self._is_game:
            live, problem = ~(out.terminated | out.truncated) | was_reset, "{}, though its episode goes on."
            for row in np.flatnonzero(live & ~self._actions.layout.allow_an_action(out.masks)).tolist():
                problems[row] = problem.format(f"its action mask {self._actions.why_no_action(out.masks[row])}")
            for row in np.flatnonzero(live & (out.actor.view(np.uint8) > 1)).tolist() if self._is_game else ():
                problems[row] = problem.format("its actor is neither 0 nor 1")
        for flat in self._flat:
            # Either sum finds NaN and infinity several times faster than `isfinite(...).all()`.
            if not math.isfinite(sum(flat) if type(flat) is memoryview else np.vdot(flat, flat)):
                problems |= self._non_finite()
        return [Fault(row, EngineStatus.BAD_OUTPUT, text) for row, text in problems.items()] if problems else []

    def _non_finite(self) -> dict[int, str]:
        return {
            row: f"its {name} holds NaN or infinity: {array[row]}"
            for name, array in self._floats.items()
            for row in np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1)).tolist()
        }


@dataclass
class FaultHandler:
    max_restarts: int
    max_fault_rate: float
    restarts: int = 0
    engine_faults: int = 0
    """Episodes that an engine gave up by itself, with a status code of its own."""
    episodes_before: int = 0
    """Complete episodes of earlier evaluations, which count towards the fault rate."""
    left_broken: list[int] = field(default_factory=list)
    """Envs that failed while the run was stopping, and were not rebuilt."""

    def accept(
        self, engine: Engine, episodes: EpisodeTracker, bad_output: Sequence[Fault], faults: Sequence[Fault] = ()
    ) -> list[int]:
        """Raises, or charges the faults to their budgets and returns the rows to rebuild."""
        status, is_stopping = engine.out.engine_status, Watchdog.is_hurried and not episodes.is_evaluation
        bad_output = [fault for fault in bad_output if status[fault.row] in (0, EngineStatus.STARTED)]
        for fault in (*faults, *bad_output):
            report = _report(episodes, fault.row, fault.detail)
            if is_stopping:
                # The signal that is stopping the run may have ended this env's simulator too.
                log.warning("%s\nSaving without its episode.", report)
            else:
                self._charge_restart(report + _single_instance_hint(episodes, fault))
        own_codes = np.flatnonzero((status != 0) & (status < EngineStatus.RAISED)).tolist()
        for row in own_codes:
            report = _report(episodes, row, f"its engine_status is {status[row]}.")
            self._charge_engine_fault(report, self.episodes_before + int(episodes.completed.sum()))
        for fault in bad_output:
            status[fault.row] = fault.status
            engine.ask(fault.row, "mark_broken")
        failed = [int(row) for row in np.flatnonzero((status != 0) & (status != EngineStatus.STARTED))]
        if is_stopping and failed != own_codes:
            self.left_broken += failed
            return []
        return failed

    def _charge_restart(self, report: str) -> None:
        if self.restarts >= self.max_restarts:
            spent = f"\nAll {self.max_restarts} of sampler.max_restarts are used." if self.max_restarts else ""
            raise EnvError(report + spent)
        self.restarts += 1
        log.warning("%s\nRebuilding it: restart %d of %d.", report, self.restarts, self.max_restarts)

    def _charge_engine_fault(self, report: str, whole_episodes: int) -> None:
        self.engine_faults += 1
        ended = self.engine_faults + whole_episodes
        if self.engine_faults >= _FEWEST_FAULTS_FOR_A_RATE and self.engine_faults > self.max_fault_rate * ended:
            raise EnvError(
                f"{report}\nFaults have ended {self.engine_faults} of {ended} episodes, which is more than "
                f"sampler.max_fault_rate ({self.max_fault_rate:g})."
            )
        if self.engine_faults == 1:
            log.warning("%s\nResetting it. Further faults are counted in train/ or eval/engine_faults.", report)


def _report(episodes: EpisodeTracker, row: int, detail: str) -> str:
    length = episodes.steps - episodes.started_at[row]
    moment = f"step {length} of its episode" if length else "in reset"
    kind = "Evaluation env" if episodes.is_evaluation else "Env"
    return f"{kind} {row} failed at step {episodes.steps * len(episodes.started_at)} ({moment}): {detail.rstrip()}"


def _single_instance_hint(episodes: EpisodeTracker, fault: Fault) -> str:
    """An env may connect to its simulator only at its first reset, and fail there if another env holds it."""
    is_a_later_env = fault.row or episodes.is_evaluation
    if episodes.steps or not is_a_later_env or fault.status == EngineStatus.BAD_OUTPUT:
        return ""
    return f"\nIf only one env can run at a time: {ONE_INSTANCE}"
