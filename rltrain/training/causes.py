"""Likely causes of a failed run, measured on its newest steps. Each rule returns its sentences, or `None`.

A healthy run can show several of these, such as actions at a bound. They explain a failure and do not prove one.
"""

import math

import numpy as np

from rltrain.networks.inputs import is_measurement
from rltrain.networks.outliers import usual_range
from rltrain.specs.spaces import EnvSpec, leaf_name, space_tree
from rltrain.specs.team import Team
from rltrain.training.recent_steps import Steps
from rltrain.utils.trees import Array, TreePath, walk

_LEAST_STEPS = 100
_RARE_REWARD = 1e-3
_HUGE = 300.0
"""A penalty's size, in multiples of the size that nine in ten rewards stay below."""
_NEAR_BOUND = 0.9
"""On the agent's scale of -1 to 1."""
# Exploration moves some actions off a bound, and replaces a few discrete ones.
_STUCK_AT_BOUND, _STUCK_ON_VALUE = 0.75, 0.9


def likely_causes(steps: Steps, spec: EnvSpec) -> list[str]:
    """Faults of the env come first, since the policy's own behaviour may only follow from them."""
    if len(steps) < _LEAST_STEPS:
        return []
    of_the_env = [missing_reward(steps), frozen_observations(steps), wild_readings(steps, spec)]
    return list(filter(None, [*of_the_env, huge_penalties(steps), stuck_actions(steps, spec)]))


def missing_reward(steps: Steps) -> str | None:
    usual = float(np.median(steps.rewards)) + 0.0
    # Where each step pays or costs the same, as in CartPole, a termination is the signal.
    count = int(((steps.rewards != usual) | (steps.terminated & bool(usual))).sum())
    if count > _RARE_REWARD * len(steps):
        return None
    found = f"Rewards are very rare: all but {count}" if count else "No reward was seen: all"
    return (
        f"{found} of the last {len(steps):,} steps paid {usual:g}. Check the env's reward, pay for progress, or start "
        "some episodes nearer to the goal."
    )


def frozen_observations(steps: Steps) -> str | None:
    if any((values != values[0]).any() for values in steps.observations):
        return None
    return f"The observation never changed in the last {len(steps):,} steps. Check that the env updates it."


def wild_readings(steps: Steps, spec: EnvSpec) -> str | None:
    """Names the input that has the most of them."""
    found = []
    for (path, space), leaf in zip(walk(space_tree(spec.observation_space)), steps.observations, strict=True):
        if not is_measurement(space) or (is_present := _is_present(steps, spec, path)).sum() < _LEAST_STEPS:
            continue
        values = leaf.reshape(len(steps), -1)[is_present].astype(np.float64)
        low, high, margin = usual_range(values)
        is_wild = (values < low - margin) | (values > high + margin)
        for column in np.flatnonzero(is_wild.any(axis=0)):
            name = leaf_name((*path, *map(int, np.unravel_index(column, leaf.shape[1:]))))
            wild = values[is_wild[:, column], column]
            found.append((len(wild), name, wild[np.abs(wild - low[column]).argmax()], low[column], high[column]))
    if not found:
        return None
    count, name, value, usual_low, usual_high = max(found)
    others = f" Other inputs with some: {len(found) - 1}." if len(found) > 1 else ""
    return (
        f"{name} has wild readings: as far out as {value:.6g}, on {count} of the last {len(steps):,} steps, where it is "
        f"usually {usual_low:.3g} to {usual_high:.3g}.{others} If they are faults, replace them with the last good reading."
    )


def huge_penalties(steps: Steps, at_most: float = math.inf) -> str | None:
    """Only those count that the last quarter of the steps still incurred, and whose size is `at_most`."""
    if not (sizes := np.abs(steps.rewards[steps.rewards != 0])).size:
        return None
    usual, late = float(np.quantile(sizes, 0.9)), steps.rewards[-math.ceil(len(steps) / 4) :]
    if not (penalties := late[(late < -_HUGE * usual) & (late >= -at_most)]).size:
        return None
    return (
        f"Huge penalties are still incurred: down to {penalties.min():.6g}, on {penalties.size} of the last "
        f"{len(late):,} steps, where most rewards are within {usual:.3g} of 0. A cost that grows as the danger nears "
        "is easier to learn from."
    )


def stuck_actions(steps: Steps, spec: EnvSpec) -> str | None:
    """Names the dimension that is the most stuck in the last quarter of the steps."""
    quarter, found = slice(-math.ceil(len(steps) / 4), None), []
    for path, part in walk(spec.actions.parts):
        if len(late := steps.actions[quarter][_is_present(steps, spec, path)[quarter]]) < _LEAST_STEPS / 4:
            continue
        for index, values in zip(np.ndindex(part.space.shape), late[:, part.columns].T, strict=True):
            name, low, high = leaf_name((*path, *index), "action"), part.low[index], part.high[index]
            if low == high:
                continue
            if part.discrete_sizes:
                shares = np.bincount(values.astype(np.int64)) / len(late)
                if shares.max() >= _STUCK_ON_VALUE:
                    found.append((shares.max(), f"{name} is stuck on {int(low) + shares.argmax()}", "", len(late)))
            elif part.is_bounded:
                cure = " If good actions are a small part of the range, narrow it with env.action_bounds."
                for side, bound, sign in (("lower", low, -1), ("upper", high, 1)):
                    if (share := (sign * values >= _NEAR_BOUND).mean()) >= _STUCK_AT_BOUND:
                        finding = f"{name} is stuck at or near its {side} bound, {bound:g},"
                        found.append((share, finding, cure, len(late)))
    if not found:
        return None
    share, finding, cure, count = max(found)
    others = f" Other stuck dimensions: {len(found) - 1}." if len(found) > 1 else ""
    return f"{finding} in {share:.0%} of the last {count:,} steps.{others}{cure}"


def _is_present(steps: Steps, spec: EnvSpec, path: TreePath) -> Array:
    """At which steps this part of the observation or the action was real, and not that of a team's absent agent."""
    if not spec.is_team:
        return np.ones(len(steps), np.bool_)
    # A team's flags are the last leaf of its observation.
    return np.asarray(steps.observations[-1][:, list(Team(spec).members).index(str(path[0]))] != 0)
