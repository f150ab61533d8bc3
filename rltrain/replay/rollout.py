"""The on-policy buffer: one round of steps, with generalised advantage estimates (Schulman et al. 2016)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.inspection.digests import state_digests
from rltrain.specs.batch import (
    MEMORIES,
    NEXT_MEMORIES,
    BatchLayout,
    RolloutBatch,
    aligned_zeros,
    fields_of,
    new_sequences,
)
from rltrain.specs.spaces import Space
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.settings import Fraction, Positive, Repeats
from rltrain.utils.trees import Array, assign, tree_map

LENGTH = 32


class RolloutBuffer:
    """Hands out each round `epochs` times, in shuffled batches.

    With a `memory_size`, batches are made of sequences of `LENGTH` steps of one env. Each is unrolled from the memory
    of its first step, which is cleared wherever an episode begins, as it was in acting. With a `history_size`,
    `batch.extras` has the carries that were recorded before and after each step.
    """

    is_on_policy, memory_size, history_size = True, 0, 0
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
        num_envs: int = 1,
        frame_stack: int = 1,
    ) -> None:
        """The last two are unused. A run gives them to every buffer, and a subclass passes them on."""
        subclass_names = set(vars(self))
        self._observation_space, self._layout = observation_space, BatchLayout(observation_space, action_space)
        self._gamma, self._lambda, self._epochs, self.reward_clip = gamma, gae_lambda, epochs, reward_clip or math.inf
        self._random = np.random.default_rng(seed)
        self._rows: dict[str, Any] = {}
        self._plan = np.zeros((0, 0), np.int64)
        """The rows of each batch still to come. Negative ones only fill up an epoch's last batch."""
        self._own_names = {*vars(self), "_own_names", "_batch", "assess", "memory_size", "history_size"}
        self._own_names -= subclass_names

    def empty_batch(self, n: int, has_masks: bool = False) -> RolloutBatch:
        """With a memory, `n` is rounded up to whole sequences."""
        n += -n % LENGTH if self.memory_size else 0
        plain = self._layout.allocate(n, has_masks * self._layout.mask_size, aligned_zeros)
        extra = {name: torch.zeros(n, 1) for name in ("log_probs", "advantages", "returns")}
        batch = RolloutBatch(**fields_of(plain), **extra)
        if self.memory_size:
            batch.sequences = new_sequences(self._observation_space, batch, LENGTH, n // LENGTH, self.memory_size)
            batch.sequences["steps"][:] = batch.sequences["last_steps"][:] = torch.arange(n)
        if self.history_size:
            batch.extras = {name: torch.zeros(n, self.history_size) for name in (MEMORIES, NEXT_MEMORIES)}
        self._batch = tree_map(Tensor.numpy, fields_of(batch) | (batch.extras or {}))
        if self.memory_size:
            self._batch[MEMORIES] = self._batch["sequences"][MEMORIES].reshape(n, -1)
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
        self._rows |= {name: steps[name][kept] for name in self._batch.keys() & block.extras.keys()}
        if not (count := int(kept.sum())):
            return
        groups = self._sequences_of(kept) if self.memory_size else np.arange(count)[:, None]
        assessed = self._assess_all(self._in_batches(groups))
        td_errors = np.zeros(kept.shape, np.float32)
        td_errors[kept] = assessed["td_errors"]
        # A trace is discount times lambda, or 0 at an episode's end. It passes unchanged through a step that is no
        # transition, as an opponent's move is.
        traces = np.where(kept, ~steps["truncated"] * steps["discounts"] * self._lambda, 1)
        traces[:-1] *= ~steps["cut_before"][1:]
        for step in range(len(td_errors) - 2, -1, -1):
            td_errors[step] += traces[step] * td_errors[step + 1]
        advantages = td_errors[kept]
        del self._rows["next_states"], self._rows["next_masks"]
        self._rows |= {"advantages": advantages, "returns": advantages + assessed["values"]}
        self._rows["log_probs"] = assessed["log_probs"]
        self._plan = np.concatenate([self._in_batches(self._random.permutation(groups)) for _ in range(self._epochs)])

    def sample(self, n: int, out: Any) -> Any:
        """Fills the batch that `empty_batch` made."""
        self._fill(self._plan[0])
        self._plan = self._plan[1:]
        return out

    def statistics(self, batch: object = None) -> dict[str, float]:
        return {"size": float(len(self._rows.get("rewards", ())))}

    def unsaved_state(self) -> dict[str, str]:
        return state_digests([self], self._own_names)

    def state_to_save(self) -> dict[str, Any]:
        return self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows, "plan": self._plan, "random": self._random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rows, self._plan = tree_map(np.array, state["rows"]), np.array(state["plan"])
        self._random.bit_generator.state = state["random"]

    def _assess_all(self, batches: Array) -> dict[str, Array]:
        results = []
        for rows in batches:
            self._fill(rows)
            results.append(tree_map(np.copy, self.assess()))
        rows = batches.ravel()
        places = np.flatnonzero(rows >= 0)[np.argsort(rows[rows >= 0])]
        return {name: np.concatenate([result[name] for result in results])[places, 0] for name in results[0]}

    def _sequences_of(self, kept: Array) -> Array:
        """The rows of each sequence. Each env's last one is padded with -1."""
        rows = np.cumsum(kept).reshape(kept.shape) - 1
        by_env = [own[is_kept] for own, is_kept in zip(rows.T, kept.T, strict=True)]
        padded = [np.pad(own, (0, -len(own) % LENGTH), constant_values=-1) for own in by_env]
        return np.concatenate(padded).reshape(-1, LENGTH)

    def _in_batches(self, groups: Array) -> Array:
        """`groups` has the rows that stay together: a sequence's, or a single one. A batch is ordered by step."""
        size, length = len(self._batch["rewards"]), groups.shape[1]
        rows = np.pad(groups, ((0, -len(groups) % (size // length)), (0, 0)), constant_values=-1)
        # Padding repeats many different rows, so that a batch norm does not see one of them over and over.
        count = np.count_nonzero(is_padding := rows < 0)
        if self.memory_size:
            rows[is_padding] -= np.arange(count) % (rows.max() + 1)
        else:
            rows[is_padding] = np.resize(groups, count) - len(groups)
        return rows.reshape(-1, size // length, length).swapaxes(1, 2).reshape(-1, size)

    def _fill(self, rows: Array) -> None:
        def copy(source: Array, target: Array) -> None:
            target[:] = source.take(rows, 0).reshape(target.shape)

        batch = self._batch
        tree_map(copy, self._rows, batch)
        batch["weights"][:, 0] = rows >= 0
        if sequences := batch["sequences"]:
            states = tree_map(lambda part: part.reshape(LENGTH, -1, *part.shape[1:]), batch["states"])
            assign((sequences["states"], sequences["last_actions"]), (states, batch["actions"]))
