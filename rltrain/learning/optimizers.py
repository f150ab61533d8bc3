"""The `optimizer` section: four of `torch.optim`'s classes as pure functions of a flat vector, and any other as it is."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from rltrain.learning.adam import adam
from rltrain.networks.functional import Moments, Network, Optimizer
from rltrain.utils.errors import SettingError
from rltrain.utils.imports import signature
from rltrain.utils.settings import Natural, NonNegative


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """The keys that are rltrain's own. The others are `options` of the class `kind`."""

    weight_decay: NonNegative | None = None
    spare_biases_and_norms: bool = False
    schedule: Literal["linear", "cosine"] = "linear"
    warmup_updates: Natural = 0
    kind: type[torch.optim.Optimizer] = torch.optim.Adam
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_traceable(self) -> bool:
        return self.kind in _PURE and self.options.keys() <= _PURE[self.kind][1]

    def lr_factor(self, progress: float, updates: int, final_fraction: float) -> float:
        fallen = progress if self.schedule == "linear" else (1 - math.cos(math.pi * progress)) / 2
        factor = 1 - fallen * (1 - final_fraction)
        return factor * (updates + 1) / self.warmup_updates if updates < self.warmup_updates else factor

    def build(self, network: Network, device: torch.device) -> Optimizer:
        decays = {name: len(shape) > 1 or not self.spare_biases_and_norms for name, shape in network.shapes.items()}
        if not self.is_traceable:
            return TorchOptimizer(self, network, decays)
        # torch checks the options, and knows their defaults.
        defaults = (
            self.construct([torch.zeros(1)]).defaults if self.options or self.kind is not torch.optim.Adam else {}
        )
        rate = defaults.get("weight_decay", 0.0) if self.weight_decay is None else self.weight_decay
        decay: Tensor | float = rate
        if rate and self.spare_biases_and_norms:
            pieces = [
                torch.full((math.prod(network.shapes[name]),), rate if does else 0.0) for name, does in decays.items()
            ]
            decay = torch.cat(pieces).to(device)
        return _PureOptimizer(_PURE[self.kind][0], self.options, decay, is_decoupled=self.kind is torch.optim.AdamW)

    def construct(
        self, params: Any, beta_1: float = 0.9, beta_2: float = 0.999, epsilon: float = 1e-8
    ) -> torch.optim.Optimizer:
        """The others are the agent's defaults for Adam and AdamW."""
        defaults = (
            {"betas": (beta_1, beta_2), "eps": epsilon} if self.kind in (torch.optim.Adam, torch.optim.AdamW) else {}
        )
        decay = {} if self.weight_decay is None else {"weight_decay": self.weight_decay}
        # The learning rate is set at each step.
        kind: Callable[..., torch.optim.Optimizer] = self.kind
        return kind(params, lr=1e-3, **decay, **defaults | self.options)


@dataclass(frozen=True)
class _PureOptimizer:
    function: Callable[..., tuple[Tensor, Moments]]
    options: dict[str, Any]
    decay: Tensor | float
    is_decoupled: bool

    def step(
        self, params: Tensor, gradient: Tensor, moments: Moments, lr: Tensor, **adam_defaults: float
    ) -> tuple[Tensor, Moments]:
        if isinstance(self.decay, Tensor) or self.decay:
            if self.is_decoupled:
                params = params - lr * self.decay * params
            else:
                gradient = gradient + self.decay * params
        return self.function(params, gradient, moments, lr, adam_defaults, **self.options)


def _adam(
    params: Tensor, gradient: Tensor, moments: Moments, lr: Tensor, defaults: dict[str, float], **options: Any
) -> tuple[Tensor, Moments]:
    chosen = dict(zip(("beta_1", "beta_2"), options.get("betas", ()), strict=False))
    return adam(
        params, gradient, moments, lr, **defaults | chosen | ({"epsilon": options["eps"]} if "eps" in options else {})
    )


def _rmsprop(
    params: Tensor, gradient: Tensor, moments: Moments, lr: Tensor, _: Any, **options: float
) -> tuple[Tensor, Moments]:
    square = hardshrink(moments["square"].lerp(gradient * gradient, 1 - options.get("alpha", 0.99)), 1e-30)
    scaled = gradient / (square.sqrt() + options.get("eps", 1e-8))
    return _sgd(params, scaled, moments | {"square": square}, lr, _, momentum=options.get("momentum", 0.0))


def _sgd(
    params: Tensor,
    gradient: Tensor,
    moments: Moments,
    lr: Tensor,
    _: Any,
    momentum: float = 0.0,
    nesterov: bool = False,
) -> tuple[Tensor, Moments]:
    if momentum:
        moments = moments | {"mean": hardshrink(momentum * moments["mean"] + gradient, 1e-25)}
        gradient = gradient + momentum * moments["mean"] if nesterov else moments["mean"]
    return params - lr * gradient, moments | {"steps": moments["steps"] + 1}


_PURE: dict[type, tuple[Callable[..., tuple[Tensor, Moments]], set[str]]] = {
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

    def step(
        self, params: Tensor, gradient: Tensor, moments: Moments, lr: Tensor, **adam_defaults: float
    ) -> tuple[Tensor, Moments]:
        if not (moments["steps"] and self.parts):
            self._start(params, adam_defaults)
        self._flat.copy_(params)
        for layer, piece in zip(self._layers.values(), self._network.unflatten(gradient).values(), strict=True):
            layer.grad = piece.clone()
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
            # It takes matrices alone, and its documentation gives the rest to AdamW.
            self.parts.append(torch.optim.AdamW([t for t in layers.values() if t.ndim != 2], weight_decay=0))
            layers = {name: layer for name, layer in layers.items() if layer.ndim == 2}
        groups: list[dict[str, Any]] = [
            {"params": [layer for name, layer in layers.items() if self._decays[name]]},
            {"params": [layer for name, layer in layers.items() if not self._decays[name]], "weight_decay": 0.0},
        ]
        self.parts.append(self._settings.construct([group for group in groups if group["params"]], **adam_defaults))


def _single_use_closure() -> Callable[[], float]:
    """The gradients are there already, and the loss cannot be worked out again."""
    calls: list[bool] = []

    def closure() -> float:
        if calls:
            raise SettingError(
                "optimizer._target_", "it evaluates the loss twice in a step. Add +optimizer.max_iter=1."
            )
        calls.append(True)
        return 0.0

    return closure
