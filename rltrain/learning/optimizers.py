"""Gradient steps as pure functions of one flat vector. A class of `torch.optim` that has none here runs eagerly."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from rltrain.learning.agent import Hyper, State
from rltrain.networks.functional import Moments, Network, Optimizer, TrainableNetwork, Weights
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import signature
from rltrain.utils.settings import Natural, NonNegative

_Stepped = tuple[Tensor, Moments]
_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


def initial_moments(params: Tensor) -> Moments:
    return {"mean": torch.zeros_like(params), "square": torch.zeros_like(params), "steps": torch.zeros(())}


def initial_state(**networks: Network) -> State:
    """Each network's weights under its name, and its optimizer's moments under `NAME_optimizer`."""
    state = {name: network.initial_weights() for name, network in networks.items()}
    return state | {f"{name}_optimizer": initial_moments(weights["params"]) for name, weights in state.items()}


def adam(
    params: Tensor,
    gradient: Tensor,
    moments: Moments,
    lr: Tensor,
    beta_1: float = 0.9,
    epsilon: float = 1e-8,
    beta_2: float = 0.999,
) -> _Stepped:
    """Kingma and Ba (2015)."""
    # A dead unit's moments decay into denormal numbers, which would slow the rest of the run several times.
    mean = hardshrink(moments["mean"].lerp(gradient, 1 - beta_1), 1e-25)
    square = hardshrink(moments["square"].lerp(gradient * gradient, 1 - beta_2), 1e-30)
    steps = moments["steps"] + 1
    # The bias corrections are folded into two scalars, which saves two passes over the vector.
    root = (-(steps * _log(beta_2)).expm1()).sqrt()
    size = lr * root / (steps * _log(beta_1)).expm1()
    params = torch.addcmul(params, mean / (square.sqrt() + epsilon * root), size)
    return params, {"mean": mean, "square": square, "steps": steps}


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


def minimize(
    loss: Tensor, network: TrainableNetwork, moments: Moments, hyper: Hyper, **options: float
) -> tuple[Weights, Moments, Tensor]:
    """One step of the network's optimizer on a clipped gradient. `options` are the agent's defaults for Adam.

    Returns the new weights and moments, and the norm before clipping.
    """
    gradient, of_features = network.gradients(loss)
    norm = (gradient * gradient).sum().sqrt()
    gradient = gradient * (hyper["max_grad_norm"] / (norm + 1e-6)).clamp(max=1)
    step = network.optimizer.step if network.optimizer else adam
    params, moments = step(network.params, gradient, moments, hyper["lr"], **options)
    return {"params": params, "buffers": network.buffers} | of_features, moments, norm


def optimize(
    name: str, loss: Tensor, network: TrainableNetwork, state: State, hyper: Hyper, **options: float
) -> tuple[State, Tensor]:
    """`minimize` for a network that `initial_state` laid out. Returns the new state and the gradient's norm."""
    weights, moments, norm = minimize(loss, network, state[f"{name}_optimizer"], hyper, **options)
    return state | {name: weights, f"{name}_optimizer": moments}, norm


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """The `optimizer` section's keys that are rltrain's own. The others are `options` of the class `kind`."""

    weight_decay: NonNegative | None = None
    spare_biases_and_norms: bool = False
    schedule: Literal["linear", "cosine"] = "linear"
    warmup_updates: Natural = 0
    kind: type[torch.optim.Optimizer] = torch.optim.Adam
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_traceable(self) -> bool:
        return self.kind in _PURE and self.options.keys() <= _PURE[self.kind][1]

    def build(self, network: Network, device: torch.device) -> Optimizer:
        decays = {name: len(shape) > 1 or not self.spare_biases_and_norms for name, shape in network.shapes.items()}
        if not self.is_traceable:
            return TorchOptimizer(self, network, decays)
        # Constructing torch's class checks the options and gives its default weight decay, but it is slow to import.
        is_plain_adam = self.kind is torch.optim.Adam and not self.options
        defaults = {} if is_plain_adam else self.construct([torch.zeros(1)]).defaults
        rate = defaults.get("weight_decay", 0.0) if self.weight_decay is None else self.weight_decay
        if rate and self.spare_biases_and_norms:
            rates = [torch.full(network.shapes[name], rate if does else 0.0).flatten() for name, does in decays.items()]
            rate = torch.cat(rates).to(device)
        return _PureOptimizer(_PURE[self.kind][0], self.options, rate, is_decoupled=self.kind is torch.optim.AdamW)

    def construct(
        self, params: Any, beta_1: float = 0.9, beta_2: float = 0.999, epsilon: float = 1e-8
    ) -> torch.optim.Optimizer:
        """The arguments after `params` are the agent's defaults for Adam and AdamW."""
        defaults = {"betas": (beta_1, beta_2), "eps": epsilon} if self.kind in _ADAMS else {}
        decay = {} if self.weight_decay is None else {"weight_decay": self.weight_decay}
        # The learning rate is set at each step.
        kind: Callable[..., torch.optim.Optimizer] = self.kind
        return kind(params, lr=1e-3, **decay, **defaults | self.options)


