"""The device's code paths, on the CPU and on any GPU."""

import functools

import pytest
import torch

from rltrain import ReplayBuffer, TransitionBatch
from rltrain.replay.device import DeviceReplay
from rltrain.specs.batch import fields_of
from rltrain.utils.errors import DivergedError
from rltrain.utils.trees import assign, tree_map

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_gpu = [pytest.mark.gpu, needs_gpu]
DEVICES = ["cpu", pytest.param("cuda", marks=on_gpu)]
REPLAYS = ["numba", *DEVICES]


class Stepwise(ReplayBuffer):
    """Runs the device's two steps one at a time, and answers as the host's replay does."""

    def __init__(self, *arguments, device, **settings):
        super().__init__(*arguments, **settings)
        self.on_device, self.device = DeviceReplay(self, device), device

    def sample(self, n):
        batch = self.on_device.empty_batch(n, bool(self.ring.frames.mask_size))
        self.on_device.sample(n, batch)
        draw, _ = self.on_device.steps_around(batch, batch.rewards)
        draw.moved({id(draw.inputs["feed"]): draw.inputs["feed"].to(self.device)}, {}).run_eagerly()
        return TransitionBatch(**tree_map(torch.Tensor.cpu, fields_of(batch)))

    def update_priorities(self, indices, td_errors):
        self.on_device.copy_changes()
        indices, td_errors = torch.as_tensor(indices), torch.as_tensor(td_errors, dtype=torch.float64).detach()
        assign(
            self.on_device.priorities, self.on_device.reprioritized(indices.to(self.device), td_errors.to(self.device))
        )
        self.sampler.updates += 1
        if self.on_device.has_diverged:
            raise DivergedError("A TD error is NaN or infinite.")

    def state_views(self):
        self.on_device.fetch_priorities()
        return super().state_views()

    def load_state_dict(self, state):
        self.on_device.load_state_dict(state)


def replay_class(kind):
    return ReplayBuffer if kind == "numba" else functools.partial(Stepwise, device=torch.device(kind))
