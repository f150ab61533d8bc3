"""The built-in encoder: a convolution for each image, then dense layers over everything."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Annotated, Any, Literal, TypeAlias, TypeGuard
from unittest import mock

import torch
from torch import Tensor, nn

from rltrain.networks.inputs import ImageSpace
from rltrain.networks.layers import Activation, dense
from rltrain.specs.spaces import Space, space_tree
from rltrain.utils.errors import SettingError, describe
from rltrain.utils.settings import Count, Range
from rltrain.utils.trees import Tree, leaves, tree_map
from rltrain.utils.users_code import HOOKS

EncoderFactory: TypeAlias = Callable[[Space], nn.Module]
Kind: TypeAlias = Literal["auto", "mlp", "minatar", "nature", "impala"]

_SMALLEST_FOR_NATURE, _NATURE_STRIDE = 36, 8
_HIDDEN = {"mlp": [256, 256], "minatar": [128], "nature": [512], "impala": [512]}

LATEST_REVISION = 2
"""Saved weights fit only the architecture that they were trained in. Revision 1 has Nature convolutions with no
padding, critics that use only the `body` of most `Encoder` subclasses, and an `auto` with layer norm in its actor, no
magnified inputs, no weights shared across rows, and no conditioning between discrete dimensions."""
# A context variable, since a user's class may construct an `Encoder` itself, and passes it no revision.
_revision = ContextVar("revision", default=LATEST_REVISION)


@contextlib.contextmanager
def building(revision: int) -> Iterator[None]:
    token = _revision.set(revision)
    try:
        yield
    finally:
        _revision.reset(token)


def is_first_revision() -> bool:
    return _revision.get() == 1


class Encoder(nn.Module):
    def __init__(
        self,
        observation_space: Space,
        kind: Kind = "auto",
        hidden: Sequence[Count] | None = None,
        activation: Activation | None = None,
        layer_norm: bool | None = None,
        width: Annotated[int, Range(1, 64)] = 1,
        spectral_norm: bool = False,
    ) -> None:
        super().__init__()
        parts = leaves(space_tree(observation_space))
        kinds = [_pick(kind, part) for part in parts]
        if kind not in ("auto", *kinds):
            raise SettingError("kind", f"{kind} needs images of a size that this env lacks. Use network=auto.")
        self.body = _Concatenate([_body(k, part, width, spectral_norm) for k, part in zip(kinds, parts, strict=True)])
        self.hidden = _HIDDEN[kinds[0] if len(parts) == 1 else "mlp"] if hidden is None else hidden
        self._has_chosen_hidden = hidden is not None
        self.activation: Activation = activation or "relu"
        self.norm = nn.LayerNorm if layer_norm else None
        self._has_chosen_activation, self._inputs = bool(activation), feature_size(self.body, observation_space)
        self.dense = dense(self._inputs, self.hidden, self.activation, self.norm)
        _mark_as_built(self.body, self.dense)

    def like(self, space: Space) -> "Encoder":
        """An encoder with the same dense layers, for a memory's features. They are small unless the config sizes them."""
        activation = self.activation if self._has_chosen_activation else None
        hidden = self.hidden if self._has_chosen_hidden else [64, 64]
        return Encoder(space, hidden=hidden, activation=activation, layer_norm=self.norm is not None)

    def default_to(self, activation: Activation) -> None:
        """Rebuilds the dense layers, unless the config names an activation or a subclass has changed them."""
        if not self._has_chosen_activation and _has_standard_dense(self):
            self.activation, self.dense = activation, dense(self._inputs, self.hidden, activation, self.norm)
            _mark_as_built(self.dense)

    def drop_norm(self) -> None:
        """Rebuilds the dense layers with no layer norm, unless a subclass has changed them."""
        if self.norm and _has_standard_dense(self):
            self.norm, self.dense = None, dense(self._inputs, self.hidden, self.activation)
            _mark_as_built(self.dense)

    def forward(self, observations: Tree) -> Tensor:
        features: Tensor = self.dense(self.body(observations))
        return features


def can_be_split(encoder: nn.Module) -> TypeGuard[Encoder]:
    """Whether it is just its `body` and then standard dense layers, so that a head may put its own in their place.

    Any other encoder must be called whole, or the user's code would be skipped.
    """
    if not isinstance(encoder, Encoder) or type(encoder).forward is not Encoder.forward:
        return False
    is_intercepted = type(encoder).__call__ is not Encoder.__call__ or "forward" in vars(encoder) or _hooks_of(encoder)
    return is_first_revision() or (not is_intercepted and _has_standard_dense(encoder))


def is_as_built(layer: nn.Module) -> bool:
    """Whether `Encoder` made this layer, and no subclass has since extended, hooked, initialised or frozen it."""
    return is_first_revision() or vars(layer).get("_as_built") == _summary(layer)


