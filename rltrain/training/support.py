"""Whether logs support a policy: how far its actions lie from those that were logged in similar states.

This is no estimate of the policy's score, which logs cannot give reliably.
"""

import logging
from operator import itemgetter
from typing import Any

import numpy as np

from rltrain.backends.executor import Executor
from rltrain.learning.actor import Actor
from rltrain.learning.model import Model
from rltrain.specs.actions import ActionMap
from rltrain.specs.spaces import space_bytes
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.trees import Array, Tree, leaves, tree_map

log = logging.getLogger(__name__)

_REFERENCES, _PROBES, _PROBE_BYTES, _MOST_INPUTS = 10_000, 1000, 20_000_000, 256
_LEAST_STEPS, _NEIGHBOURS, _MEMORY_WINDOW = 20, 10, 50
# An action is unsupported beyond the distance that 95% of the logged actions keep, within these shares of the range.
_LEAST_TOLERANCE, _MOST_TOLERANCE = 0.05, 0.5
# The share of states in which the policy may be unsupported, over and above the logs' own.
_ALLOWED_EXCESS = 0.1
_RANDOM_FEATURES, _KNOTS = 200, 30
# A difference in the predicted action counts this many times as much as one in all the inputs together.
_PREDICTION_WEIGHT = 5.0
# The worst 2% of the errors are left out, since no fit is exact where a rule switches.
_TRIMMED, _LEAST_UNEXPLAINED = 0.02, 0.02
_ROUNDING = 1e-6
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class StepSample:
    """An even sample of the training steps and of the held-out ones, drawn while they are loaded."""

    def __init__(self, model: Model, total: int) -> None:
        self.window = _MEMORY_WINDOW if model.memory_size else 1
        """Held-out steps are drawn in sequences of this length."""
        probes = min(_PROBES, max(2 * _MEMORY_WINDOW, _PROBE_BYTES // space_bytes(model.spec.observation_space)))
        self._shares, self._seen = (_REFERENCES / total, 10 * probes / total), [0, 0]
        self.parts: tuple[list[Tree], list[Tree]] = ([], [])

    def add(self, block: TrajectoryBlock, is_held_out: bool) -> None:
        numbers = (self._seen[is_held_out] + np.arange(block.length)) // (self.window if is_held_out else 1)
        self._seen[is_held_out] += block.length
        # A fixed stride could fall on the same step of every episode.
        if len(rows := np.flatnonzero(numbers * _GOLDEN_RATIO % 1 < self._shares[is_held_out])):
            columns = {"states": block.states, "masks": block.masks, "ends": block.terminated | block.truncated}
            steps = tree_map(itemgetter((rows, 0)), columns | {"actions": block.actions})
            inputs = np.hstack([leaf.reshape(len(rows), -1) for leaf in leaves(steps["states"])])
            steps["inputs"] = inputs[:, :: 1 + (inputs.shape[1] - 1) // _MOST_INPUTS].astype(np.float64)
            self.parts[is_held_out].append(steps if is_held_out else {key: steps[key] for key in ("inputs", "actions")})

    def support(self, model: Model) -> "Support | None":
        """`None` if there are too few steps to tell."""
        if min(sum(len(part["actions"]) for part in parts) for parts in self.parts) < _LEAST_STEPS:
            return None
        references, probes = (tree_map(lambda *parts: np.concatenate(parts), *parts) for parts in self.parts)
        return Support(model, references, probes, min(self.window, len(probes["actions"])))


class Support:
    """Similar states are the training states that are nearest in their inputs, and in the action that those predict.

    With many inputs, even the nearest states differ in those that the controller uses, and their actions would cover the
    whole range. Matching on a prediction mends that, as matching on a propensity score does.
    """

    def __init__(self, model: Model, references: Tree, probes: Tree, window: int) -> None:
        count = len(probes["actions"]) // window * window
        self._model, self._probes, self._window = model, tree_map(itemgetter(slice(count)), probes), window
        self._discrete_sizes = model.spec.actions.layout.discrete_sizes
        self._known, self._logged = (_rows(steps["actions"]) for steps in (references, self._probes))
        self._ranges = _ranges(np.r_[self._known, self._logged], model.spec.actions)
        inputs, targets = _standardised(references["inputs"], self._probes["inputs"]), self._targets(self._known)
        predicted = _regression(inputs, targets)
        places = np.c_[inputs / inputs.shape[1] ** 0.5, _PREDICTION_WEIGHT * predicted]
        self._neighbours = _nearest(*np.split(places, [len(targets)]))
        guesses = targets[self._neighbours[:, 0]], self._rounded(predicted[len(targets) :])
        self.unexplained = min(map(self._unexplained, guesses))
        """The share of the held-out actions' variance that neither the nearest state nor the regression predicts."""
        self._own_distances = self._distances(self._logged)
        self._tolerance = np.quantile(self._own_distances, 0.95).clip(_LEAST_TOLERANCE, _MOST_TOLERANCE)
        self._actor: Actor | None = None

    def figures(self, executor: Executor, progress: float) -> dict[str, float]:
        """The policy's figures, and for comparison those of the held-out steps' own actions."""
        actions, unexplained = self._act(executor, progress), self.unexplained
        # The policy fits rules that the regression cannot. But a memory could predict an action from the one before.
        if not self._model.memory_size:
            unexplained = min(unexplained, self._unexplained(self._targets(actions)))
        figures = {"support_unexplained": unexplained}
        for name, distances in (("support", self._distances(actions)), ("support_logged", self._own_distances)):
            figures[f"{name}_distance"] = float(distances.mean())
            figures[f"{name}_outside"] = float((distances > self._tolerance).mean())
        return figures

    def _unexplained(self, guesses: Array) -> float:
        errors = np.sort(((guesses - self._targets(self._logged)) ** 2).sum(axis=1))
        variance = self._targets(self._known).var(axis=0).sum()
        return float(errors[: round((1 - _TRIMMED) * len(errors))].mean() / max(variance, 1e-6))

    def _act(self, executor: Executor, progress: float) -> Array:
        """A memory is given the logged actions, since the logged states followed from those."""
        probes, window, actions = self._probes, self._window, np.zeros_like(self._logged)
        self._actor = actor = self._actor or Actor(self._model, len(actions) // window, executor)
        actor.hyper.refresh(progress, 0)
        actor.next_memories[:] = 0
        for step in range(window):
            steps = tree_map(itemgetter(slice(step, None, window)), probes)
            actions[step::window] = _rows(actor(steps["states"], steps["masks"]))
            if self._model.memory_size:
                actor.next_memories[:, self._model.action_columns] = _rows(steps["actions"])
                actor.next_memories[steps["ends"]] = 0
        return actions

    def _distances(self, actions: Array) -> Array:
        """To the nearest action of a similar state, in the dimension that differs most, as a share of its logged range."""
        differences = np.abs(self._known[self._neighbours] - actions[:, None])
        is_discrete = np.arange(actions.shape[1]) < len(self._discrete_sizes)
        return np.asarray(np.where(is_discrete, differences > 0, differences / self._ranges).max(axis=2).min(axis=1))

    def _targets(self, actions: Array) -> Array:
        """Discrete dimensions become one-hot over their logged values, and continuous ones are standardised."""
        count, known = len(self._discrete_sizes), self._known
        one_hots = [actions[:, [dim]] == np.unique(known[:, dim])[:_MOST_INPUTS] for dim in range(count)]
        scales = np.where(np.ptp(known, axis=0) > _ROUNDING, known.std(axis=0), self._ranges)
        return np.hstack([*one_hots, (actions / scales)[:, count:]])

    def _rounded(self, guesses: Array) -> Array:
        sizes = [len(np.unique(self._known[:, dim])[:_MOST_INPUTS]) for dim in range(len(self._discrete_sizes))]
        *scores, continuous = np.split(guesses, np.cumsum(sizes), axis=1)
        return np.hstack([*(np.eye(part.shape[1])[part.argmax(axis=1)] for part in scores), continuous])


def warn_if_unexplored(unexplained: float) -> None:
    if unexplained <= _LEAST_UNEXPLAINED:
        log.warning(
            "The logged action is almost a function of the observation, so the logs do not show what other actions would "
            "do, and nothing better than a copy of the controller can be learned. To improve on it, log periods in which "
            "the action is varied."
        )


def announce_support(held_out: dict[str, Any]) -> None:
    if "support_distance" not in held_out:
        log.info("There are too few held-out steps to say whether the logs support the policy.")
        return
    outside, own_outside = held_out["support_outside"], held_out["support_logged_outside"]
    is_supported = outside <= own_outside + _ALLOWED_EXCESS
    log.log(
        logging.INFO if is_supported else logging.WARNING,
        "The logs %s the policy. On held-out periods, its actions lie on average %.1f%% of their range from the nearest one "
        "logged in similar states, and far from all of those in %.0f%% of states. For the logged actions, that is %.1f%% "
        "and %.0f%%. This does not show how well the policy controls.",
        "support" if is_supported else "do not support", 100 * held_out["support_distance"], 100 * outside,
        100 * held_out["support_logged_distance"], 100 * own_outside,
    )  # fmt: skip
    warn_if_unexplored(held_out["support_unexplained"])


def _rows(actions: Array) -> Array:
    return actions.reshape(len(actions), -1).astype(np.float64)


def _ranges(logged: Array, actions: ActionMap) -> Array:
    """Each dimension's logged range, or that of its bounds if it never varied.

    Where the bounds are equal too, every output of the policy gives the logged action, so no difference counts.
    """
    bounded = np.zeros(logged.shape[1])
    for part in leaves(actions.parts):
        bounded[part.columns] = np.where(part.radius.ravel() > 0, 2, np.inf)
    spans = np.ptp(logged, axis=0)
    return np.where(spans > _ROUNDING, spans, bounded)


def _standardised(references: Array, probes: Array) -> Array:
    """Returns both, end to end. A rare wild reading must not flatten its input."""
    low, high = np.quantile(references, [0.01, 0.99], axis=0)
    usual = np.where(high > low, references.clip(low, high), references)
    mean, scale = usual.mean(axis=0), np.where(np.ptp(usual, axis=0) > 0, usual.std(axis=0), np.inf)
    return np.asarray(((np.r_[references, probes] - mean) / scale).clip(-10, 10))


def _nearest(references: Array, probes: Array) -> Array:
    """For each probe, the indices of its nearest references, nearest first."""
    norms, found = (references**2).sum(axis=1), []
    for batch in np.array_split(probes, 1 + len(probes) // 100):
        distances = norms - 2 * batch @ references.T
        nearest = distances.argpartition(_NEIGHBOURS - 1, axis=1)[:, :_NEIGHBOURS]
        found.append(np.take_along_axis(nearest, np.take_along_axis(distances, nearest, 1).argsort(axis=1), 1))
    return np.concatenate(found)


def _regression(inputs: Array, targets: Array) -> Array:
    """Predicts every row's target from those of the first rows, on random ReLU features (Rahimi and Recht 2007).

    Further features bend along the linear fit, since most controllers are a linear rule that saturates or switches.
    """
    count, random = len(targets), np.random.default_rng(0)
    inputs = np.c_[inputs, np.ones(len(inputs))]

    def fit(features: Array) -> Array:
        known = features[:count]
        weights = np.linalg.solve(known.T @ known + 1e-2 * np.eye(known.shape[1]), known.T @ targets)
        return np.asarray(features @ weights)

    linear = fit(inputs)[:, : _RANDOM_FEATURES // _KNOTS]
    knots = np.quantile(linear[:count], np.linspace(0, 1, _KNOTS + 2)[1:-1], axis=0)
    bends = (linear[:, None] - knots).reshape(len(inputs), -1)
    directions = random.normal(size=(inputs.shape[1], min(_RANDOM_FEATURES, count // 10)))
    return fit(np.c_[inputs, np.c_[bends, inputs @ directions / inputs.shape[1] ** 0.5].clip(0)])
