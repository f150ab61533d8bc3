"""Extra inputs that magnify the small region in which a good controller keeps its state and its actions.

Standardised inputs are scaled for all that exploration has seen, which may be a thousand times the errors that matter.
"""

import math
from typing import NamedTuple, TypeAlias

import torch
from gymnasium import spaces
from torch import Tensor

from rltrain.networks.encoders import Encoder, EncoderFactory, is_first_revision
from rltrain.networks.noise import Noise
from rltrain.networks.outliers import WILD
from rltrain.specs.spaces import Space, space_tree
from rltrain.utils.trees import Tree, leaves, tree_map

Statistics: TypeAlias = dict[str, Tensor]

# The cost grows with the square of the number of measurements.
_MOST_MEASUREMENTS = 96
# Measurements that are exact functions of others are magnified by no more than about the inverse of this.
_LEAST_DEVIATION = 3e-3
_SCORE_GAIN = 2.6
_LEAST_ACTION_SPREAD = 1e-4


class MagnifiedObservations(NamedTuple):
    observations: Tree
    """With their wild readings imputed."""
    extra: list[Tensor]
    """Empty, or one tensor with the components and then the mark of each wild reading."""
    offsets: tuple[Tensor, ...] = ()
    """Empty, or under limits, one tensor with the offsets of their multipliers."""

    @property
    def tree(self) -> Tree:
        """What an actor takes: the form of `Components.space`, paired with any offsets."""
        tree = (self.observations, *self.extra) if self.extra else self.observations
        return (tree, *self.offsets) if self.offsets else tree


class Components:
    """The independent components of the measurements in an observation, such as a level minus its set point.

    They are learned by natural-gradient Infomax (Amari et al. 1996) with a Cauchy prior, which scales each to its dense
    core and not to its tails. A user's own encoder gets none, since it is written for the env's observation.
    """

    def __init__(self, encoder: EncoderFactory, space: Space, is_wanted: bool) -> None:
        parts = enumerate(leaves(space_tree(space)))
        self._sizes = {position: math.prod(part.shape) for position, part in parts if holds_measurements(part)}
        size = sum(self._sizes.values())
        is_wanted = is_wanted and 0 < size <= _MOST_MEASUREMENTS and not is_first_revision()
        self.size = size if is_wanted and type(encoder(space)) is Encoder else 0
        self.space = spaces.Tuple([space, spaces.Box(-math.inf, math.inf, (2 * size,))]) if self.size else space

    def initial(self) -> Statistics:
        return {"centre": torch.zeros(self.size), "unmixing": torch.eye(self.size)}

    def __call__(self, statistics: Statistics, observations: Tree) -> MagnifiedObservations:
        """A wild reading is replaced by its regression on the other measurements.

        It thus counts as missing, unless the networks learn from its mark that it means something, as a price spike does.
        """
        centre, unmixing, measurements = statistics["centre"], statistics["unmixing"], self._measurements(observations)
        is_wild = measurements.abs() >= WILD
        known, precision = (measurements - centre).masked_fill(is_wild, 0), unmixing @ unmixing.T
        imputed = (centre - known @ precision / unmixing.square().sum(1)).where(is_wild, measurements)
        parts = dict(zip(self._sizes, imputed.split(list(self._sizes.values()), dim=1), strict=True))
        filled = (parts.get(position, part).reshape(part.shape) for position, part in enumerate(leaves(observations)))
        observations = tree_map(lambda _: next(filled), observations)
        extra = [_signed_log((imputed - centre) @ unmixing), (measurements / WILD).masked_fill(~is_wild, 0)]
        return MagnifiedObservations(observations, [torch.cat(extra, dim=1)])

    def updated(self, statistics: Statistics, observations: Tree, rate: Tensor) -> Statistics:
        centre, unmixing = statistics["centre"], statistics["unmixing"]
        deviations = self._measurements(observations) - centre
        components = deviations @ unmixing
        scores = _SCORE_GAIN * components / (1 + components.square())
        moments = components.clamp(-3, 3).T @ scores / len(scores) + _LEAST_DEVIATION**2 * (unmixing.T @ unmixing)
        closeness = 1 / (1 + components.square().mean(1, keepdim=True))
        # A step that is too large for a batch with highly correlated components would flip them, and then diverge.
        step = rate / (rate * moments.square().sum().sqrt()).clamp(min=1)
        return {
            "centre": centre + rate.clamp(max=1) * (closeness * deviations).sum(0) / closeness.sum(),
            "unmixing": unmixing + step * (unmixing - unmixing @ moments),
        }

    def _measurements(self, observations: Tree) -> Tensor:
        parts = leaves(observations)
        return torch.cat([parts[position].flatten(1) for position in self._sizes], dim=1)


class ActionRange(NamedTuple):
    """Where the actor's actions lie: a robust centre and spread, on the scale where the bounds are -1 and 1."""

    centre: Tensor
    spread: Tensor

    def magnified(self, actions: Tensor) -> Tensor:
        return _signed_log((actions - self.centre) / self.spread)

    def sometimes_in_place_of(self, actions: Tensor, noise: Noise, probability: Tensor) -> Tensor:
        """Epsilon-greedy for continuous actions: each dimension may be drawn from the whole of this range."""
        drawn = self.centre + 2 * self.spread * noise.normal(*actions.shape)
        return drawn.clamp(-1, 1).where(noise.uniform(*actions.shape) < probability, actions)

    def updated(self, actions: Tensor, rate: Tensor) -> "ActionRange":
        deviations = (actions - self.centre) / self.spread
        growth = deviations.abs().clamp(max=2).mean(0) - 1
        centre = self.centre + rate * self.spread * deviations.clamp(-1, 1).mean(0)
        return ActionRange(centre, (self.spread * (rate * growth).exp()).clamp(min=_LEAST_ACTION_SPREAD))


def initial_action_range(dims: int) -> Statistics:
    return ActionRange(torch.zeros(dims), torch.full((dims,), 0.5))._asdict()


def holds_measurements(prepared: Space) -> bool:
    """Images and a memory's features have spaces of their own classes, and one-hot categories have finite bounds."""
    return type(prepared) is spaces.Box and not prepared.is_bounded()


def _signed_log(values: Tensor) -> Tensor:
    return values.sign() * values.abs().log1p()
