"""The rules that `auto` and IQL are made of, as pure functions of tensors, in the style of rlax."""

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from rltrain.learning import sequential
from rltrain.learning.distributions import by_dimension, chosen, greedy_discrete
from rltrain.networks.control_heads import FactoredQ
from rltrain.networks.functional import Weights
from rltrain.networks.noise import Noise
from rltrain.specs.actions import ActionLayout
from rltrain.specs.batch import TransitionBatch

# Errors are in the units of the critics' outputs. Near the centre of the value scale, that is one spread.
LARGEST_ERROR = 1000.0
# The floor keeps a state that is fitted exactly from taking all the weight.
_LEAST_ERROR_SCALE = 1e-3
_ERROR_SCALE_LOSS_WEIGHT = 0.03
_TEMPERATURE_PER_ERROR = 0.1
# Noise that costs less than this is kept, even by a critic that has fitted a poor policy exactly.
_LEAST_TEMPERATURE = 1e-3
_LOG_RELATIVE_TEMPERATURES = (-2.0, 2.5)


def factored_q(layout: ActionLayout, q: FactoredQ, discrete: Tensor, masks: Tensor | None = None) -> Tensor:
    """Q = V + the mean over discrete dimensions of their centred advantages, as [B, critics].

    This is a dueling head (Wang et al. 2016) with the value decomposition of Seyde et al. (2023).
    """
    if not layout.discrete_sizes:
        return q.value
    if q.conditioning:
        return q.value + sequential.mean_advantage(layout, q, discrete, masks)
    centred = [group - group.mean(-1, keepdim=True) for group in by_dimension(layout, q.advantages)]
    return q.value + chosen(centred, discrete[:, None].expand(-1, q.value.shape[1], -1)).mean(-1)


def greedy(layout: ActionLayout, q: FactoredQ, masks: Tensor | None) -> Tensor:
    """The best legal action under the mean of the critics."""
    if q.conditioning:
        return sequential.greedy(layout, q, masks)
    return greedy_discrete(layout, q.advantages.detach().mean(1), masks)


def epsilon_greedy(
    layout: ActionLayout, q: FactoredQ, masks: Tensor | None, noise: Noise | None, epsilon: Tensor
) -> Tensor:
    """Each discrete dimension on its own takes a random legal value with probability epsilon. No noise is greedy."""
    if not noise:
        return greedy(layout, q, masks)
    at_random = greedy_discrete(layout, noise.uniform(len(q.value), layout.mask_size), masks)
    explores = noise.uniform(*at_random.shape) < epsilon
    if q.conditioning:
        # Later dimensions respond to a random value, which is thus tried together with its best partners.
        return sequential.greedy(layout, q, masks, forced=at_random.where(explores, -1))
    return at_random.where(explores, greedy(layout, q, masks))


def double_q_value(layout: ActionLayout, q: FactoredQ, q_selector: FactoredQ, masks: Tensor | None) -> Tensor:
    """The value under `q` of the legal action that is greedy under `q_selector` (van Hasselt et al. 2016)."""
    # Conditioned advantages are centred on their maximum, so V is the value of a critic's own greedy action.
    if not layout.discrete_sizes or (q.conditioning and q is q_selector):
        return q.value
    return factored_q(layout, q, greedy(layout, q_selector, masks), masks)


def clipped_double_q(values: Tensor, is_clipped: Tensor) -> Tensor:
    """The minimum of two critics' values (Fujimoto et al. 2018) if `is_clipped`, and otherwise their mean."""
    first, second = values.chunk(2, dim=1)
    return torch.minimum(first, second).where(is_clipped, (first + second) / 2)


def advantage_learning(targets: Tensor, action_gaps: Tensor, alpha: Tensor) -> Tensor:
    """Widens the gap between the best action and the others, so that it survives noise (Bellemare et al. 2016)."""
    return targets - alpha * action_gaps.detach()


