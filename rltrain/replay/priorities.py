"""Rules from a batch and its TD errors to priorities."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rltrain.replay.arguments import as_flat
from rltrain.utils.errors import RltrainError
from rltrain.utils.imports import signature
from rltrain.utils.settings import NonNegative
from rltrain.utils.trees import Array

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
