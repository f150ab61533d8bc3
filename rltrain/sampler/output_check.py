"""Finds NaN, infinity, states with no legal action and ignored actions, whichever engine wrote them."""

import math
from operator import itemgetter

import numpy as np

from rltrain.envs.engine import EngineStatus, Fault
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import EnvSpec, leaf_name
from rltrain.utils.trees import Array, Tree, tree_map, walk

_FEW = 32


class OutputCheck:
    def __init__(self, out: BatchOutMinimalBuffers, spec: EnvSpec) -> None:
        self.has_masks = False
        self._out, self._is_game, self._actions = out, spec.is_game, spec.actions
        self._decisions = out.decision_id.copy()
        self._floats = {leaf_name(path): leaf for path, leaf in walk(out.obs) if leaf.dtype.kind == "f"}
        self._floats["reward"] = out.rewards
        self._flat = [array.reshape(-1) for array in self._floats.values()]

    def after_reset(self) -> list[Fault]:
        self._decisions[:] = self._out.decision_id
        return self._check_finite() + self._check_turns(np.ones(len(self._decisions), np.bool_))

    def after_step(self, actions: Tree) -> list[Fault]:
        out, faults = self._out, self._check_finite()
        stands_still = out.decision_id == self._decisions
        self._decisions[:] = out.decision_id
        if self.has_masks or self._is_game or 1 in stands_still.tobytes():
            live = ~(out.terminated | out.truncated)
            faults += self._check_turns(live)
            for row in np.flatnonzero(stands_still & live & (out.engine_status == 0)).tolist():
                detail = f"it ignored the action {tree_map(itemgetter(row), actions)}: its decision_id stands still at {out.decision_id[row]}."
                faults.append(Fault(row, EngineStatus.BAD_OUTPUT, detail))
        return faults

    def _check_finite(self) -> list[Fault]:
        for flat in self._flat:
            # Either sum finds NaN and infinity several times faster than `isfinite(...).all()`.
            if not math.isfinite(sum(flat.tolist()) if len(flat) <= _FEW else np.vdot(flat, flat)):
                break
        else:
            return []
        faults = {}
        for name, array in self._floats.items():
            for row in np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1)).tolist():
                faults[row] = Fault(row, EngineStatus.BAD_OUTPUT, f"its {name} holds NaN or infinity: {array[row]}")
        return list(faults.values())

    def _check_turns(self, live: Array) -> list[Fault]:
        """While an episode goes on, one of the players must be to move, and must have a legal action."""
        out, problems = self._out, {}
        if self.has_masks:
            for row in np.flatnonzero(live & ~self._actions.layout.allow_an_action(out.masks)).tolist():
                problems[row] = f"its action mask {self._actions.why_no_action(out.masks[row])}"
        if self._is_game:
            for row in np.flatnonzero(live & (out.actor.view(np.uint8) > 1)).tolist():
                problems[row] = "its actor is neither 0 nor 1"
        return [
            Fault(row, EngineStatus.BAD_OUTPUT, f"{problem}, though its episode goes on.")
            for row, problem in problems.items()
        ]
