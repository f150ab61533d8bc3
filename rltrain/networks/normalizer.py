"""Running statistics of observations and returns. Replay keeps raw values; these apply on the way in."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.networks.inputs import is_measurement
from rltrain.specs.spaces import ACHIEVED_GOAL, DESIRED_GOAL, Space, space_tree
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.errors import SettingError
from rltrain.utils.settings import Positive
from rltrain.utils.trees import Array, Tree, descend, leaves, tree_map, walk

_LARGEST_SCALED_RETURN = 5.0
# The smallest variance whose scale still fits a float32.
_LEAST_VARIANCE = 1e-70


@dataclass
class Normalizer:
    """Centres in float64 and adds no epsilon to a variance, so that no unit is too small and no offset too large.

    Its statistics are tensors in the model's state, so they are saved with every policy.
    """

    observations: bool
    signed_log: bool
    rewards: bool
    clip: Positive

    swaps_goals = False
    """Under hindsight, achieved goals replace desired ones, so the two share their statistics."""

    def __post_init__(self) -> None:
        if self.signed_log and not self.observations:
            raise SettingError("signed_log", "is unused without normalizer.observations=true.")
        self.running_returns: Array = np.zeros(0)
        """Each env's discounted return so far."""

    def initial_state(self, observation_space: Space) -> dict[str, Any]:
        def moments(shape: tuple[int, ...]) -> dict[str, Tensor]:
            sums = {name: torch.zeros(shape, dtype=torch.float64) for name in ("mean", "variance")}
            totals = {name: torch.zeros((), dtype=torch.float64) for name in ("count", "largest")}
            # `shift` is the mean in float32. It is part of every saved policy and of its hash.
            return sums | totals | {"shift": torch.zeros(shape), "scale": torch.ones(shape)}

        parts = leaves(space_tree(observation_space)) if self.observations else []
        state = {f"observation{i}": moments(part.shape) for i, part in enumerate(parts) if is_measurement(part)}
        return state | ({"returns": moments(())} if self.rewards else {})

    def scale_observations(self, state: dict[str, Any], observations: Tree) -> Tree:
        positions = itertools.count()

        def scale(batch: Tensor) -> Any:
            if (moments := state.get(f"observation{next(positions)}")) is None:
                return batch
            batch = batch.double()
            if self.signed_log:
                batch = batch.sign() * (batch.abs() + 1).log()
            return ((batch - moments["mean"]) * moments["scale"]).clamp(-self.clip, self.clip).float()

        return tree_map(scale, observations)

    def scale_rewards(self, state: dict[str, Any], rewards: Tensor) -> Tensor:
        return rewards * state["returns"]["scale"] if self.rewards else rewards

    def observe_states(self, state: dict[str, Any], block: TrajectoryBlock) -> None:
        """Updates `state` in place from a round of steps."""
        if not self.observations or not (kept := ~block.dropped[: block.length]).any():
            return
        for position, (path, _) in enumerate(walk(block.states)):
            if moments := state.get(f"observation{position}"):
                values = descend(block.states, path)[: block.length][kept]
                if self.swaps_goals and path in ((ACHIEVED_GOAL,), (DESIRED_GOAL,)):
                    goals = (block.states[key][: block.length][kept] for key in (ACHIEVED_GOAL, DESIRED_GOAL))
                    values = np.concatenate([*goals])
                if self.signed_log:
                    values = np.copysign(np.log(np.abs(values, dtype=np.result_type(values, np.float32)) + 1), values)
                if not moments["count"]:
                    # Deviations from an initial mean of 0 would lose a small spread around a large offset.
                    _write(moments, mean=values[0])
                mean, variance = _merge(moments, values)
                # An input that has never varied carries no information, and gets a scale of 0.
                scale = (variance > _LEAST_VARIANCE) / np.sqrt(np.maximum(variance, _LEAST_VARIANCE))
                _write(moments, shift=mean, scale=scale)

    def observe_rewards(self, state: dict[str, Any], block: TrajectoryBlock, gamma: float, reward_clip: float) -> None:
        if not self.rewards or not (kept := ~block.dropped[: block.length]).any():
            return
        returns = self._discounted_returns(block, gamma, reward_clip)[kept]
        moments = state["returns"]
        mean, variance = _merge(moments, returns)
        largest = max(moments["largest"].item(), np.abs(returns).max())
        # A standard deviation would be 0 for constant rewards. The largest return bounds the scale of rare ones.
        size = max(np.sqrt(variance + mean**2), largest / _LARGEST_SCALED_RETURN)
        _write(moments, largest=largest, scale=1 / size if size else 1.0)

    def _discounted_returns(self, block: TrajectoryBlock, gamma: float, reward_clip: float) -> Array:
        """Running returns of the clipped rewards. They continue through truncations, as the agent's values do."""
        returns = block.rewards[: block.length].astype(np.float64).clip(-reward_clip, reward_clip)
        if len(self.running_returns) < block.envs.stop:
            self.running_returns = np.pad(self.running_returns, (0, block.envs.stop - len(self.running_returns)))
        running = self.running_returns[block.envs.start : block.envs.stop]
        steps = slice(block.length)
        carried = np.where(block.terminated[steps], 0.0, np.where(block.same_seat[steps], 1.0, -1.0))
        for own, share, is_dropped in zip(returns, carried, block.dropped, strict=False):
            own += gamma * running
            np.multiply(share, own, out=running, where=block.is_regular or ~is_dropped)
        return returns


def _merge(moments: dict[str, Tensor], values: Array) -> tuple[Any, Any]:
    """Adds a batch to a running mean and variance (Chan et al. 1979)."""
    count, mean, variance = (moments[name].numpy(force=True) for name in ("count", "mean", "variance"))
    share = len(values) / (count + len(values))
    deviations = values - mean
    shift = deviations.sum(axis=0) / len(values) * share
    variance = (1 - share) * variance + share * ((deviations**2).sum(axis=0) / len(values)) - shift**2
    mean, variance = mean + shift, np.maximum(variance, 0)
    _write(moments, count=count + len(values), mean=mean, variance=variance)
    return mean, variance


def _write(moments: dict[str, Tensor], **values: Any) -> None:
    for name, value in values.items():
        moments[name].numpy()[...] = value
