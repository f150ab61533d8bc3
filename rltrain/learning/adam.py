"""Gradient steps, and Adam (Kingma and Ba 2015), as pure functions of one flat vector."""

import math

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from rltrain.learning.agent import Hyper, State
from rltrain.networks.functional import Moments, Network, TrainableNetwork, Weights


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
) -> tuple[Tensor, Moments]:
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
