"""The on-policy buffer: one round of steps, with generalised advantage estimates (Schulman et al. 2016)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.inspection.digests import state_digests
from rltrain.specs.actions import ActionLayout
from rltrain.specs.batch import BatchLayout, RolloutBatch, TransitionBatch, aligned_zeros, fields_of
from rltrain.specs.spaces import Space
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.settings import Fraction, Positive, Repeats
from rltrain.utils.trees import Array, tree_map


def advantages_from(td_errors: Array, traces: Array) -> Array:
    """Sums TD errors backwards through [step, env]. A trace is discount times lambda, or 0 at an episode's end."""
    advantages = np.array(td_errors)
    for step in range(len(td_errors) - 2, -1, -1):
        advantages[step] += traces[step] * advantages[step + 1]
    return advantages


class RolloutBuffer:
    """Hands out each round `epochs` times, in shuffled batches."""

    is_on_policy = True
    assess: Callable[[], dict[str, Array]]
    """Set by the learner: the policy's `log_probs`, `values` and `td_errors` for what is in `empty_batch`'s batch."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        seed: int,
        gamma: float,
        gae_lambda: Fraction,
        epochs: Repeats,
        reward_clip: Positive | None,
    ) -> None:
        self._layout = BatchLayout(observation_space, action_space)
        self._mask_size = ActionLayout.of(action_space).mask_size
        self._gamma, self._lambda, self._epochs, self.reward_clip = gamma, gae_lambda, epochs, reward_clip or math.inf
        self._random = np.random.default_rng(seed)
        self._rows: dict[str, Any] = {}
        self._plan = np.zeros((0, 0), np.int64)
        """The rows of each batch still to come. Negative ones only fill up an epoch's last batch."""
        self._own_names = {*vars(self), "_own_names", "_batch", "_size", "assess"}

    def empty_batch(self, n: int, has_masks: bool = False) -> RolloutBatch:
        plain = self._layout.allocate(n, self._mask_size if has_masks else 0, aligned_zeros)
        extra = {name: torch.zeros(n, 1) for name in ("log_probs", "advantages", "returns")}
        batch = RolloutBatch(**fields_of(plain), **extra)
        self._batch, self._size = tree_map(Tensor.numpy, fields_of(batch)), n
        return batch

    @property
    def batches_left(self) -> int:
        return len(self._plan)

    def add_block(self, block: TrajectoryBlock) -> None:
        steps = block.state_dict()
        signs = np.where(steps["same_seat"], self._gamma, -self._gamma)
        steps["discounts"] = np.where(steps["terminated"], 0, signs).astype(np.float32)
        steps["rewards"] = steps["rewards"].clip(-self.reward_clip, self.reward_clip)
        kept = ~steps["dropped"]
        names = ("states", "next_states", "actions", "rewards", "discounts", "masks", "next_masks")
        self._rows = {name: tree_map(lambda array: array[kept], steps[name]) for name in names}
        self._note_rows(steps, kept)
        if not (count := int(kept.sum())):
            return
        assessed = self._assess_all(count)
        td_errors = np.zeros(kept.shape, np.float32)
        td_errors[kept] = assessed["td_errors"]
        # A trace passes unchanged through a step that is no transition, as an opponent's move is.
        traces = np.where(kept, ~steps["truncated"] * steps["discounts"] * self._lambda, 1)
        traces[:-1] *= ~steps["cut_before"][1:]
        advantages = advantages_from(td_errors, traces)[kept]
        del self._rows["next_states"], self._rows["next_masks"]
        self._rows |= {"advantages": advantages, "returns": advantages + assessed["values"]}
        self._rows["log_probs"] = assessed["log_probs"]
        epochs = [self._shuffled(count) for _ in range(self._epochs)]
        self._plan = np.concatenate(epochs)

    def sample(self, n: int, out: TransitionBatch) -> TransitionBatch:
        """Fills the batch that `empty_batch` made."""
        self._fill(self._plan[0])
        self._plan = self._plan[1:]
        return out

    def statistics(self, batch: TransitionBatch | None = None) -> dict[str, float]:
        return {"size": float(len(self._rows.get("rewards", ())))}

    def unsaved_state(self) -> dict[str, str]:
        return state_digests([self], self._own_names)

    def state_to_save(self) -> dict[str, Any]:
        return self.state_views()

    def state_views(self) -> dict[str, Any]:
        return {"rows": self._rows, "plan": self._plan, "random": self._random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rows, self._plan = tree_map(np.array, state["rows"]), np.array(state["plan"])
        self._random.bit_generator.state = state["random"]

    def _assess_all(self, count: int) -> dict[str, Array]:
        pieces = []
        batches = self._in_order(count)
        for rows in batches:
            self._fill(rows)
            pieces.append(tree_map(np.copy, self.assess()))
        rows = batches.ravel()
        places = np.flatnonzero(rows >= 0)[np.argsort(rows[rows >= 0])]
        return {name: np.concatenate([piece[name] for piece in pieces])[places, 0] for name in pieces[0]}

    def _note_rows(self, steps: dict[str, Any], kept: Array) -> None:
        """For a subclass that needs more of the round."""

    def _in_order(self, count: int) -> Array:
        return self._in_batches(np.arange(count))

    def _shuffled(self, count: int) -> Array:
        return self._in_batches(self._random.permutation(count))

    def _in_batches(self, order: Array) -> Array:
        if missing := -len(order) % self._size:
            order = np.concatenate([order, np.resize(order, missing) - len(order)])
        return order.reshape(-1, self._size)

    def _fill(self, rows: Array) -> None:
        def copy(source: Array, target: Array) -> None:
            target[:] = source.take(rows, 0).reshape(target.shape)

        tree_map(copy, self._rows, self._batch)
        self._batch["weights"][:, 0] = rows >= 0
