"""Rules from a batch and its TD errors to priorities."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from rltrain.base.settings import NonNegative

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
    parameters = list(inspect.signature(getattr(rule, "forward", rule)).parameters.values())
    return len(parameters) > 2 and (
        parameters[2].default is inspect.Parameter.empty or parameters[2].name in ("age", "ages")
    )
