"""Finds NaN, infinity and states with no legal action, whichever engine wrote them."""

import math

import numpy as np

from rltrain.envs.engine import EngineStatus, Fault
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import EnvSpec, leaf_name
from rltrain.utils.trees import walk

_FEW = 32


class OutputCheck:
    def __init__(self, out: BatchOutMinimalBuffers, spec: EnvSpec) -> None:
        self.has_masks = False
        self._out, self._is_game, self._actions = out, spec.is_game, spec.actions
        self._floats = {leaf_name(path): leaf for path, leaf in walk(out.obs) if leaf.dtype.kind == "f"}
        self._floats["reward"] = out.rewards
        self._flat = [array.reshape(-1) for array in self._floats.values()]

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
            if not math.isfinite(sum(flat.tolist()) if len(flat) <= _FEW else np.vdot(flat, flat)):
                problems |= self._non_finite()
        return [Fault(row, EngineStatus.BAD_OUTPUT, text) for row, text in problems.items()] if problems else []

    def _non_finite(self) -> dict[int, str]:
        return {
            row: f"its {name} holds NaN or infinity: {array[row]}"
            for name, array in self._floats.items()
            for row in np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1)).tolist()
        }
