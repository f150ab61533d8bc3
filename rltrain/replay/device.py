"""Replay that is sampled and re-prioritized on a device, with no word to the host.

The host still stores each step, and the rows that this changes are copied over. So the ring has one writer, and
a checkpoint is the same wherever it was made. Only the priorities have their true values on the device.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.backends.steps import Step
from rltrain.replay import device_ops as ops
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.columns import BatchBase
from rltrain.replay.priorities import Lap
from rltrain.specs.batch import TransitionBatch, fields_of
from rltrain.utils.trees import Array, Tree, assign, tree_map

_BYTES_AT_ONCE = 2**26


class DeviceReplay(ReplayBuffer):
    """A learner runs the draw and the new priorities as `steps_around` its update, in one program."""

    def __init__(self, *arguments: Any, device: torch.device, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.on_move: Callable[[], None] = lambda: None
        """Called when the tables have moved, so that the steps must be bound again."""
        self._device, self._copied_heads = device, self._heads.copy()
        width = math.isqrt(self._size) + 1
        self._priorities = {
            "leaves": torch.zeros(width, width, dtype=torch.float64, device=device),
            # No scalar, since on the CPU `torch.compile` drops writes to a float64 scalar.
            "largest": torch.ones(1, dtype=torch.float64, device=device),
            "has_diverged": torch.zeros((), dtype=torch.bool, device=device),
        }
        self._step_table = torch.zeros(self._size, 4, dtype=torch.float64, device=device)
        self._action_table = self._table_for(self._actions, self._size)
        self._frame_tables: list[Tensor] = []
        self._is_stale = True

    @property
    def has_diverged(self) -> bool:
        """Whether a TD error has been NaN or infinite. Such a batch changes no priority. Asking waits for the device."""
        return bool(self._priorities["has_diverged"])

    def empty_batch(self, n: int, has_masks: bool = False) -> TransitionBatch:
        if has_masks and not self._frames.mask_size:
            self._frames.add_masks(self._mask_size)
        self._copy_changes()
        self._feed = torch.zeros(n + 1, dtype=torch.float64)
        """Uniform numbers, then beta."""
        on_host = fields_of(super().empty_batch(n, has_masks))
        return TransitionBatch(**tree_map(lambda tensor: tensor.to(self._device, copy=True), on_host))

    def steps_around(self, batch: TransitionBatch, td_errors: Tensor) -> tuple[Step, Step]:
        fields, priorities = fields_of(batch), self._priorities
        results = {"indices": batch.indices, "td_errors": td_errors}
        return (
            Step("the draw", lambda feed: self._draw(feed, fields), {"feed": self._feed}, fields, fields),
            Step("the priorities", self._reprioritize, results, priorities, (results, priorities)),
        )

    def feed_draw(self) -> None:
        """Call before each run of the draw's step."""
        self._copy_changes()
        feed = self._feed.numpy()
        self._random.random(out=feed[:-1])
        feed[-1] = self.beta

    def count_priority_update(self) -> None:
        self._priority_updates += 1

    def sample(self, n: int, out: TransitionBatch | None = None) -> TransitionBatch:
        """The draw's step by itself."""
        batch = self.empty_batch(n, bool(self._frames.mask_size))
        self.feed_draw()
        draw, _ = self.steps_around(out or batch, batch.rewards)
        draw.moved({id(self._feed): self._feed.to(self._device)}, {}).run_eagerly()
        return out or batch

    def update_priorities(self, indices: Any, td_errors: Any) -> None:
        """The priorities' step by itself."""
        self._copy_changes()
        on_device = functools.partial(torch.as_tensor, device=self._device)
        assign(self._priorities, self._reprioritize(on_device(indices), on_device(td_errors, dtype=torch.float64)))
        self.count_priority_update()

    def statistics(self, batch: TransitionBatch | None = None) -> dict[str, float]:
        self._fetch_priorities()
        return super().statistics(batch)

    def state_views(self) -> dict[str, Any]:
        self._fetch_priorities()
        return super().state_views()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._copied_heads, self._is_stale = self._all_envs.copy(), True
        self._copy_changes()
        self._priorities["leaves"].view(-1)[: self._size] = self._upload(self._tree.leaves)
        self._priorities["largest"].fill_(self._largest_leaf)

    def _draw(self, feed: Tensor, like: dict[str, Tree]) -> dict[str, Tree]:
        leaves = self._priorities["leaves"]
        slots = ops.draw(leaves, feed[:-1])
        ahead = torch.arange(self.n_step, device=self._device) * self.num_envs
        steps = self._step_table[(slots[:, None] + ahead) % self._size]
        rewards, dones, discounts, last_frames = ops.read_windows(steps, self.gamma, self.reward_clip)
        drawn = {"rewards": rewards, "dones": dones, "discounts": discounts, "indices": steps[:, 0, ops.INDEX].long()}
        drawn["weights"] = ops.importance(leaves, slots, feed[-1], self._weigh_in_batch)
        drawn["actions"] = _rows_of(self._action_table, slots, like["actions"])
        for prefix, addresses in (("", slots), ("next_", last_frames)):
            drawn[f"{prefix}states"], drawn[f"{prefix}masks"] = self._read(addresses, like["states"], like["masks"])
        return drawn

    def _read(self, addresses: Tensor, states: Tree, masks: Tensor | None) -> Tree:
        chain, tables = [addresses], iter(self._frame_tables)
        for _ in range(self._stack - 1):
            chain.insert(0, self._previous[chain[0]].long())
        stacks = torch.stack(chain, dim=1)
        states = tree_map(lambda like: _rows_of(next(tables), stacks, like), states)
        return states, tree_map(lambda like: _rows_of(next(tables), addresses, like), masks)

    def _reprioritize(self, indices: Tensor, td_errors: Tensor) -> dict[str, Tensor]:
        leaves, largest, has_diverged = self._priorities.values()
        alpha, epsilon = self._exponent_and_epsilon
        slots, td_errors = indices % self._size, td_errors.view(-1).double().abs()
        is_sound = td_errors.isfinite().all()
        is_current = (self._step_table[slots, ops.INDEX] == indices) & (leaves.view(-1)[slots] > 0)
        powers = torch.where(is_current & is_sound, Lap(self._min_priority, epsilon)(None, td_errors) ** alpha, 0)
        return {
            "leaves": ops.reprioritized(leaves, slots, powers),
            "largest": torch.maximum(largest, powers.amax()),
            "has_diverged": has_diverged | ~is_sound,
        }

    def _fetch_priorities(self) -> None:
        self._copy_changes()
        self._tree.leaves[:] = self._priorities["leaves"].view(-1)[: self._size].numpy(force=True)
        self._largest_leaf = self._priorities["largest"].item()

    def _append(self, *arguments: Any, **keywords: Any) -> None:
        super()._append(*arguments, **keywords)
        self._is_stale = True

    def _copy_changes(self) -> None:
        if not self._is_stale:
            return
        added = int((self._heads - self._copied_heads).max()) // self.num_envs
        self._copied_heads, self._is_stale = self._heads.copy(), False
        # Behind the new steps, windows have closed. Ahead of them, the oldest steps have expired.
        self._copy_steps(self._slots_between(-added - self.n_step, self._stack))
        columns, tables = self._frames.columns, self._frame_tables
        has_outgrown = len(columns) > len(tables) or self._size + len(columns[0].spare) > len(tables[0])
        if has_outgrown:
            self._allocate_frames()
        slots = self._slots_between(-self._size if has_outgrown else -added - 1, 1)
        self._copy_rows(self._actions, self._action_table, slots)
        addresses = np.concatenate([slots, self._frames.pool_rows_behind(slots)])
        for column, table in zip(self._frames.columns, self._frame_tables, strict=True):
            self._copy_rows(column, table, addresses)
        if self._stack > 1:
            self._previous[self._upload(addresses)] = self._upload(self._frames.previous[addresses])
        if has_outgrown:
            self.on_move()

    def _slots_between(self, first: int, last: int) -> Array:
        """Counted in steps from each env's head."""
        offsets = np.arange(max(first, last - self._size // self.num_envs), last)
        indices = self._heads + self.num_envs * offsets[:, None]
        slots: Array = indices[indices >= 0] % self._size
        return slots

    def _copy_steps(self, slots: Array) -> None:
        steps = self._steps[slots]
        columns = [steps[name] for name in ("index", "reward", "next_frame", "flags")]
        rows = self._upload(np.stack([*columns, self._tree.leaves[slots] > 0, slots], axis=1, dtype=np.float64))
        leaves, places = self._priorities["leaves"].view(-1), rows[:, -1].long()
        earlier = leaves[places]
        was_drawable = (earlier > 0) & (self._step_table[places, ops.INDEX] == rows[:, ops.INDEX])
        leaves[places] = rows[:, -2] * torch.where(was_drawable, earlier, self._priorities["largest"])
        self._step_table[places] = rows[:, :4]

    def _copy_rows(self, column: BatchBase, table: Tensor, addresses: Array) -> None:
        at_once = max(1, _BYTES_AT_ONCE // table[0].nbytes)
        for start in range(0, len(addresses), at_once):
            piece = addresses[start : start + at_once]
            rows = column.sample(piece).reshape(len(piece), -1).view(np.uint8)
            table[self._upload(piece)] = self._upload(rows).view(table.dtype)

    def _allocate_frames(self) -> None:
        """With room for the side pool to grow, since a move means copying everything again."""
        rows = self._size + 2 * len(self._frames.columns[0].spare) + self._size // 16
        for table in self._frame_tables:
            # Bound programs still refer to it, and the device may not have room for two.
            table.untyped_storage().resize_(0)
        self._frame_tables = [self._table_for(column, rows) for column in self._frames.columns]
        self._previous = torch.zeros(rows if self._stack > 1 else 0, dtype=torch.int32, device=self._device)

    def _table_for(self, column: BatchBase, rows: int) -> Tensor:
        """Of the widest integers that fit, which hold any dtype and are the quickest to gather."""
        word = math.gcd(size := column.empty(1).nbytes, 8)
        return torch.zeros(rows, size // word, dtype=getattr(torch, f"int{8 * word}"), device=self._device)

    def _upload(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else tensor


def _rows_of(table: Tensor, addresses: Tensor, like: Tensor) -> Tensor:
    return table[addresses].view(torch.uint8).view(like.dtype).view(like.shape)
