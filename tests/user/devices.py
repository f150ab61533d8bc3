"""The device's code paths, on the CPU and on any GPU."""

import functools

import pytest
import torch

from rltrain import ReplayBuffer, TransitionBatch
from rltrain.replay.device import DeviceReplay
from rltrain.specs.batch import fields_of
from rltrain.utils.errors import DivergedError
from rltrain.utils.trees import tree_map

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_gpu = [pytest.mark.gpu, needs_gpu]
DEVICES = ["cpu", pytest.param("cuda", marks=on_gpu)]
REPLAYS = ["numba", *DEVICES]


class Stepwise(DeviceReplay):
    """Answers as the host's replay does: with tensors on the CPU, and at once when an error is not finite."""

    def sample(self, n):
        return TransitionBatch(**tree_map(torch.Tensor.cpu, fields_of(super().sample(n))))

    def update_priorities(self, indices, td_errors):
        super().update_priorities(indices, td_errors)
        if self.has_diverged:
            raise DivergedError("A TD error is NaN or infinite.")


def replay_class(kind):
    return ReplayBuffer if kind == "numba" else functools.partial(Stepwise, device=torch.device(kind))
