"""A vector env's autoreset mode, and the checks that its steps agree with that mode."""

import operator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorRewardWrapper

from rltrain.envs.engine import BadOutputError
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.utils.trees import Array, Tree, descend, tree_map, walk
from rltrain.utils.users_code import is_library_code

# Gymnasium's key, its key before 1.0, and Stable-Baselines3's.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_SAME_STEP_HINT = (
    "If it resets an env in the step that ends its episode, set metadata['autoreset_mode'] to "
    "gymnasium.vector.AutoresetMode.SAME_STEP, and give the episode's last observation in info['final_obs']."
)


class Autoreset:
    def __init__(self, layers: list[Any]) -> None:
        """`layers` are the vector wrappers from the outermost in, and then the vector env."""
        # The attribute comes first because `metadata` is shared by every instance of a class.
        declared = getattr(layers[0], "autoreset_mode", None) or layers[0].metadata.get("autoreset_mode")
        self.mode = AutoresetMode(declared or AutoresetMode.NEXT_STEP)
        self._stated = f"its autoreset_mode is {self.mode.name}" + ("" if declared else " (since it declares none)")
        # A wrapper that shifts rewards shifts a reset step's 0 too.
        self._reset_may_pay = bool(declared) and any(
            isinstance(layer, VectorRewardWrapper) or not is_library_code(type(layer)) for layer in layers[:-1]
        )

    def check_reset_step(self, is_resetting: Array, out: BatchOutMinimalBuffers) -> None:
        """The step that next-step autoreset spends on a reset is not stored, so it must be no transition."""
        if not is_resetting.any():
            return
        if not self._reset_may_pay and (paid := out.rewards[is_resetting & (out.rewards != 0)]).size:
            sign = f"paid {paid[0]:g}"
        elif (out.terminated | out.truncated)[is_resetting].any():
            sign = "ended an episode too"
        else:
            return
        raise BadOutputError(
            f"{self._stated}, but the step after an episode's end {sign}, and so was no reset. {_SAME_STEP_HINT} "
            "If it waits to be reset, set AutoresetMode.DISABLED."
        )

    def final_observation(self, row: int, info: dict[str, Any], out: BatchOutMinimalBuffers) -> Tree:
        """The last observation of the episode that `row` has just ended, or `None` if `out` holds it already."""
        key = next((key for key in _FINAL_KEYS if key in info and info.get(f"_{key}", {row: True})[row]), None)
        final = None if key is None else _of_row(info[key], row)
        if self.mode is AutoresetMode.SAME_STEP:
            if final is None:
                raise BadOutputError(
                    f"{self._stated}, but an episode ended with no info['final_obs']. Give the episode's last "
                    "observation there. If it resets an env only in the following step, set AutoresetMode.NEXT_STEP."
                )
            return final
        if final is not None and not _is_in_output(final, row, out):
            raise BadOutputError(
                f"{self._stated}, but an episode ended with an info[{key!r}] that is not the step's observation. "
                f"{_SAME_STEP_HINT}"
            )
        return None


def _of_row(finals: Any, row: int) -> Tree:
    """`finals` has an observation for each env, or is one batched observation."""
    return tree_map(operator.itemgetter(row), finals) if isinstance(finals, dict) else finals[row]


def _is_in_output(final: Tree, row: int, out: BatchOutMinimalBuffers) -> bool:
    return all(np.array_equal(np.asarray(descend(final, path), leaf.dtype), leaf[row]) for path, leaf in walk(out.obs))