def _has_standard_dense(encoder: Encoder) -> bool:
    layers = getattr(encoder, "dense", None)
    return is_first_revision() or (isinstance(layers, nn.Module) and all(map(is_as_built, layers.modules())))


def _mark_as_built(*modules: nn.Module) -> None:
    for layer in (layer for module in modules for layer in module.modules()):
        vars(layer)["_as_built"] = _summary(layer)


def _summary(layer: nn.Module) -> tuple[Any, ...]:
    weights = [(tensor.requires_grad, tensor.sum().item()) for tensor in layer.parameters(recurse=False)]
    return len(list(layer.children())), _hooks_of(layer), *weights


def _hooks_of(module: nn.Module) -> int:
    return sum(len(getattr(module, name)) for name in HOOKS)


def feature_size(encoder: nn.Module, observation_space: Space) -> int:
    """Found by running the encoder, which also gives lazy modules their shapes."""
    example = tree_map(lambda leaf: torch.zeros(2, *leaf.shape), space_tree(observation_space))
    try:
        with torch.no_grad():
            features = encoder.eval()(example)
    except Exception as error:
        shapes = tree_map(lambda tensor: list(tensor.shape), example)
        raise SettingError("network._target_", f"it failed on a batch of shape {shapes}: {describe(error)}") from error
    encoder.train()
    if not (isinstance(features, Tensor) and features.ndim == 2 and len(features) == 2):
        raise SettingError("network._target_", "its forward must return one tensor of shape [batch, features].")
    return features.shape[1]


def _pick(kind: Kind, space: Space) -> str:
    if not isinstance(space, ImageSpace):
        return "mlp"
    fits_nature = min(space.shape[1:]) >= _SMALLEST_FOR_NATURE
    if kind in ("auto", "nature"):
        return "nature" if fits_nature else "minatar"
    return kind


def _body(kind: str, space: Space, width: int, spectral_norm: bool) -> nn.Module:
    shape = space.shape or (1,)
    channels = shape[0]
    layers: list[nn.Module] = []
    if kind == "minatar":
        layers = [nn.Conv2d(channels, 16 * width, 3), nn.ReLU()]
    elif kind == "nature":
        first = 0 if is_first_revision() else _nature_padding(*shape[1:])
        for outputs, size, stride, padding in ((32, 8, 4, first), (64, 4, 2, 0), (64, 3, 1, 0)):
            layers += [nn.Conv2d(channels, outputs * width, size, stride, padding), nn.ReLU()]
            channels = outputs * width
    elif kind == "impala":
        for outputs in (16 * width, 32 * width, 32 * width):
            layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
            layers += [_Residual(outputs, spectral_norm), _Residual(outputs, spectral_norm)]
            channels = outputs
        layers += [nn.ReLU(), nn.AdaptiveMaxPool2d(6)]
    return nn.Sequential(*layers, nn.Flatten())


def _nature_padding(height: int, width: int) -> tuple[int, int]:
    """The three convolutions read 36 + 8k pixels of a side and drop the rest, so pad each side up to such a length."""
    rows, columns = ((_SMALLEST_FOR_NATURE - side) % _NATURE_STRIDE for side in (height, width))
    return math.ceil(rows / 2), math.ceil(columns / 2)


class _Concatenate(nn.Module):
    def __init__(self, bodies: Sequence[nn.Module]) -> None:
        super().__init__()
        self.bodies = nn.ModuleList(bodies)

    def forward(self, observations: Tree) -> Tensor:
        features: list[Tensor] = [body(part) for body, part in zip(self.bodies, leaves(observations), strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)


class _Residual(nn.Module):
    """The block of Espeholt et al. (2018)."""

    def __init__(self, channels: int, spectral_norm: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(2):
            convolution = nn.Conv2d(channels, channels, 3, padding=1)
            self.layers.append(nn.ReLU())
            self.layers.append(nn.utils.parametrizations.spectral_norm(convolution) if spectral_norm else convolution)

    def forward(self, images: Tensor) -> Tensor:
        residual: Tensor = self.layers(images)
        return images + residual


@contextlib.contextmanager
def in_bf16(encoders: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """Runs encoders in bfloat16. Weights, heads, losses and the optimizer stay in float32."""

    def autocast(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(*inputs: Any) -> Tensor:
            with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
                return forward(*inputs).float()

        return run

    # Critics, and CrossQ's actor, call the built-in encoder's body alone.
    modules = [*encoders, *(encoder.body for encoder in encoders if isinstance(encoder, Encoder))]
    with contextlib.ExitStack() as patches:
        for module in modules:
            patches.enter_context(mock.patch.object(module, "forward", autocast(module.forward)))
        yield
