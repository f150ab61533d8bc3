"""`network.history=auto`: tests whether the warm-up's observations are a Markov state.

If they are, earlier steps add nothing to a prediction of the next observation or reward from the present observation
and action. They can still help a model that is too weak, so only a large gain over a flexible model counts.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from rltrain.networks.history import History
from rltrain.networks.inputs import ImageSpace, Inputs
from rltrain.replay.history import newest_steps
from rltrain.replay.ring import Ring
from rltrain.specs.spaces import EnvSpec, integer_bounds, leaf_name, space_tree
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.training.stepwise import Fit, linear_basis, standardised
from rltrain.utils.trees import Array, Tree, leaves, walk

_MOST_ACTIONS, _MOST_CHANGES = 16, 3
_LEAST_ROWS, _MOST_ROWS = 380, 1500
_MOST_INPUTS, _LEAST_ROWS_PER_INPUT = 256, 4
_SUSPECTS = 3
_STEPS_PER_FOLD, _FOLDS = 25, 3
_LEAST_T_STATISTIC, _LEAST_EFFECT_SIZE = 4.0, 0.2
_LEAST_HIDDEN_SHARE = 0.35


@dataclass(frozen=True)
class Bar:
    """What history must achieve, in shares of a target's variance."""

    least_error_without: float
    most_error_left: float
    """As a share of the error without history."""


_BAR_FOR_ACTIONS = Bar(0.01, 0.8)
# In a smooth system the last change resembles the next one, and so stands in for whatever the model fails to fit.
_BAR_FOR_CHANGES = Bar(0.5, 0.2)
_BAR_FOR_CONTROL = Bar(0.0, 0.8)


@dataclass(frozen=True)
class Finding:
    actions: int
    changes: int
    """How many of each the prediction needed."""
    target: str
    error_without: float
    error_with: float

    def __str__(self) -> str:
        return (
            f"The observation hides state: in the warm-up, {self.error_without:.1%} of the variance of {self.target} "
            f"was unexplained without history, and {self.error_with:.1%} with it."
        )


