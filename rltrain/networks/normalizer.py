"""Running statistics of observations and returns. Replay keeps raw values; these apply on the way in."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.networks.encoders import is_first_revision
from rltrain.networks.inputs import is_image, is_measurement
from rltrain.networks.outliers import WILD, Fences
from rltrain.specs.spaces import ACHIEVED_GOAL, DESIRED_GOAL, Space, space_tree
from rltrain.specs.team import Team
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.errors import SettingError
from rltrain.utils.settings import Positive
from rltrain.utils.trees import Array, Tree, descend, leaves, tree_map, walk

_LARGEST_SCALED_RETURN = 5.0
# The smallest variance whose scale still fits a float32.
_LEAST_VARIANCE = 1e-70
_MOST_VARIANCE_RATIO = 4
# Where the fences of a normal input lie.
_FAR_DEVIATIONS = 35
_SIDES, _NO_FENCE = (("low", -1), ("high", 1)), 1e300


@dataclass
class Normalizer:
    """Centres in float64 and adds no epsilon to a variance, so that no unit is too small and no offset too large.

    Its statistics are tensors in the model's state, so they are saved with every policy.
    """

    observations: bool
    signed_log: bool
    rewards: bool
    clip: Positive

    marks_wild_readings = False
    """Whether they become `WILD` and not `clip`, on inputs that had any in training."""
    swaps_goals = False
    """Under hindsight, achieved goals replace desired ones, so the two share their statistics."""

    def __post_init__(self) -> None:
        if self.signed_log and not self.observations:
            raise SettingError("signed_log", "is unused without normalizer.observations=true.")
        self.running_returns: Array = np.zeros(0)
        """Each env's discounted return so far."""
        self.step_weight = 1.0
        """How much a new step counts in the statistics of observations."""
        self._fences: dict[str, Fences] = {}
        self.team: Team | None = None
        """The agents of one of its groups share their statistics, which leave out those that are absent."""

    def initial_state(self, observation_space: Space) -> dict[str, Any]:
        def moments(shape: tuple[int, ...]) -> dict[str, Tensor]:
            sums = {name: torch.zeros(shape, dtype=torch.float64) for name in ("mean", "variance")}
            totals = {name: torch.zeros((), dtype=torch.float64) for name in ("count", "largest")}
            # `shift` is the mean in float32. It is part of every saved policy and of its hash.
            return sums | totals | {"shift": torch.zeros(shape), "scale": torch.ones(shape)}

        parts = leaves(space_tree(observation_space)) if self.observations else []
        shapes = {f"observation{position}": part.shape for position, part in enumerate(parts) if is_measurement(part)}
        # The statistics of a run from before fences go on as they began.
        fenced = [name for name, shape in shapes.items() if Fences.can_hold(shape) and not is_first_revision()]
        self._fences = {name: Fences(shapes[name]) for name in fenced}
        state = {name: moments(shape) for name, shape in shapes.items()}
        # A mark must reach the agent's imputation, which skips images. A subclass's own scaling could alter it.
        marks = self.marks_wild_readings and type(self).scale_observations is Normalizer.scale_observations
        for name in (name for name in fenced if marks and not is_image(shapes[name])):
            # They are finite, like the rest of a model's state.
            state[name] |= {
                side: torch.full(shapes[name], sign * _NO_FENCE, dtype=torch.float64) for side, sign in _SIDES
            }
        return state | ({"returns": moments(())} if self.rewards else {})

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs, and a policy does not."""
        fences = {name: fences.state_dict() for name, fences in self._fences.items()}
        return {"running_returns": self.running_returns, "fences": fences}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.running_returns = np.array(state["running_returns"])
        for name, saved in state["fences"].items():
            self._fences[name].load_state_dict(saved)

    def scale_observations(self, state: dict[str, Any], observations: Tree) -> Tree:
        positions = itertools.count()

        def scale(batch: Tensor) -> Any:
            if (moments := state.get(f"observation{next(positions)}")) is None:
                return batch
            batch = batch.double()
            if self.signed_log:
                batch = batch.sign() * (batch.abs() + 1).log()
            scaled = ((batch - moments["mean"]) * moments["scale"]).clamp(-self.clip, self.clip).float()
            if "low" not in moments:
                return scaled
            low, high = moments["low"], moments["high"]
            beyond = (batch - batch.maximum(low).minimum(high)) / (high - low)
            marks = beyond.sign() * (1 + (beyond.abs() + 1).log().clamp(max=4) / 2)
            return scaled.where(beyond == 0, marks.float() * WILD)

        return tree_map(scale, observations)

    def scale_rewards(self, state: dict[str, Any], rewards: Tensor) -> Tensor:
        return rewards * state["returns"]["scale"] if self.rewards else rewards

    def has_seen_rewards(self, state: dict[str, Any]) -> bool:
        return self.rewards and state["returns"]["largest"].item() > 0

    def observe_states(self, state: dict[str, Any], block: TrajectoryBlock) -> None:
        """Updates `state` in place from a round of steps."""
        if not self.observations or not (kept := ~block.dropped[: block.length]).any():
            return
        # With a history, the env's observation is the first of a pair.
        root = (0,) if isinstance(block.states, tuple) else ()
        goal_paths = [(*root, key) for key in (ACHIEVED_GOAL, DESIRED_GOAL)] if self.swaps_goals else []
        pooled = self.team and self.team.pooled(tree_map(lambda part: part[: block.length][kept], block.states))
        for position, (path, part) in enumerate(walk(pooled or block.states)):
            if (moments := state.get(name := f"observation{position}")) and len(part):
                values = part if pooled else part[: block.length][kept]
                if path in goal_paths:
                    values = np.concatenate([descend(block.states, goal)[: block.length][kept] for goal in goal_paths])
                # A grid of bytes has gained an axis for its channel.
                values = values.reshape(len(values), *moments["mean"].shape)
                if self.signed_log:
                    values = np.copysign(np.log(np.abs(values, dtype=np.result_type(values, np.float32)) + 1), values)
                if not moments["count"]:
                    # Deviations from an initial mean of 0 would lose a small spread around a large offset.
                    _write(moments, mean=values[0])
                if fences := self._fences.get(name):
                    values = _without_wild_readings(values, moments, fences, may_reset=self.step_weight == 1)
                mean, variance = _merge(moments, values, self.step_weight)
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
        # Python's floats are ten times as fast here as a NumPy call for each step, and a log has millions of steps.
        by_env, sums = (array.T.tolist() for array in (returns, carried, block.dropped[steps])), []
        for env, (latest, *columns) in enumerate(zip(running.tolist(), *by_env, strict=True)):
            for reward, share, is_dropped in zip(*columns, strict=True):
                sums.append(total := reward + gamma * latest)
                latest = latest if is_dropped else share * total
            running[env] = latest
        return np.ascontiguousarray(np.reshape(sums, returns.T.shape).T)


def _without_wild_readings(values: Array, moments: dict[str, Tensor], fences: Fences, may_reset: bool) -> Array:
    """Puts the mean in their place, since one of them would flatten the input for the rest of the run."""
    is_refitted = fences.add(values)
    if fences.seen < moments["count"].item() / 2:
        # The statistics came with a policy, and a short sample says less about its inputs than they do.
        return _without_far_readings(values, moments, fences, is_refitted)
    if is_refitted and may_reset:
        # Earlier fences, from fewer steps, may have let a wild reading in or kept real values out.
        (mean, variance), kept = fences.moments(), moments["variance"].numpy()
        is_off = (variance > _MOST_VARIANCE_RATIO * kept) | (kept > _MOST_VARIANCE_RATIO * variance)
        if not moments["count"]:
            is_off = fences.are_wild(values[0])
        _write(moments, mean=np.where(is_off, mean, moments["mean"]), variance=np.where(is_off, variance, kept))
    is_wild = fences.are_wild(values)
    has_wild = is_wild.any()
    if "low" in moments and (has_wild or is_refitted):
        low, high = np.clip(fences.for_faulty_inputs(), -_NO_FENCE, _NO_FENCE)
        _write(moments, low=low, high=high)
    return np.where(is_wild, moments["mean"].numpy(), values) if has_wild else values


def _without_far_readings(values: Array, moments: dict[str, Tensor], fences: Fences, is_refitted: bool) -> Array:
    """Under a saved policy's statistics, a reading is wild if it is far from them and, once there are fences, beyond those."""
    mean, variance = moments["mean"].numpy(), moments["variance"].numpy()
    if is_refitted and "low" in moments:
        # In this env an input may work in another range, and all of its readings would then be marked.
        median, low, high = fences.median(), moments["low"].numpy(), moments["high"].numpy()
        has_moved = (median < low) | (median > high)
        _write(moments, low=np.where(has_moved, -_NO_FENCE, low), high=np.where(has_moved, _NO_FENCE, high))
    is_far = np.abs(values - mean) > _FAR_DEVIATIONS * np.sqrt(variance)
    return np.where(is_far & fences.are_wild(values) if fences.is_fitted else is_far, mean, values)


def _merge(moments: dict[str, Tensor], values: Array, weight: float = 1.0) -> tuple[Any, Any]:
    """Adds a batch to a running mean and variance (Chan et al. 1979)."""
    count, mean, variance = (moments[name].numpy(force=True) for name in ("count", "mean", "variance"))
    share = weight * len(values) / (count + weight * len(values)) if count else 1.0
    deviations = values - mean
    shift = deviations.sum(axis=0) / len(values) * share
    variance = (1 - share) * variance + share * ((deviations**2).sum(axis=0) / len(values)) - shift**2
    mean, variance = mean + shift, np.maximum(variance, 0)
    _write(moments, count=count + weight * len(values), mean=mean, variance=variance)
    return mean, variance


def _write(moments: dict[str, Tensor], **values: Any) -> None:
    for name, value in values.items():
        moments[name].numpy()[...] = value
