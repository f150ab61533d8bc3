"""Calls an ordinary `nn.Module` with weights that are passed in."""

from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor, nn

from rltrain.utils.users_code import is_library_code

Weights: TypeAlias = dict[str, Any]
"""`params` holds every trainable number in one flat vector, so that an optimizer step is a handful of operations.
`buffers` holds the module's other tensors, by name."""
Moments: TypeAlias = dict[str, Tensor]

FEATURES, FEATURE_GRADIENT = "features", "feature_gradient"
"""Weights may also hold the features that a memory feeds to their network. `minimize` then adds their gradient."""


class Optimizer(Protocol):
    def step(
        self, params: Tensor, gradient: Tensor, moments: Moments, lr: Tensor, **adam_defaults: float
    ) -> tuple[Tensor, Moments]:
        """A step on flat vectors. `moments` holds `mean` and `square`, shaped like `params`, and the count `steps`."""


class Network:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.optimizer: Optimizer | None = None
        """Unless the agent's `build` sets one, it is the config's."""
        self._may_write_buffers = not all(is_library_code(type(part)) for part in module.modules())
        self._trainable = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._trainable.items()}
        """The parameters in the flat vector, in order."""
        self._sizes = [tensor.numel() for tensor in self._trainable.values()]

    def initial_weights(self) -> Weights:
        everything = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        return {
            "params": torch.cat([tensor.detach().reshape(-1) for tensor in self._trainable.values()]),
            "buffers": {name: t.detach().clone() for name, t in everything.items() if name not in self._trainable},
        }

    def __call__(self, weights: Weights, *inputs: Any) -> Any:
        """The output in evaluation mode. Gradients flow to the inputs only."""
        buffers = weights["buffers"]
        if self._may_write_buffers:
            # A user's module may write to its buffers, but acting and evaluating must not change what is learned.
            buffers = {name: tensor.clone() for name, tensor in buffers.items()}
        return self.run(self.unflatten(weights["params"]) | buffers, inputs, training=False)

    def trainable(self, weights: Weights, training_mode: bool = True) -> "TrainableNetwork":
        return TrainableNetwork(self, weights, training_mode)

    def updated_buffers(self, weights: Weights, *inputs: Any) -> dict[str, Tensor]:
        """The buffers after a pass in training mode, for a loss that was computed in evaluation mode."""
        network = self.trainable(weights)
        if network.buffers:
            network(*inputs)
        return network.buffers

    def unflatten(self, params: Tensor) -> dict[str, Tensor]:
        layers = zip(self.shapes.items(), params.split(self._sizes), strict=True)
        return {name: layer.view(shape) for (name, shape), layer in layers}

    def run(self, tensors: dict[str, Tensor], inputs: tuple[Any, ...], training: bool) -> Any:
        if self.module.training != training:
            self.module.train(training)
        return torch.func.functional_call(self.module, tensors, inputs)


class TrainableNetwork:
    """A network during one update. The weights that it was given stay as they are."""

    def __init__(self, network: Network, weights: Weights, training_mode: bool) -> None:
        self._network, self._training_mode = network, training_mode
        self.optimizer = network.optimizer
        self.params: Tensor = weights["params"]
        self._features: Tensor | None = weights.get(FEATURES)
        self.buffers = {name: tensor.clone() for name, tensor in weights["buffers"].items()}
        self._leaves = {name: t.detach().requires_grad_() for name, t in network.unflatten(self.params).items()}

    def __call__(self, *inputs: Any) -> Any:
        tensors = self._leaves | self.buffers
        output = self._network.run(tensors, inputs, self._training_mode)
        # A module may also update a buffer by assigning to it, which torch writes back into this dict.
        self.buffers = {name: tensors[name].detach() for name in self.buffers}
        return output

    def gradients(self, loss: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The flat gradient of the parameters, and any features with theirs, all from one backward pass."""
        features = [] if self._features is None else [self._features]
        found = list(torch.autograd.grad(loss, [*self._leaves.values(), *features], materialize_grads=True))
        of_features = {FEATURES: features[0], FEATURE_GRADIENT: found.pop()} if features else {}
        return torch.cat([gradient.reshape(-1) for gradient in found]), of_features


def blend(target: Weights, online: Weights, rate: Tensor) -> Weights:
    """A Polyak update of a target network and its buffers. A rate of 1 copies the online network."""

    def move(old: Tensor, new: Tensor) -> Tensor:
        # A constant such as an attention mask may hold infinity, which interpolates to NaN.
        moved = old.lerp(new, rate) if old.is_floating_point() else new
        return torch.where((old == new) | (rate == 0), old, moved)

    buffers = {name: move(old, online["buffers"][name]) for name, old in target["buffers"].items()}
    return {"params": target["params"].lerp(online["params"], rate), "buffers": buffers}
