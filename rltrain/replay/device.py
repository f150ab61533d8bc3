"""A copy of a replay buffer on a device, which is sampled and re-prioritized there without waiting for the host.

The host still stores each step, and the rows that this changes are copied over. So the ring has one writer, and
a checkpoint is the same wherever it was made. Only the priorities have their true values on the device.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.backends.steps import Step
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.columns import BatchBase
from rltrain.replay.kernels import EPISODE_END, SEAT_CHANGES, TERMINATED
from rltrain.replay.per import Lap
from rltrain.specs.batch import TransitionBatch, fields_of
from rltrain.utils.trees import Array, Tree, tree_map

_BYTES_AT_ONCE = 2**26
INDEX, REWARD, NEXT_FRAME, FLAGS = range(4)
"""The columns of the table of steps, which is float64."""


class DeviceReplay:
    """A learner runs the draw and the new priorities as `steps_around` its update, in one program."""

    def __init__(self, host: ReplayBuffer, device: torch.device) -> None:
        self._host, self._ring, self._sampler, self._device = host, host.ring, host.sampler, device
        self.on_move: Callable[[], None] = lambda: None
        """Called when the tables have moved, so that the steps must be bound again."""
        self._size, self._copied_heads = host.ring.size, host.ring.all_envs
        self.gamma = host.gamma
        width = math.isqrt(self._size) + 1
        self.priorities = {
            "leaves": torch.zeros(width, width, dtype=torch.float64, device=device),
            # It has one axis, since on the CPU `torch.compile` drops writes to a float64 scalar.
            "largest": torch.ones(1, dtype=torch.float64, device=device),
            "has_diverged": torch.zeros((), dtype=torch.bool, device=device),
        }
        self.has_diverged = self.priorities["has_diverged"]
        """A batch with a NaN or infinite TD error sets this, and changes no priority."""
        self._step_table = torch.zeros(self._size, 4, dtype=torch.float64, device=device)
        self._action_table = self._table_for(host.ring.actions, self._size)
        self._frame_tables: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)

    def empty_batch(self, n: int, has_masks: bool = False) -> TransitionBatch:
        on_host = self._host.empty_batch(n, has_masks)
        if on_host.masks is not None and not self._ring.frames.mask_size:
            self._ring.frames.add_masks(on_host.masks.shape[1])
        self.copy_changes()
        self._feed = torch.zeros(n + 1, dtype=torch.float64)
        """Uniform numbers, then beta."""
        return TransitionBatch(**tree_map(lambda tensor: tensor.to(self._device, copy=True), fields_of(on_host)))

    def steps_around(self, batch: TransitionBatch, td_errors: Tensor) -> tuple[Step, Step]:
        fields, priorities = fields_of(batch), self.priorities
        results = {"indices": batch.indices, "td_errors": td_errors}
        return (
            Step("the draw", lambda feed: self._draw(feed, fields), {"feed": self._feed}, fields, fields),
            Step("the priorities", self.reprioritized, results, priorities, (results, priorities)),
        )

    def sample(self, n: int, out: TransitionBatch) -> None:
        """Only prepares the draw's step, which fills `out` when it next runs."""
        self.copy_changes()
        feed = self._feed.numpy()
        self._sampler.random.random(out=feed[:-1])
        feed[-1] = self._host.beta

    def update_priorities(self, indices: Any, td_errors: Any) -> None:
        """The priorities' step has written them, so only beta's clock is left to advance."""
        self._sampler.updates += 1

    def statistics(self, batch: TransitionBatch | None = None) -> dict[str, float]:
        self.fetch_priorities()
        return self._host.statistics(batch)

    def state_to_save(self) -> dict[str, Any]:
        self.fetch_priorities()
        return self._host.state_to_save()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        ReplayBuffer.load_state_dict(self._host, state)
        self._copy_everything()

    def make_terminal(self, slots: Array) -> None:
        self._change_host(self._host.make_terminal, slots)

    def set_n_step(self, n_step: int) -> None:
        self._change_host(self._host.set_n_step, n_step)

    def _change_host(self, change: Callable[[Any], None], argument: Any) -> None:
        self.fetch_priorities()
        change(argument)
        self._copy_everything()

    def _copy_everything(self) -> None:
        self._copied_heads, self._ring.has_changed = self._ring.all_envs, True
        self.copy_changes()
        self.priorities["leaves"].view(-1)[: self._size] = self._upload(self._sampler.leaves)
        self.priorities["largest"].fill_(self._sampler.largest)

    def fetch_priorities(self) -> None:
        self.copy_changes()
        self._sampler.leaves[:] = self.priorities["leaves"].view(-1)[: self._size].numpy(force=True)
        self._sampler.largest = self.priorities["largest"].item()

    def _draw(self, feed: Tensor, like: dict[str, Tree]) -> dict[str, Tree]:
        leaves = self.priorities["leaves"]
        slots = draw(leaves, feed[:-1])
        ahead = torch.arange(self._ring.n_step, device=self._device) * self._ring.num_envs
        steps = self._step_table[(slots[:, None] + ahead) % self._size]
        rewards, dones, discounts, last_frames = n_step_returns(steps, self.gamma, self._host.reward_clip)
        drawn = {"rewards": rewards, "dones": dones, "discounts": discounts, "indices": steps[:, 0, INDEX].long()}
        drawn["weights"] = importance(leaves, slots, feed[-1], self._sampler.weighs_in_batch)
        drawn["actions"] = _rows_of(self._action_table, slots, like["actions"])
        for prefix, addresses in (("", slots), ("next_", last_frames)):
            drawn[f"{prefix}states"], drawn[f"{prefix}masks"] = self._read(addresses, like["states"], like["masks"])
        return drawn

    def _read(self, addresses: Tensor, states: Tree, masks: Tensor | None) -> Tree:
        chain, tables = [addresses], iter(self._frame_tables)
        for _ in range(self._ring.frame_stack - 1):
            chain.insert(0, self._previous[chain[0]].long())
        stacks = torch.stack(chain, dim=1)
        states = tree_map(lambda like: _rows_of(next(tables), stacks, like), states)
        return states, tree_map(lambda like: _rows_of(next(tables), addresses, like), masks)

    def reprioritized(self, indices: Tensor, td_errors: Tensor) -> dict[str, Tensor]:
        leaves, largest, has_diverged = self.priorities.values()
        rule = self._host.priority or Lap(0, self._sampler.epsilon)
        slots, td_errors = indices % self._size, td_errors.view(-1).double().abs()
        is_sound = td_errors.isfinite().all()
        if self._sampler.relative_floor and not self._host.priority:
            rule, td_errors = Lap(1), self._sampler.relative(td_errors)
        is_current = (self._step_table[slots, INDEX] == indices) & (leaves.view(-1)[slots] > 0)
        powers = torch.where(is_current & is_sound, rule(None, td_errors) ** self._sampler.alpha, 0)
        return {
            "leaves": reprioritized(leaves, slots, powers),
            "largest": torch.maximum(largest, powers.amax()),
            "has_diverged": has_diverged | ~is_sound,
        }

    def copy_changes(self) -> None:
        if not self._ring.has_changed:
            return
        added = int((self._ring.heads - self._copied_heads).max()) // self._ring.num_envs
        self._copied_heads, self._ring.has_changed = self._ring.heads.copy(), False
        # Behind the new steps, n-step returns have become complete. Ahead of them, the oldest steps have expired.
        self._copy_steps(self._slots_between(-added - self._ring.n_step, self._ring.frame_stack))
        columns, tables = self._ring.frames.columns, self._frame_tables
        has_outgrown = len(columns) > len(tables) or self._size + len(columns[0].spare) > len(tables[0])
        if has_outgrown:
            self._allocate_frames()
        slots = self._slots_between(-self._size if has_outgrown else -added - 1, 1)
        self._copy_rows(self._ring.actions, self._action_table, slots)
        addresses = np.concatenate([slots, self._ring.frames.pool_rows_behind(slots)])
        for column, table in zip(self._ring.frames.columns, self._frame_tables, strict=True):
            self._copy_rows(column, table, addresses)
        if self._ring.frame_stack > 1:
            self._previous[self._upload(addresses)] = self._upload(self._ring.frames.previous[addresses])
        if has_outgrown:
            self.on_move()

    def _slots_between(self, first: int, last: int) -> Array:
        """Counted in steps from each env's head."""
        offsets = np.arange(max(first, last - self._size // self._ring.num_envs), last)
        indices = self._ring.heads + self._ring.num_envs * offsets[:, None]
        slots: Array = indices[indices >= 0] % self._size
        return slots

    def _copy_steps(self, slots: Array) -> None:
        steps = self._ring.steps[slots]
        columns = [steps[name] for name in ("index", "reward", "next_frame", "flags")]
        rows = self._upload(np.stack([*columns, self._sampler.leaves[slots] > 0, slots], axis=1, dtype=np.float64))
        leaves, places = self.priorities["leaves"].view(-1), rows[:, -1].long()
        earlier = leaves[places]
        was_drawable = (earlier > 0) & (self._step_table[places, INDEX] == rows[:, INDEX])
        leaves[places] = rows[:, -2] * torch.where(was_drawable, earlier, self.priorities["largest"])
        self._step_table[places] = rows[:, :4]

    def _copy_rows(self, column: BatchBase, table: Tensor, addresses: Array) -> None:
        at_once = max(1, _BYTES_AT_ONCE // table[0].nbytes)
        for start in range(0, len(addresses), at_once):
            chunk = addresses[start : start + at_once]
            rows = column.sample(chunk).reshape(len(chunk), -1).view(np.uint8)
            table[self._upload(chunk)] = self._upload(rows).view(table.dtype)

    def _allocate_frames(self) -> None:
        """With room for the side pool to grow, since a move means copying everything again."""
        rows = self._size + 2 * len(self._ring.frames.columns[0].spare) + self._size // 16
        for table in self._frame_tables:
            # Bound programs still refer to it, and the device may not have room for two.
            table.untyped_storage().resize_(0)
        self._frame_tables = [self._table_for(column, rows) for column in self._ring.frames.columns]
        self._previous = torch.zeros(rows if self._ring.frame_stack > 1 else 0, dtype=torch.int32, device=self._device)

    def _table_for(self, column: BatchBase, rows: int) -> Tensor:
        """Of the widest integers that fit, which hold any dtype and are the quickest to gather."""
        word = math.gcd(size := column.empty(1).nbytes, 8)
        return torch.zeros(rows, size // word, dtype=getattr(torch, f"int{8 * word}"), device=self._device)

    def _upload(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else tensor


def _rows_of(table: Tensor, addresses: Tensor, like: Tensor) -> Tensor:
    # Inductor may store gathered rows by column, and only a flat tensor is sure to allow a view as another dtype.
    return table[addresses].flatten().view(torch.uint8).view(like.dtype).view(like.shape)


# What `kernels` does, as pure torch functions of fixed shapes, which a CUDA graph can hold.
def draw(leaves: Tensor, uniform: Tensor) -> Tensor:
    """Slots in proportion to `leaves`, [blocks, width]. The sums are taken afresh, so they cannot drift."""
    sums = leaves.sum(1)
    blocks, rest = _search(sums.expand(len(uniform), -1), uniform * sums.sum())
    return blocks * leaves.shape[1] + _search(leaves[blocks], rest)[0]


def importance(leaves: Tensor, slots: Tensor, beta: Tensor, within_batch: bool) -> Tensor:
    drawn = leaves.view(-1)[slots]
    smallest = drawn.amin() if within_batch else torch.where(leaves > 0, leaves, torch.inf).amin()
    return ((smallest / drawn) ** beta)[:, None]


def n_step_returns(steps: Tensor, gamma: float, clip: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From [B, n_step] rows of the table: rewards, dones and discounts as [B, 1], and the frame to bootstrap from."""
    flags = steps[..., FLAGS].long()
    ends = (flags & EPISODE_END).sign()
    is_within = ends.cumsum(1) == ends
    signs = 1 - 2 * (flags & SEAT_CHANGES).sign().double()
    after = torch.where(is_within, gamma * signs, 1).cumprod(1)
    before = torch.cat([torch.ones_like(after[:, :1]), after[:, :-1]], dim=1)
    rewards = torch.where(is_within, before * steps[..., REWARD].clamp(-clip, clip), 0).sum(1, keepdim=True)
    last = is_within.sum(1, keepdim=True) - 1
    dones = flags.gather(1, last) & TERMINATED
    return rewards, dones, after[:, -1:] * (1 - dones), steps[..., NEXT_FRAME].gather(1, last)[:, 0].long()


def reprioritized(leaves: Tensor, slots: Tensor, powers: Tensor) -> Tensor:
    """A power of 0 changes nothing. Where a batch names a slot twice, the larger wins."""
    new = leaves.new_zeros(leaves.numel()).scatter_reduce(0, slots, powers, "amax").view_as(leaves)
    return torch.where(new > 0, new, leaves)


def _search(weights: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The last positive weight of each row that begins at or before its target, whatever the rounding."""
    starts = weights.cumsum(1) - weights
    positions = torch.arange(weights.shape[1], device=weights.device)
    found = torch.where((weights > 0) & (starts <= targets[:, None]), positions, 0).amax(1)
    return found, targets - starts.gather(1, found[:, None])[:, 0]