def find_hidden_state(ring: Ring, spec: EnvSpec, warm_up_steps: int = _MOST_ROWS) -> Finding | None:
    """The warm-up is the newest steps in the ring."""
    parts = leaves(space_tree(Inputs(spec.observation_space, torch.device("cpu")).space))
    size = sum(math.prod(part.shape) for part in parts) + History(spec, 1, 0).inputs_per_action
    if size > _MOST_INPUTS or any(isinstance(part, ImageSpace) for part in parts):
        return None
    history = History(spec, _MOST_ACTIONS, _MOST_CHANGES)
    counts = np.full(ring.num_envs, min(warm_up_steps, _MOST_ROWS) // ring.num_envs + 1)
    steps = _Steps(newest_steps(ring, history, counts), history)
    if len(steps.present) < max(_LEAST_ROWS, _LEAST_ROWS_PER_INPUT * steps.present.shape[1]):
        return None
    findings = [finding for target in steps.suspects() if (finding := steps.test(target))]
    if not findings:
        return None
    best = max(findings, key=lambda finding: finding.error_without - finding.error_with)
    actions, changes = max(f.actions for f in findings), max(f.changes for f in findings)
    return Finding(actions, changes, best.target, best.error_without, best.error_with)


class _Steps:
    """Transitions as rows of standardised variables."""

    def __init__(self, block: TrajectoryBlock, history: History) -> None:
        (states, past), (next_states, next_past) = block.states, block.next_states
        past, missing, width = np.nan_to_num(past[:, 0, :-1]), past[:, 0, -1:], history.inputs_per_action
        now, names = _columns(history.spec, states)
        targets = np.hstack([_columns(history.spec, next_states)[0] - now, block.rewards])
        self._names = [*(f"the change in {name}" for name in names), "the reward"]
        # History also tells how young an episode is, which must not count in its favour.
        present = [next_past[:, 0, :width], now, missing > np.arange(history.steps - 1)]
        present += [] if block.masks is None else [block.masks[:, 0]]
        # An episode's first step has no history, and a terminal observation may be anything.
        rows = (missing[:, 0] < history.steps) & ~block.terminated[:, 0]
        rows[0] |= not rows.any()
        self.present, self._past = (standardised(_clipped(part[rows])) for part in (np.hstack(present), past))
        self._targets, self._width, self._action_inputs = targets[rows], width, history.actions * width
        per_change = (past.shape[1] - self._action_inputs) // max(history.changes, 1)
        self._lags = np.r_[np.arange(history.actions).repeat(width), np.arange(history.changes).repeat(per_change)] + 1

    def suspects(self) -> list[int]:
        """The few targets whose errors under a linear model are most correlated with a past action, or a past change."""
        basis, targets = linear_basis(self.present), standardised(_clipped(self._targets))
        errors, news = (part - basis @ (basis.T @ part) for part in (targets, self._past))
        unexplained = (errors**2).mean(0)
        shares = (errors.T @ news / len(news)) ** 2 / ((news**2).mean(0) + 1e-6) / (unexplained[:, None] + 1e-6)
        suspects = []
        for bar, part in zip(
            (_BAR_FOR_ACTIONS, _BAR_FOR_CHANGES), np.hsplit(shares, [self._action_inputs]), strict=True
        ):
            scores = part.max(axis=1, initial=0) * (unexplained > bar.least_error_without)
            suspects += [int(i) for i in np.argsort(-scores)[:_SUSPECTS] if scores[i] > (1 - bar.most_error_left) / 2]
        return sorted(set(suspects))

    def test(self, target: int) -> Finding | None:
        rows = self._targets[:, target] == _clipped(self._targets[:, target])
        values, present, past = standardised(self._targets[rows, target]), self.present[rows], self._past[rows]
        # Neighbouring steps are alike, so they are held out together.
        is_held_out, split = np.arange(len(values)) // _STEPS_PER_FOLD % _FOLDS == 1, self._action_inputs
        without = Fit(present, values)
        if np.mean(without.residuals**2) < _BAR_FOR_ACTIONS.least_error_without:
            return None
        by_actions, by_all = (_Trial(without, inputs, is_held_out) for inputs in (past[:, :split], past))
        if not by_actions.clears(_BAR_FOR_ACTIONS):
            if not by_all.clears(_BAR_FOR_CHANGES):
                return None
            # A signal that no action moves, such as a season, hides its trend in most envs and rarely to any harm.
            actions, others = np.hsplit(present, [self._width])
            passive = Fit(np.hstack([others, past[:, split:]]), values)
            if not _Trial(passive, np.hstack([actions, past[:, :split]]), is_held_out).clears(_BAR_FOR_CONTROL):
                return None
        # Each input slows learning, so only those are kept that removed a good part of the error.
        trial = by_all if by_all.error_left < by_actions.error_left / 2 else by_actions
        needed = trial.needed_inputs()
        most_actions = max((int(self._lags[i]) for i in needed if i < split), default=1)
        most_changes = max((int(self._lags[i]) for i in needed if i >= split), default=0)
        error = trial.error_without
        return Finding(most_actions, most_changes, self._names[target], error, error * trial.error_left)


class _Trial:
    """How much further inputs improve a fit, on steps that were held out from fitting them."""

    def __init__(self, without: Fit, inputs: Array, is_held_out: Array) -> None:
        residuals, self._gains = without.residuals_with(inputs, is_held_out)
        before, after = without.residuals[is_held_out] ** 2, residuals[is_held_out] ** 2
        self.error_without = float(np.mean(without.residuals**2))
        self.error_left = float(after.sum() / (before.sum() + 1e-12))
        # A gain on a few rare steps has a small effect size, however large it is.
        self._effect_size = float(np.mean(before - after) / (np.std(before - after) + 1e-12))
        self._t_statistic = self._effect_size * math.sqrt(len(before))
        # An input that the fit mostly knew already is not hidden, but only shown in a form that is hard to decode.
        main = inputs[:, max(self._gains, key=lambda gain: gain.decrease).variable if self._gains else 0]
        self._is_hidden = bool(np.mean((main - without.basis @ (without.basis.T @ main)) ** 2) >= _LEAST_HIDDEN_SHARE)

    def clears(self, bar: Bar) -> bool:
        is_large = self.error_without >= bar.least_error_without and self.error_left <= bar.most_error_left
        is_sure = self._effect_size >= _LEAST_EFFECT_SIZE and self._t_statistic >= _LEAST_T_STATISTIC
        return is_large and is_sure and self._is_hidden

    def needed_inputs(self) -> list[int]:
        """Those of the terms that removed 2% of the first error, or half of a remainder that still mattered."""
        first = self.error_without
        return [i for i, before, decrease in self._gains if decrease > min(first / 50, max(before / 2, first / 500))]


def _columns(spec: EnvSpec, observations: Tree) -> tuple[Array, list[str]]:
    """In float64, with categories one-hot, and the name of each column."""
    columns, names = [], []
    for (path, space), part in zip(walk(space_tree(spec.observation_space)), leaves(observations), strict=True):
        bounds, flat = integer_bounds(space), part.reshape(len(part), -1).astype(np.float64)
        for i, column in enumerate(flat.T[:, :, None]):
            columns.append(column == np.arange(*(np.ravel(bound)[i] for bound in bounds)) if bounds else column)
            index = str([int(n) for n in np.unravel_index(i, space.shape)]) if space.shape else ""
            names += [leaf_name(path) + index] * columns[-1].shape[1]
    return np.hstack(columns, dtype=np.float64), names


def _clipped(columns: Array) -> Array:
    """Clips wild readings to twice the range of the usual ones. A column that rarely varies is left as it is."""
    low, high = np.quantile(columns.astype(np.float64), [0.02, 0.98], axis=0)
    margin = np.where(high > low, (high - low) / 2, np.inf)
    clipped: Array = columns.clip(low - margin, high + margin)
    return clipped
