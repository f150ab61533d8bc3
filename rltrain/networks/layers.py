"""Layers that torch lacks, and stacks of dense ones."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from rltrain.networks.noise import Noise
from rltrain.system.resources import check_memory
from rltrain.utils.errors import SettingError

Activation: TypeAlias = Literal["relu", "tanh", "silu", "elu"]
_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "silu": nn.SiLU, "elu": nn.ELU}
_MOST_LAYERS = 256
# A weight is also in the state, the target network, two moments, the gradient, and their new values.
_BYTES_PER_WEIGHT = 40


def dense(
    inputs: int,
    widths: Sequence[int],
    activation: Activation = "relu",
    norm: Callable[[int], nn.Module] | None = None,
) -> nn.Sequential:
    _check_size(inputs, widths)
    layers = nn.Sequential()
    for before, after in itertools.pairwise([inputs, *widths]):
        layers.extend([nn.Linear(before, after), *([norm(after)] if norm else []), _ACTIVATIONS[activation]()])
    return layers


def renormalized(inputs: int, widths: Sequence[int], activation: Activation) -> nn.Sequential:
    """CrossQ's stack. As its authors have it, each normalisation follows its activation."""
    _check_size(inputs, widths)
    layers = nn.Sequential(BatchRenorm(inputs))
    for before, after in itertools.pairwise([inputs, *widths]):
        layers.extend([*dense(before, [after], activation), BatchRenorm(after)])
    return layers


def _check_size(inputs: int, widths: Sequence[int]) -> None:
    if len(widths) > _MOST_LAYERS:
        raise SettingError("network.hidden", f"may have at most {_MOST_LAYERS} layers, not {len(widths)}.")
    weights = sum(before * after for before, after in itertools.pairwise([inputs, *widths]))
    check_memory("network.hidden", f"layers of {list(widths)} over {inputs:,} inputs", _BYTES_PER_WEIGHT * weights)


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise (Fortunato et al. 2018). A `sigma` of 0 makes it a plain linear layer."""

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        check_memory("network.hidden", f"a head of {inputs:,} by {outputs:,}", _BYTES_PER_WEIGHT * inputs * outputs)
        super().__init__(inputs, outputs)
        self._is_noisy = sigma > 0
        if self._is_noisy:
            self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma / math.sqrt(inputs)))
            self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma / math.sqrt(inputs)))

    def forward(self, input: Tensor, noise: Noise | None = None) -> Tensor:
        if noise is None or not self._is_noisy:
            return super().forward(input)
        drawn = noise.normal(self.in_features + self.out_features)
        incoming, outgoing = (drawn.sign() * drawn.abs().sqrt()).split([self.in_features, self.out_features])
        weight = torch.addcmul(self.weight, self.weight_sigma, outgoing.outer(incoming))
        return nn.functional.linear(input, weight, torch.addcmul(self.bias, self.bias_sigma, outgoing))


class BatchRenorm(nn.Module):
    """Batch renormalisation (Ioffe 2017). For its first `warm_up` batches it is batch normalisation."""

    mean: Tensor
    variance: Tensor
    batches: Tensor

    def __init__(self, size: int, momentum: float = 0.01, warm_up: int = 100_000) -> None:
        super().__init__()
        self._momentum, self._warm_up = momentum, warm_up
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, batch: Tensor) -> Tensor:
        running_scale = (self.variance + 1e-3).rsqrt()
        if not self.training:
            return torch.addcmul(self.bias, batch - self.mean, running_scale * self.weight)
        mean = batch.mean(0)
        centred = batch - mean
        variance = centred.square().mean(0)
        scale = (variance + 1e-3).rsqrt()
        with torch.no_grad():
            is_warm = self.batches >= self._warm_up
            ratio = torch.where(is_warm, (running_scale / scale).clamp(1 / 3, 3), 1.0)
            shift = torch.where(is_warm, ((mean - self.mean) * running_scale).clamp(-5, 5), 0.0)
            # A plain mean at first, or the initial statistics would persist for hundreds of batches.
            rate = self.batches.add_(1).reciprocal().clamp(min=self._momentum)
            self.mean.lerp_(mean, rate)
            self.variance.lerp_(variance, rate)
        return torch.addcmul(self.bias + shift * self.weight, centred, scale * ratio * self.weight)
