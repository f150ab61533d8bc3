"""The settings of prioritized replay (Schaul et al. 2016), and rules from TD errors to priorities."""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rltrain.replay.columns import as_flat
from rltrain.utils.errors import RltrainError
from rltrain.utils.imports import signature
from rltrain.utils.schedules import Piecewise
from rltrain.utils.settings import Count, Fraction, NonNegative, Positive, check
from rltrain.utils.trees import Array


class WeightNormalizer(enum.StrEnum):
    """Where the smallest probability, whose weight is 1, is looked for."""

    ALL = "all"
    BATCH = "batch"


@dataclass(frozen=True)
class PerConfig:
    """With priority p = |TD error| + `epsilon`, a transition is drawn in proportion to p ** `alpha`.

    Its weight is (smallest probability / its probability) ** beta. Beta goes linearly from `beta_0` to
    `beta_final` over `n_opts_final` priority updates.

    With a `relative_floor` of k, p = max(|TD error| / (k * the batch's mean |TD error| + `epsilon`), 1). This is LAP's
    floor (Fujimoto et al. 2020) in units of the typical error: ordinary transitions are drawn uniformly, so that none
    is starved by a stale priority, and only errors that stand out are drawn more often.
    """

    alpha: Fraction = 0.6
    beta_0: Fraction = 0.4
    beta_final: Fraction = 1.0
    n_opts_final: Count = 500_000
    normalize: WeightNormalizer = WeightNormalizer.ALL
    epsilon: Positive = 1e-6
    relative_floor: NonNegative = 0.0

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


PriorityRule: TypeAlias = Callable[..., Any]
"""`rule(batch, td_errors)`, or `rule(batch, td_errors, ages)`. Each of those and the result has a row for each transition."""


@dataclass(frozen=True)
class Lap:
    """Loss-adjusted prioritization (Fujimoto et al. 2020): errors below the floor count alike."""

    floor: NonNegative = 1.0
    epsilon: NonNegative = 0.0

    def __call__(self, batch: Any, td_errors: Tensor) -> Tensor:
        return (td_errors.double().abs() + self.epsilon).clamp(min=self.floor)


def takes_ages(rule: PriorityRule) -> bool:
    parameters = list(signature(getattr(rule, "forward", rule)).parameters.values())
    return len(parameters) > 2 and (
        parameters[2].default is inspect.Parameter.empty or parameters[2].name in ("age", "ages")
    )


def priorities_by(rule: PriorityRule, batch: Any, td_errors: Array, ages: Array | None) -> Array:
    # The errors of training are float32, and a rule may add them to the batch's own numbers.
    dtype = np.float64 if isinstance(rule, Lap) else np.float32
    columns = [td_errors] if ages is None else [td_errors, ages]
    priorities = as_flat(rule(batch, *(torch.from_numpy(column.astype(dtype)[:, None]) for column in columns)))
    if len(priorities) != len(td_errors) or not (np.isfinite(priorities) & (priorities >= 0)).all():
        raise RltrainError(
            f"buffer.priority must give {len(td_errors)} finite numbers that are not negative, and gave "
            f"{priorities[:4]}, {len(priorities)} in all."
        )
    return priorities
