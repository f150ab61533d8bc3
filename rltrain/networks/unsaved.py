"""Refuses a network with random weights that no checkpoint would hold, since a loaded policy would draw new ones."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.inspection.digests import Digests
from rltrain.inspection.walker import Walker
from rltrain.networks.encoders import EncoderFactory
from rltrain.specs.spaces import Space
from rltrain.utils.errors import SettingError
from rltrain.utils.users_code import is_library_code


def refusing_unsaved_weights(factory: EncoderFactory) -> EncoderFactory:
    def build(space: Space) -> nn.Module:
        encoder = factory(space)
        if not (arrays := _unregistered_arrays(encoder)):
            return encoder
        # An unregistered array is a harmless constant if a second instance of the network has the same one.
        with torch.random.fork_rng(devices=[]):
            others = _unregistered_arrays(factory(space))
        if name := next((name for name, digest in arrays.items() if others.get(name, digest) != digest), None):
            raise SettingError(
                "network._target_",
                f"{name} holds numbers that are drawn at random, and are neither parameters nor buffers, so they would "
                "not be saved. Keep layers in an nn.ModuleList or nn.ModuleDict, and tensors with register_buffer.",
            )
        return encoder

    return build


class _HeldValues(Walker):
    def is_own(self, code: Any) -> bool:
        return False

    def ignored_attributes(self, value: Any) -> Collection[str]:
        # Besides their weights, torch's layers keep only caches, such as the one that `weight_norm` computes.
        attributes = set(getattr(value, "__dict__", ())) if is_library_code(type(value)) else set()
        return attributes - {"_modules", "_parameters", "_buffers"}


def _unregistered_arrays(encoder: nn.Module) -> dict[str, str]:
    """A digest of the tensors and arrays under each attribute of its modules."""
    registered = {id(tensor): tensor for tensor in (*encoder.parameters(), *encoder.buffers())}
    found = (walker := _HeldValues()).walk(encoder.named_modules(prefix=type(encoder).__name__), registered)
    return Digests(walker).by_name((name, value) for name, value, _ in found if isinstance(value, Tensor | np.ndarray))
