"""Actions as tensors: the heads of a discrete part, and a policy's distribution over a whole action."""

import itertools
import math

import torch
from torch import Tensor

from rltrain.learning.losses import gaussian_log_density, only_legal
from rltrain.networks.factored import Estimates
from rltrain.networks.noise import Noise
from rltrain.specs.actions import ActionLayout


def by_dimension(layout: ActionLayout, scores: Tensor) -> list[Tensor]:
    """From [..., all choices] to a [..., heads, n] for each run of heads of one size. Nothing is padded."""
    runs = [(len(list(run)), n) for n, run in itertools.groupby(layout.discrete_sizes)]
    pieces = scores.split([heads * n for heads, n in runs], dim=-1) if len(runs) > 1 else [scores]
    return [piece.unflatten(-1, run) for piece, run in zip(pieces, runs, strict=True)]


def greedy_discrete(layout: ActionLayout, scores: Tensor, masks: Tensor | None) -> Tensor:
    """[B, heads]."""
    return _joined([run.argmax(-1) for run in by_dimension(layout, only_legal(scores, masks))])


def chosen(runs: list[Tensor], discrete: Tensor) -> Tensor:
    """The scores of [..., heads] choices, from what `by_dimension` gave."""
    pieces = discrete.split([run.shape[-2] for run in runs], dim=-1) if len(runs) > 1 else [discrete]
    return _joined([run.gather(-1, piece[..., None])[..., 0] for run, piece in zip(runs, pieces, strict=True)])


def factored_q(layout: ActionLayout, estimates: Estimates, discrete: Tensor) -> Tensor:
    """[B, critics]: the state's value, plus the mean over heads of the choices' centred advantages."""
    if not layout.discrete_sizes:
        return estimates.value
    runs = [run - run.mean(-1, keepdim=True) for run in by_dimension(layout, estimates.advantages)]
    return estimates.value + chosen(runs, discrete[:, None].expand(-1, estimates.value.shape[1], -1)).mean(-1)


def allow_an_action(layout: ActionLayout, masks: Tensor) -> Tensor:
    """[B, 1]: whether every head has a legal choice."""
    return _joined([run.any(-1) for run in by_dimension(layout, masks)]).all(1, keepdim=True)


def split_actions(layout: ActionLayout, actions: Tensor) -> tuple[Tensor, Tensor]:
    """A batch's choices and its amounts. Either may have no columns."""
    heads = len(layout.discrete_sizes)
    return actions[:, :heads].long(), actions[:, heads:].float()


def join_actions(layout: ActionLayout, discrete: Tensor | None, continuous: Tensor | None) -> Tensor:
    """What `act` returns."""
    if discrete is None:
        assert continuous is not None
        return continuous
    if continuous is None:
        return discrete[:, 0] if layout.is_discrete else discrete
    return torch.cat([discrete.float(), continuous], dim=1)


class ActionDistribution:
    """A softmax for each head and a Gaussian for each amount, all independent."""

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
            runs = [run.log_softmax(-1) for run in by_dimension(self._layout, only_legal(self._logits, self._masks))]
            log_probs.append(chosen(runs, discrete).sum(1, keepdim=True))
            finite = _joined([run.flatten(1) for run in runs]).clamp(min=-1e4)
            entropies.append(-(finite.exp() * finite).sum(1, keepdim=True))
        if (log_std := self._log_std) is not None:
            entropies.append((log_std + 0.5 * math.log(2 * math.pi * math.e)).sum())
            log_probs.append(gaussian_log_density((continuous - self._means) * (-log_std).exp(), log_std))
        return sum(log_probs[1:], log_probs[0]), sum(entropies[1:], entropies[0])


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=-1)
