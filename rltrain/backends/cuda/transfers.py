"""Copies between host tensors and their twins on a device, through pinned memory and with no needless wait."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 256
# The host may run this far ahead of the device.
_MOST_CALLS, _MOST_BYTES = 64, 2**26


class Upload:
    """All tensors go up as one block, on a stream of its own, while the device still works on earlier calls."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        starts = [0, *itertools.accumulate(-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)]

        def views_of(block: Tensor) -> list[Tensor]:
            spans = zip(starts, tensors, strict=False)
            return [block[start : start + t.nbytes].view(t.dtype).view(t.shape) for start, t in spans]

        self._block = torch.zeros(starts[-1], dtype=torch.uint8, device=device)
        self.twins = dict(zip(map(id, tensors), views_of(self._block), strict=True))
        self._arrays = [tensor.numpy() for tensor in tensors]
        self._backend: Any = torch.get_device_module(device)
        self._stream, turns = self._backend.Stream(), []
        for _ in range(max(2, min(_MOST_CALLS, _MOST_BYTES // max(1, starts[-1])))):
            pinned = _pinned_like(self._block)
            views = [view.numpy() for view in views_of(pinned)]
            turns.append((views, pinned, torch.empty_like(self._block), self._backend.Event()))
        self._turns = itertools.cycle(turns)
        # The new blocks may reuse memory that another stream is still reading.
        self._backend.synchronize()

    def __call__(self) -> None:
        if not self._arrays:
            return
        views, pinned, landing, has_been_read = next(self._turns)
        has_been_read.synchronize()
        for view, array in zip(views, self._arrays, strict=True):
            view[...] = array
        with self._backend.stream(self._stream):
            landing.copy_(pinned, non_blocking=True)
        self._backend.current_stream().wait_stream(self._stream)
        self._block.copy_(landing)
        has_been_read.record()


class Download:
    """If `is_late`, it delivers the previous call's results, so the host need not wait for the work just sent."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device, is_late: bool) -> None:
        self.twins = {id(tensor): tensor.to(device, copy=True) for tensor in tensors}
        self._arrays = [tensor.numpy() for tensor in tensors]
        backend: Any = torch.get_device_module(device)
        self._turns = [
            ([_pinned_like(t).copy_(t) for t in self.twins.values()], backend.Event()) for _ in range(1 + is_late)
        ]

    def __call__(self) -> None:
        if not self._arrays:
            return
        pinned, has_arrived = self._turns[0]
        for target, twin in zip(pinned, self.twins.values(), strict=True):
            target.copy_(twin, non_blocking=True)
        has_arrived.record()
        self._turns.reverse()
        pinned, has_arrived = self._turns[0]
        has_arrived.synchronize()
        for array, source in zip(self._arrays, pinned, strict=True):
            array[...] = source.numpy()


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
