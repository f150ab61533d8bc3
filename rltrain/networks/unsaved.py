"""Refuses a network with random weights that no checkpoint would hold, since a loaded policy would draw new ones."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.networks.encoders import EncoderFactory
from rltrain.specs.spaces import Space
from rltrain.utils.errors import SettingError


def refusing_unsaved_weights(factory: EncoderFactory) -> EncoderFactory:
    def build(space: Space) -> nn.Module:
        encoder = factory(space)
        if not (arrays := _unregistered_arrays(encoder)):
            return encoder
        # An unregistered array is a harmless constant if a second instance of the network has the same one.
        with torch.random.fork_rng(devices=[]):
            others = _unregistered_arrays(factory(space))
        if name := next((name for name, content in arrays.items() if others.get(name, content) != content), None):
            raise SettingError(
                "network._target_",
                f"{name} is drawn at random, but is neither a parameter nor a buffer, so it would be neither trained "
                "nor saved. Keep layers in an nn.ModuleList or nn.ModuleDict, and tensors with register_buffer.",
            )
        return encoder

    return build


def _unregistered_arrays(encoder: nn.Module) -> dict[str, Any]:
    """The bytes of each tensor and array in its modules' attributes, and in the containers that those hold."""
    seen = {id(tensor) for tensor in (*encoder.parameters(), *encoder.buffers())}
    found: dict[str, Any] = {}

    def visit(name: str, value: Any) -> None:
        if id(value) in seen or not isinstance(value, Tensor | np.ndarray | nn.Module | dict | list | tuple):
            return
        seen.add(id(value))
        if isinstance(value, nn.Module):
            tensors = dict(value.named_parameters(recurse=False)) | dict(value.named_buffers(recurse=False))
            # Torch's own layers keep nothing else but caches, such as the weight that `weight_norm` computes.
            own = {} if type(value).__module__.startswith("torch.") else vars(value)
            for key, item in (dict(value.named_children()) | tensors | own).items():
                visit(f"{name}.{key}", item)
        elif isinstance(value, dict | list | tuple):
            for index, item in value.items() if isinstance(value, dict) else enumerate(value):
                visit(f"{name}[{index!r}]", item)
        elif isinstance(value, Tensor):
            found[name] = value.detach().to_dense().cpu().to(torch.cdouble).numpy().tobytes()
        elif not value.dtype.hasobject:
            found[name] = value.tobytes()

    visit(type(encoder).__name__, encoder)
    return found
