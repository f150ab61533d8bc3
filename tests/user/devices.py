"""The device's code paths, on the CPU and on any GPU."""

import functools

import pytest
import torch

from rltrain import ReplayBuffer
from rltrain.errors import DivergedError
from rltrain.replay.device import DeviceReplay
from rltrain.trees import tree_map

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_gpu = [pytest.mark.gpu, needs_gpu]
DEVICES = ["cpu", pytest.param("cuda", marks=on_gpu)]
REPLAYS = ["numba", *DEVICES]


class Stepwise(DeviceReplay):
    """Runs the draw and the priority update one at a time, as the host's replay does."""

    def sample(self, n):
        batch = self.empty_batch(n, bool(self._frames.mask_size))
        super().sample(n, batch)
        draw, _ = self.steps_around(batch, None)
        draw.moved({id(self._feed): self._feed.to(self._device)}, {}).run_eagerly()
        return type(batch)(**{name: _to_cpu(part) for name, part in draw.outputs.items()})

    def update_priorities(self, indices, td_errors):
        batch = self.empty_batch(len(indices))
        batch.indices[:] = torch.as_tensor(indices)
        errors = torch.as_tensor(td_errors, dtype=torch.float64, device=self._device)
        self.steps_around(batch, errors)[1].run_eagerly()
        super().update_priorities(indices, td_errors)
        if self.has_diverged:
            raise DivergedError("A TD error is NaN or infinite.")


def _to_cpu(tree):
    return tree_map(torch.Tensor.cpu, tree)


def replay_class(kind):
    return ReplayBuffer if kind == "numba" else functools.partial(Stepwise, device=torch.device(kind))
