"""Drives the weights of useless inputs to 0, so that their noise reaches neither the values nor the actions."""

import math

import torch
from torch import Tensor

from rltrain.networks.encoders import is_first_revision
from rltrain.networks.functional import Network, Weights
from rltrain.networks.magnified import holds_measurements
from rltrain.specs.spaces import Space, space_tree
from rltrain.utils.trees import leaves
from rltrain.utils.users_code import is_library_code

# An input whose weights are at least this share of the largest input's has no penalty.
_KNEE = 0.5
_STRENGTH = 0.15
# A few useless inputs do little harm, so the penalty grows with the number of inputs, up to this many.
_MANY_INPUTS = 48


class InputLayers:
    """A network's first layers, whose inputs are the observation, then `actions` numbers, and then its `components`.

    It leaves alone a user's layers, a team's, and any that read categories or pixels, which may matter but be seldom on.
    """

    def __init__(self, network: Network, space: Space, actions: int, components: int) -> None:
        parts = leaves(space_tree(space))
        is_own = all(is_library_code(type(part)) for part in network.module.modules()) and not is_first_revision()
        self._network, self._names = network, []
        if is_own and all(map(holds_measurements, parts)):
            self._names = [name for name in network.shapes if name.endswith((".layers.0.weight", ".dense.0.weight"))]
        self._observed = sum(math.prod(part.shape) for part in parts)
        self._groups = [(0, self._observed), *([(self._observed + actions, components)] if components else [])]

    def pruned(self, weights: Weights, lr: Tensor) -> Weights:
        """A proximal step of the group lasso (Yuan and Lin 2006), with a group for each input.

        The penalty fades for the inputs that matter most, so that it does not bias them (Zhang 2010). Actions have
        none, since their effect on a value is always small beside the state's.
        """
        if not self._names:
            return weights
        layers = self._network.unflatten(params := weights["params"].clone())
        rate = lr * (_STRENGTH * min(1, self._observed / _MANY_INPUTS))
        for name in self._names:
            norms = layers[name].square().mean(0).sqrt() + 1e-8
            pulls = torch.zeros_like(norms)
            for start, size in self._groups:
                own = norms[start : start + size]
                pulls[start : start + size] = rate * (1 - own / (_KNEE * own.amax())).clamp(min=0)
            layers[name].mul_((1 - pulls / norms).clamp(min=0))
        return weights | {"params": params}
