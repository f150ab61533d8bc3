"""One block of memory for all of a program's intermediate results, so that a call allocates nothing."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from rltrain.backends.native.operations import storage_of

_CACHE_LINE = 64
# Buffers that lie a power of two apart compete for the same lines of the cache.
_GAP = 3 * _CACHE_LINE


class Arena:
    def __init__(self, sizes: dict[int, int], uses: Sequence[Iterable[int]]) -> None:
        """`uses` has each stage's storages. A new one reuses the most recently freed block, which is still cached."""
        stages = [[storage for storage in dict.fromkeys(used) if storage in sizes] for used in uses]
        last_use = {storage: position for position, stage in enumerate(stages) for storage in stage}
        free: defaultdict[int, list[int]] = defaultdict(list)
        self._offsets: dict[int, int] = {}
        end = 0
        for position, stage in enumerate(stages):
            for storage in stage:
                if storage not in self._offsets:
                    if not free[size := sizes[storage]]:
                        free[size].append(end)
                        end += -(-size // _CACHE_LINE) * _CACHE_LINE + _GAP
                    self._offsets[storage] = free[size].pop()
            for storage in stage:
                if last_use[storage] == position:
                    free[sizes[storage]].append(self._offsets[storage])
        self._memory = torch.zeros(end, dtype=torch.uint8)

    def address(self, storage: int) -> int:
        return self._memory.data_ptr() + self._offsets[storage] if storage in self._offsets else storage

    def view(self, storage: int, offset: int, like: Tensor) -> Tensor:
        """`offset` is in bytes."""
        start = (self._offsets[storage] + offset) // like.itemsize
        return self._memory.view(like.dtype).as_strided(like.shape, like.stride(), start)

    def twin(self, tensor: Tensor) -> Tensor:
        """The tensor in which the program has what this one held when it was lowered."""
        if storage_of(tensor) not in self._offsets:
            return tensor
        view = self.view(storage_of(tensor), int(tensor.storage_offset()) * tensor.itemsize, tensor)
        # torch conjugates and negates lazily, with a flag on the view.
        view = view.conj() if tensor.is_conj() else view
        return torch._neg_view(view) if tensor.is_neg() else view
