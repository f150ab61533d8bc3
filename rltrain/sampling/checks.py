"""Finds output that would poison training, whichever engine wrote it."""

import math

import numpy as np

from rltrain.envs.buffers import BatchOutMinimalBuffers
from rltrain.envs.engine import EngineStatus, Fault
from rltrain.envs.spaces import leaf_name
from rltrain.trees import Array, walk


class OutputCheck:
    def __init__(self, out: BatchOutMinimalBuffers) -> None:
        self._out = out
        self._floats = {leaf_name(path): leaf for path, leaf in walk(out.obs) if leaf.dtype.kind == "f"}
        self._floats["reward"] = out.rewards
        self._flat = [array.reshape(-1) for array in self._floats.values()]

    def numbers(self) -> list[Fault]:
        for flat in self._flat:
            # One dot product finds NaN and infinity several times faster than `isfinite(...).all()`.
            if not math.isfinite(np.vdot(flat, flat)):
                return self._find_numbers()
        return []

    def legal_actions(self, live: Array) -> list[Fault]:
        stuck = np.flatnonzero(live & ~self._out.masks.any(axis=1))
        detail = "its action mask allows no action, though its episode goes on."
        return [Fault(int(row), EngineStatus.BAD_OUTPUT, detail) for row in stuck]

    def _find_numbers(self) -> list[Fault]:
        faults = {}
        for name, array in self._floats.items():
            for row in np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1)).tolist():
                faults[row] = Fault(row, EngineStatus.BAD_OUTPUT, f"its {name} holds NaN or infinity: {array[row]}")
        return list(faults.values())
