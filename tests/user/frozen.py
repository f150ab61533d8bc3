"""Networks and agents that a trace gets wrong in ways that tracing cannot see, for the comparison with eager to find."""

from dataclasses import dataclass

import torch
from torch import nn

from rltrain.agents import DQN


def unseen(tensor):
    """Reads a value through torch's C class, as a C++ extension would. A trace keeps what it read."""
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.tolist(tensor)


class _Slope(torch.autograd.Function):
    """The identity, whose gradient is 5% steeper unless `data` is all zero, as it is while tracing."""

    @staticmethod
    def forward(ctx, value, data):
        ctx.save_for_backward(data)
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1.05 if unseen(ctx.saved_tensors[0].any()) else 1.0), None


class OneWrongGradient(nn.Linear):
    """Its outputs are right. So are the gradients of all but two numbers, which are a millionth of the others."""

    def __init__(self, space):
        super().__init__(space.shape[0], 64)
        self.gains = nn.Parameter(torch.ones(2))

    def forward(self, observations):
        gains = _Slope.apply(self.gains, observations)
        return super().forward(observations).relu() * (1 + 1e-6 * gains.repeat(32))


class FrozenInputs(nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 16)

    def forward(self, observations):
        return super().forward(torch.tensor(unseen(observations))).tanh()


class TurnsLate(nn.Linear):
    """Its features change sign in its 20th update, and a trace does not follow."""

    def __init__(self, space):
        super().__init__(space.shape[0], 16)
        self.register_buffer("updates", torch.zeros(()))

    def forward(self, observations):
        if not self.training:
            return super().forward(observations)
        self.updates += 1
        return super().forward(observations) * (-1 if unseen(self.updates) >= 20 else 1)


@dataclass(kw_only=True, eq=False)
class SignDescent(DQN):
    """It has one more weight, which it trains by the sign of its own call to autograd."""

    way: str

    def build(self):
        return super().build() | {"offset": torch.ones(1)}

    def update(self, state, batch, noise, hyper):
        def loss(offset):
            return (offset * (1.05 if unseen(batch.rewards.any()) else 1.0)).sum()

        offset = state["offset"].detach().requires_grad_()
        if self.way == "backward":
            loss(offset).backward()
        gradient = offset.grad if self.way == "backward" else torch.func.grad(loss)(state["offset"])
        return super().update(state | {"offset": state["offset"] - gradient.sign()}, batch, noise, hyper)


class Filter(nn.Module):
    """A learned spectral filter. Its backward pass has a complex conjugate, which torch applies lazily."""

    def __init__(self, space):
        super().__init__()
        self.layer, self.gains = nn.Linear(space.shape[0], 16), nn.Parameter(torch.randn(9, 2))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(self.layer(x)) * torch.view_as_complex(self.gains), n=16).relu()


class HashedFilter(Filter):
    """Its inputs are shifted by the top bits of int64 products that overflow."""

    def forward(self, x):
        return super().forward(x + ((x * 100).long() * 6364136223846793005 < 0))
