"""Encoders in bfloat16. Weights, heads, losses and the optimizer stay in float32."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.networks.encoders import Encoder


@contextlib.contextmanager
def in_bf16(encoders: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    def autocast(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(*inputs: Any) -> Tensor:
            with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
                return forward(*inputs).float()

        return run

    # Critics, and CrossQ's actor, call the built-in encoder's body alone.
    modules = [*encoders, *(encoder.body for encoder in encoders if isinstance(encoder, Encoder))]
    for module in modules:
        module.forward = autocast(module.forward)
    try:
        yield
    finally:
        for module in modules:
            del module.forward
