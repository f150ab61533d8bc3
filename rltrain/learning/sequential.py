"""The value and the argmax of a critic whose discrete dimensions are conditioned on earlier ones.

Q(s, a) = V(s) + the mean over dimensions i of A_i(s, a_<i, a_i), where each A_i is centred on its legal maximum. No
term is positive and a greedy value makes its term 0, so picking the dimensions in order maximises Q exactly.
"""

import torch
from torch import Tensor

from rltrain.learning.distributions import by_dimension, chosen
from rltrain.learning.losses import only_legal
from rltrain.networks.conditioning import decode, mean_conditioning
from rltrain.networks.control_heads import FactoredQ
from rltrain.specs.actions import ActionLayout


def mean_advantage(layout: ActionLayout, q: FactoredQ, discrete: Tensor, masks: Tensor | None) -> Tensor:
    """Q - V for these actions, as [B, critics]."""
    values, means = discrete.split(1, dim=1), []
    for advantages, conditioning in zip(q.advantages.unbind(1), q.conditioning, strict=True):
        _, scores = decode(layout, advantages, conditioning, lambda dimension, _: values[dimension])
        taken = chosen(by_dimension(layout, scores), discrete)
        best = torch.cat([group.amax(-1) for group in by_dimension(layout, only_legal(scores, masks))], dim=1)
        # A final state may have no legal value, and its Q must stay of an ordinary size.
        means.append((taken - best).clamp(max=0).mean(1))
    return torch.stack(means, dim=1)


def greedy(layout: ActionLayout, q: FactoredQ, masks: Tensor | None, forced: Tensor | None = None) -> Tensor:
    """Each dimension's best legal value given those before it, or its entry of `forced` where that is not negative."""
    legal = None if masks is None else masks.split(list(layout.discrete_sizes), dim=1)

    def choose(dimension: int, scores: Tensor) -> Tensor:
        best = only_legal(scores.detach(), legal[dimension] if legal else None).argmax(1, keepdim=True)
        return best if forced is None else best.where(forced[:, dimension, None] < 0, forced[:, dimension, None])

    return decode(layout, q.advantages.mean(1), mean_conditioning(q.conditioning), choose)[0]
