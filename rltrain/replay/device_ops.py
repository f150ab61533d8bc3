"""What `kernels` does, as pure torch functions of fixed shapes, which a CUDA graph can hold."""

import torch
from torch import Tensor

from rltrain.replay.kernels import EPISODE_END, SEAT_CHANGES, TERMINATED

INDEX, REWARD, NEXT_FRAME, FLAGS = range(4)
"""The columns of the table of steps, which is float64."""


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