def heteroscedastic_losses(
    outputs: Tensor, td_errors: Tensor, log_scale: Tensor, importance: Tensor
) -> tuple[Tensor, Tensor]:
    """The weighted squared error, and a surrogate with its gradient that also trains the predicted error scale.

    Each squared error is divided by its predicted scale, as in beta-NLL with beta = 0.5 (Seitzer et al. 2022).
    Otherwise the large errors of states that a good policy avoids would hide the small ones of states that it visits.
    """
    td_errors = td_errors.clamp(-LARGEST_ERROR, LARGEST_ERROR)
    scale, sizes = log_scale.detach().clamp(-20, 20).exp(), td_errors.abs()
    weights = importance / (scale + _LEAST_ERROR_SCALE)
    gradients = weights / weights.sum(0) * td_errors
    # A Huber loss would discount rare penalties. Scaling down a whole batch protects Adam, and keeps their weight.
    shrinkage = (len(gradients) * gradients.square().sum(0)).clamp(min=1).rsqrt()
    # This gradient is bounded, so that one outlier cannot disrupt the layers that the values share.
    slopes = (scale - sizes - _LEAST_ERROR_SCALE / 10) / (scale + sizes + _LEAST_ERROR_SCALE / 10)
    scale_loss = _ERROR_SCALE_LOSS_WEIGHT * sizes.mean().clamp(max=1) * (importance * slopes * log_scale).sum()
    return (gradients * td_errors).sum() / 2, (shrinkage * gradients * outputs).sum() + scale_loss


def recent_weights(batch: TransitionBatch) -> Tensor:
    """The weights of the newest quarter of the run's steps, which `batch.indices` count, and 0 for the others.

    Logged steps have negative indices, and count only in a batch that has no others.
    """
    newest = batch.indices.amax()
    return batch.weights * ((4 * batch.indices[:, None] >= 3 * newest) | (newest < 0))


def excess_temperature(
    log_temperature: Tensor, td_errors: Tensor, entropy: Tensor, least_entropy: Tensor, most_entropy: Tensor
) -> Tensor:
    """Positive if the temperature should fall. Within the bounds on entropy, it follows the typical TD error.

    A Gaussian policy's noise costs half the temperature in each dimension. Tied to the critic's error, that noise is
    about as large as it must be for the critic to see its effect, however small a part of the action range that is.
    """
    above_errors = log_temperature - (_TEMPERATURE_PER_ERROR * td_errors + _LEAST_TEMPERATURE).log().mean()
    return torch.minimum(torch.maximum(above_errors, entropy - most_entropy), entropy - least_entropy)


def relative_temperatures(log_error_scale: Tensor, weights: Tensor) -> Tensor:
    """Each state's temperature, relative to the typical one, follows the error that the critics predict there.

    An actor that is sure of itself where they are not exploits their errors, and then gathers no data to correct them.
    `weights` are those of the states' values in the actor's loss.
    """
    errors = log_error_scale.detach().mean(1, keepdim=True).clamp(-20, 20).exp() + _LEAST_ERROR_SCALE
    logs = (weights * errors).log()
    return (logs - logs.mean()).clamp(*_LOG_RELATIVE_TEMPERATURES).exp()


def imitation_loss(action_gaps: Tensor, weights: Tensor, td_errors: Tensor, strength: Tensor) -> Tensor:
    """The supervised loss of DQfD (Hester et al. 2018) with a margin of 0, which makes logged actions greedy.

    A small data set cannot rank the actions that it never took. The loss fades as the TD errors do.
    """
    gap = (weights * action_gaps).sum()
    return strength * td_errors.abs().mean().clamp(max=1) * gap


def weight_decay(weights: Weights, rate: Tensor) -> Weights:
    """Decoupled weight decay (Loshchilov and Hutter 2019). Tiny weights become 0, since denormal numbers are slow."""
    return weights | {"params": hardshrink(weights["params"] * (1 - rate), 1e-15)}
