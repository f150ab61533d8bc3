"""One step of an episode as a function of flat arrays, which checks its inputs and stacks frames by itself."""

import enum
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.learning.distributions import allow_an_action
from rltrain.policy.greedy_module import GreedyModule, as_tree
from rltrain.policy.models import restore_model
from rltrain.specs.columns import column_count
from rltrain.specs.spaces import Space, integer_bounds, space_tree
from rltrain.utils.trees import leaves

_LARGEST_FLOAT = torch.finfo(torch.float32).max
# Three float32 numbers have enough digits to add up to any float64 exactly.
_PIECES_OF_A_DOUBLE = 3


class Status(enum.IntEnum):
    OK = 0
    BAD_OBSERVATION = 1
    BAD_MASK = 2
    BAD_MEMORY = 3
    NO_ACTION = 4


class FlatPolicy:
    """Its memory holds the model's carry, and then any earlier frames with a flag that the episode has begun."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.model = model = restore_model(saved)
        self.frames: int = saved["env"]["frame_stack"]
        self.spec = model.spec.unstacked(self.frames)
        self._module = GreedyModule(model, saved["progress"])
        self._parts = leaves(space_tree(self.spec.observation_space))
        self._pieces = 1 if all(map(_fits_float32, self._parts)) else _PIECES_OF_A_DOUBLE
        size = column_count(self.spec.observation_space)
        stored = self._pieces * (self.frames - 1) * size + 1 if self.frames > 1 else 0
        self.mask_is_optional = bool(self.spec.mask_size) and not model.has_masks
        """As a loaded policy does, one that was trained without masks obeys any that it is given."""
        self.sizes = {
            "observation": size,
            "mask": self.spec.mask_size,
            "memory": model.memory_size + stored,
            "action": column_count(self.spec.action_space),
        }

    def __call__(
        self, observation: Tensor, mask: Tensor | None = None, memory: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The action and the next memory mean nothing unless the status is `OK`."""
        model, lengths = self.model, [math.prod(part.shape) for part in self._parts]
        readings = zip(observation.split(lengths), self._parts, strict=True)
        checks = [(Status.BAD_OBSERVATION, _are_valid(values, part)) for values, part in readings]
        stack, stored, masks, carry = observation[None], list[Tensor](), None, None
        if mask is not None:
            masks = mask[None] != 0
            checks.append((Status.BAD_MASK, allow_an_action(self.spec.actions.layout, masks)))
        if memory is not None:
            checks.append((Status.BAD_MEMORY, _are_finite(memory)))
            carry = memory[None, : model.memory_size] if model.memory_size else None
            if self.frames > 1:
                stack, stored = self._stacked(stack, memory[model.memory_size :])
        spaces = leaves(space_tree(model.spec.observation_space))
        parts = [_typed(values, space) for values, space in zip(stack.split(lengths, dim=1), spaces, strict=True)]
        rows, carry = self._module.act_in_rows(as_tree(model, parts), masks, carry)
        results = {"action": torch.cat([part.flatten().double() for part in self._module.to_env(rows)])}
        if memory is not None:
            results["next_memory"] = torch.cat([part.flatten() for part in leaves((carry, *stored))])
        # A NaN would not show in an action that is rounded to an integer.
        checks += [(Status.NO_ACTION, _are_finite(values)) for values in (rows, *results.values())]
        status = torch.zeros(1, dtype=torch.int32)
        for failure, passes in reversed(checks):
            status = status.where(passes.all(), int(failure))
        return {"status": status, **results}

    def _stacked(self, frame: Tensor, stored: Tensor) -> tuple[Tensor, list[Tensor]]:
        """[frames, size], oldest first, and what to store for the next step. An episode's first frame fills the stack."""
        earlier = stored[:-1].view(self._pieces, self.frames - 1, -1).double().sum(0)
        stack = torch.cat([earlier.where(stored[-1] != 0, frame), frame])
        rest, pieces = stack[1:].clamp(-_LARGEST_FLOAT, _LARGEST_FLOAT), []
        for _ in range(self._pieces):
            pieces.append(rest.float())
            rest = rest - pieces[-1]
        return stack, [*pieces, torch.ones(1)]


def _limits(space: Space) -> tuple[Any, Any]:
    """As for a loaded policy, a category must be one that was declared, and any other number must fit its dtype."""
    if bounds := integer_bounds(space):
        return np.ravel(bounds[0]), np.ravel(bounds[1]) - 1
    dtype: np.dtype[Any] = np.dtype(space.dtype)
    if dtype.kind == "b":
        return 0, 1
    info: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return float(info.min), float(info.max)


def _are_valid(values: Tensor, space: Space) -> Tensor:
    low, high = (torch.tensor(limit, dtype=torch.float64) for limit in _limits(space))
    is_inside = (values >= low) & (values <= high)
    return is_inside if np.dtype(space.dtype).kind == "f" else is_inside & (values == values.floor())


def _are_finite(values: Tensor) -> Tensor:
    return values.float().abs() <= _LARGEST_FLOAT


def _fits_float32(space: Space) -> bool:
    return np.can_cast(np.dtype(space.dtype), np.float32) or bool(np.abs(_limits(space)).max() <= 2**24)


def _typed(values: Tensor, space: Any) -> Tensor:
    """A batch of one. Integers stay in float64, which holds them exactly, since the model converts each input anyway."""
    batch = values.reshape(1, *space.shape)
    return batch.float() if space.dtype in (np.float16, np.float32) else batch
