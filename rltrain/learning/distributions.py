"""Actions as tensors: their discrete dimensions, and a policy's distribution over a whole action."""

import itertools
import math

import torch
from torch import Tensor

from rltrain.learning.losses import gaussian_log_density, only_legal
from rltrain.networks.noise import Noise
from rltrain.specs.actions import ActionLayout


def by_dimension(layout: ActionLayout, scores: Tensor) -> list[Tensor]:
    """Splits [..., all values] into a [..., dimensions, n] for each group of adjacent dimensions of one size n."""
    shapes = [(len(list(group)), n) for n, group in itertools.groupby(layout.discrete_sizes)]
    groups = scores.split([dims * n for dims, n in shapes], dim=-1) if len(shapes) > 1 else [scores]
    return [group.unflatten(-1, shape) for group, shape in zip(groups, shapes, strict=True)]


def greedy_discrete(layout: ActionLayout, scores: Tensor, masks: Tensor | None) -> Tensor:
    """The legal value with the highest score in each discrete dimension, as [B, dimensions]."""
    return _joined([group.argmax(-1) for group in by_dimension(layout, only_legal(scores, masks))])


def chosen(groups: list[Tensor], discrete: Tensor) -> Tensor:
    """The scores of the [..., dimensions] values in `discrete`. `groups` are from `by_dimension`."""
    values = discrete.split([group.shape[-2] for group in groups], dim=-1) if len(groups) > 1 else [discrete]
    return _joined([group.gather(-1, value[..., None])[..., 0] for group, value in zip(groups, values, strict=True)])


def allow_an_action(layout: ActionLayout, masks: Tensor) -> Tensor:
    """[B, 1]: whether every discrete dimension has a legal value."""
    return _joined([group.any(-1) for group in by_dimension(layout, masks)]).all(1, keepdim=True)


def split_actions(layout: ActionLayout, actions: Tensor) -> tuple[Tensor, Tensor]:
    """A batch's discrete and continuous dimensions. Either may have no columns."""
    dims = len(layout.discrete_sizes)
    return actions[:, :dims].long(), actions[:, dims:].float()


def join_actions(layout: ActionLayout, discrete: Tensor | None, continuous: Tensor | None) -> Tensor:
    """Actions in the form that `act` returns."""
    if discrete is None:
        assert continuous is not None
        return continuous
    if continuous is None:
        return discrete[:, 0] if layout.is_discrete else discrete
    return torch.cat([discrete.float(), continuous], dim=1)


class ActionDistribution:
    """A softmax for each discrete dimension and a Gaussian for each continuous one, all independent."""

    def __init__(self, layout: ActionLayout, output: Tensor, log_std: Tensor | None, masks: Tensor | None) -> None:
        """`output` is the logits, followed by the means."""
        self._layout, self._log_std, self._masks = layout, log_std, masks
        self._logits, self._means = output[:, : layout.mask_size], output[:, layout.mask_size :]

    def sample(self, noise: Noise | None) -> Tensor:
        """With no noise, the mode."""
        discrete = continuous = None
        if self._layout.discrete_sizes:
            logits = self._logits
            if noise:
                # The largest logit after adding Gumbel noise is a draw from the softmax.
                logits = logits - (-noise.uniform(*logits.shape).clamp(min=1e-30).log()).log()
            discrete = greedy_discrete(self._layout, logits, self._masks)
        if self._log_std is not None:
            means = self._means
            continuous = torch.addcmul(means, self._log_std.exp(), noise.normal(*means.shape)) if noise else means
        return join_actions(self._layout, discrete, continuous)

    def log_prob_and_entropy(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        discrete, continuous = split_actions(self._layout, actions)
        log_probs, entropies = [], []
        if self._layout.discrete_sizes:
            legal = only_legal(self._logits, self._masks)
            groups = [part.log_softmax(-1) for part in by_dimension(self._layout, legal)]
            log_probs.append(chosen(groups, discrete).sum(1, keepdim=True))
            finite = _joined([group.flatten(1) for group in groups]).clamp(min=-1e4)
            entropies.append(-(finite.exp() * finite).sum(1, keepdim=True))
        if (log_std := self._log_std) is not None:
            entropies.append((log_std + 0.5 * math.log(2 * math.pi * math.e)).sum())
            log_probs.append(gaussian_log_density((continuous - self._means) * (-log_std).exp(), log_std))
        return sum(log_probs[1:], log_probs[0]), sum(entropies[1:], entropies[0])


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
