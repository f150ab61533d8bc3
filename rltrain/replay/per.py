"""The settings of prioritized replay (Schaul et al. 2016)."""

import enum
from dataclasses import dataclass, fields
from typing import Any

from rltrain.utils.schedules import Piecewise
from rltrain.utils.settings import Count, Fraction, Positive, check


class WeightNormalizer(enum.StrEnum):
    """Where the smallest probability, whose weight is 1, is looked for."""

    ALL = "all"
    BATCH = "batch"


@dataclass(frozen=True)
class PerConfig:
    """With priority p = |TD error| + `epsilon`, a transition is drawn in proportion to p ** `alpha`.

    Its weight is (smallest probability / its probability) ** beta. Beta goes linearly from `beta_0` to
    `beta_final` over `n_opts_final` priority updates.
    """

    alpha: Fraction = 0.6
    beta_0: Fraction = 0.4
    beta_final: Fraction = 1.0
    n_opts_final: Count = 500_000
    normalize: WeightNormalizer = WeightNormalizer.ALL
    epsilon: Positive = 1e-6

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, check(field.name, getattr(self, field.name), field.type))

    @property
    def beta(self) -> Piecewise:
        """A function of the number of priority updates so far."""
        return Piecewise((0, self.beta_0), (self.n_opts_final, self.beta_final))

    def to_dict(self) -> dict[str, Any]:
        """Plain values for YAML or JSON. `PerConfig(**values)` reads them back."""
        return {**vars(self), "normalize": self.normalize.value}