@dataclass(frozen=True)
class _PureOptimizer:
    function: Callable[..., _Stepped]
    options: dict[str, Any]
    decay: Tensor | float
    is_decoupled: bool

    def step(self, params: Tensor, gradient: Tensor, moments: Moments, lr: Tensor, **adam_defaults: float) -> _Stepped:
        if isinstance(self.decay, Tensor) or self.decay:
            if self.is_decoupled:
                params = params - lr * self.decay * params
            else:
                gradient = gradient + self.decay * params
        return self.function(params, gradient, moments, lr, **adam_defaults, **self.options)


def _adam(*step: Any, betas: tuple[float, ...] = (), eps: float | None = None, **defaults: Any) -> _Stepped:
    defaults |= zip(("beta_1", "beta_2"), betas, strict=False)
    defaults |= {} if eps is None else {"epsilon": eps}
    return adam(*step, **defaults)


def _rmsprop(params: Tensor, gradient: Tensor, moments: Moments, lr: Tensor, **options: float) -> _Stepped:
    square = hardshrink(moments["square"].lerp(gradient * gradient, 1 - options.get("alpha", 0.99)), 1e-30)
    scaled = gradient / (square.sqrt() + options.get("eps", 1e-8))
    return _sgd(params, scaled, moments | {"square": square}, lr, **options)


def _sgd(params: Tensor, gradient: Tensor, moments: Moments, lr: Tensor, **options: float) -> _Stepped:
    if momentum := options.get("momentum"):
        moments = moments | {"mean": hardshrink(momentum * moments["mean"] + gradient, 1e-25)}
        gradient = gradient + momentum * moments["mean"] if options.get("nesterov") else moments["mean"]
    return params - lr * gradient, moments | {"steps": moments["steps"] + 1}


_PURE: dict[type, tuple[Callable[..., _Stepped], set[str]]] = {
    torch.optim.Adam: (_adam, {"betas", "eps"}),
    torch.optim.AdamW: (_adam, {"betas", "eps"}),
    torch.optim.RMSprop: (_rmsprop, {"alpha", "eps", "momentum"}),
    torch.optim.SGD: (_sgd, {"momentum", "nesterov"}),
}


class TorchOptimizer:
    """Keeps a real `torch.optim` object, which starts anew whenever the count of steps is 0."""

    def __init__(self, settings: OptimizerSettings, network: Network, decays: dict[str, bool]) -> None:
        self._settings, self._network, self._decays = settings, network, decays
        self.parts: list[torch.optim.Optimizer] = []

    def step(self, params: Tensor, gradient: Tensor, moments: Moments, lr: Tensor, **adam_defaults: float) -> _Stepped:
        if not (moments["steps"] and self.parts):
            self._start(params, adam_defaults)
        self._flat.copy_(params)
        for layer, part in zip(self._layers.values(), self._network.unflatten(gradient).values(), strict=True):
            layer.grad = part.clone()
        for optimizer in self.parts:
            for group in optimizer.param_groups:
                group["lr"] = float(lr)
            needs_closure = any(p.default is p.empty for p in signature(optimizer.step).parameters.values())
            optimizer.step(*([_single_use_closure()] if needs_closure else []))
        return self._flat.clone(), moments | {"steps": moments["steps"] + 1}

    def state_dict(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in self.parts]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.parts, states, strict=True):
            optimizer.load_state_dict(state)

    def _start(self, params: Tensor, adam_defaults: dict[str, float]) -> None:
        self._flat = params.detach().clone()
        self._layers = {name: torch.nn.Parameter(view) for name, view in self._network.unflatten(self._flat).items()}
        layers, self.parts = self._layers, []
        if self._settings.kind.__name__ == "Muon":
            # Muon takes only matrices, and its documentation recommends AdamW for the other parameters.
            self.parts.append(torch.optim.AdamW([t for t in layers.values() if t.ndim != 2], weight_decay=0))
            layers = {name: layer for name, layer in layers.items() if layer.ndim == 2}
        groups: list[dict[str, Any]] = [
            {"params": [layer for name, layer in layers.items() if self._decays[name]]},
            {"params": [layer for name, layer in layers.items() if not self._decays[name]], "weight_decay": 0.0},
        ]
        self.parts.append(self._settings.construct([group for group in groups if group["params"]], **adam_defaults))


def _single_use_closure() -> Callable[[], float]:
    """For optimizers such as L-BFGS. The gradients are already computed, and the loss cannot be evaluated again."""
    calls: list[bool] = []

    def closure() -> float:
        if calls:
            raise SettingError(
                "optimizer._target_", "it evaluates the loss twice in a step. Add +optimizer.max_iter=1."
            )
        calls.append(True)
        return 0.0

    return closure
