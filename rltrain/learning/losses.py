"""Losses and targets. Each takes discounts, so n-step returns, time limits and opponents need no branch."""

import math

import torch
from torch import Tensor

from rltrain.utils.errors import RltrainError

# Finite, so that a state with no legal action gives 0 times something, and not NaN.
_ILLEGAL = -1e30


def only_legal(scores: Tensor, masks: Tensor | None) -> Tensor:
    return scores if masks is None else torch.where(masks, scores, _ILLEGAL)


def pick(values: Tensor, actions: Tensor) -> Tensor:
    """From [B, actions, k] and [B, 1] to [B, k]."""
    return values.gather(1, actions[..., None].expand(-1, 1, values.shape[2]))[:, 0]


def weighted_mean(losses: Tensor, weights: Tensor) -> Tensor:
    """Importance weights multiply each row's loss, once."""
    size = len(weights)
    if losses.ndim != 2 or len(losses) != size or losses.shape[1] == size > 2:
        raise RltrainError(
            f"The agent's losses have shape {list(losses.shape)}, and must have a row for each transition: [{size}, 1]. "
            "Any other would broadcast, and cancel the importance weights."
        )
    return (weights * losses).mean()


def td_loss(values: Tensor, targets: Tensor, huber: bool) -> Tensor:
    if huber:
        return torch.nn.functional.huber_loss(values, targets.expand_as(values), reduction="none")
    return 0.5 * (values - targets).square()


def expectile_loss(errors: Tensor, expectile: Tensor) -> Tensor:
    """Errors are targets minus values. An expectile above 0.5 lies above the targets' mean (Newey and Powell 1987)."""
    return torch.where(errors > 0, expectile, 1 - expectile) * errors.square()


def project(probabilities: Tensor, atoms: Tensor, low: float, high: float) -> Tensor:
    """Moves mass at `atoms` onto evenly spaced ones from `low` to `high` (Bellemare et al. 2017)."""
    last = probabilities.shape[1] - 1
    positions = (atoms.clamp(low, high) - low) * (last / (high - low))
    below = positions.nan_to_num().floor().clamp(max=last - 1)
    upward = probabilities * (positions - below)
    projected = torch.zeros_like(probabilities).scatter_add(1, below.long(), probabilities - upward)
    return projected.scatter_add(1, below.long() + 1, upward)


def quantile_loss(values: Tensor, quantiles: Tensor, targets: Tensor) -> Tensor:
    """The quantile Huber loss of [B, n] values against [B, m] targets, as [B, 1] (Dabney et al. 2018)."""
    errors = targets[:, None, :] - values[:, :, None]
    bounded = errors.detach().clamp(-1, 1)
    huber = bounded * (errors - 0.5 * bounded)
    slopes = torch.where(bounded < 0, 1 - quantiles[..., None], quantiles[..., None])
    return (slopes * huber).mean(2).sum(1, keepdim=True)


def gaussian_log_density(standardised: Tensor, log_std: Tensor) -> Tensor:
    return (-0.5 * standardised.square() - log_std - 0.5 * math.log(2 * math.pi)).sum(1, keepdim=True)


def squashed_gaussian(output: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
    """An action in (-1, 1) and its log density, from means and log deviations (Haarnoja et al. 2018)."""
    mean, log_std = output.chunk(2, dim=1)
    log_std = log_std.clamp(-20, 2)
    raw = mean + log_std.exp() * normal
    # This is log(1 - tanh(raw) ** 2), in a form that stays finite when tanh saturates.
    log_slope = 2 * (math.log(2) - raw - torch.nn.functional.softplus(-2 * raw))
    return raw.tanh(), gaussian_log_density(normal, log_std + log_slope)
