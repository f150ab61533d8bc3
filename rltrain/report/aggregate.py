"""Aggregates each setting's scores over envs, as in Agarwal et al. (2021)."""

import csv
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from rltrain.report.grouping import Group, by_env, by_setting, label_of
from rltrain.report.statistics import bootstrap, performance_profile, pooled_iqm, probability_of_improvement
from rltrain.report.tradeoffs import shortfall
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.trees import Array

Ranges: TypeAlias = dict[str, tuple[float, float]]
"""For each env, the scores that count as 0 and 1."""

_THRESHOLDS = 51
# Only the leading settings are compared in pairs, since each pair takes a bootstrap of its own.
_MOST_COMPARED = 12


def aggregate(groups: Sequence[Group], given: Ranges | None) -> tuple[list[dict[str, Any]], Ranges, list[str]]:
    """A row for each setting as `--json` gives it, best first; the ranges that were used; and notes for the reader."""
    envs, settings, notes = {alike[0].env_name: alike for alike in by_env(groups)}, by_setting(groups), []
    shared = [name for name in envs if all(any(g.env_name == name for g in own) for _, own in settings)]
    if len(shared) < 2:
        reason = "There is no aggregate, since no two envs have finished runs of every setting."
        return [], {}, [reason] if len(envs) > 1 else []
    ranges = {name: _range_of(name, envs[name], given) for name in shared}
    if left_out := [name for name in envs if name not in shared]:
        notes.append(f"The aggregate leaves out {', '.join(left_out)}, which not every setting has run on.")
    tied = [name for name, (low, high) in ranges.items() if low == high]
    if tied and tied != shared:
        notes.append(f"The aggregate leaves out {', '.join(tied)}, where every run has the same score.")
        shared = [name for name in shared if name not in tied]
    scores = [[_normalised(members, name, *ranges[name]) for name in shared] for _, members in settings]
    if any(len({len(own) for own in by_name}) > 1 for by_name in scores):
        notes.append("Envs have unequal numbers of runs, so those with more weigh more in the aggregate's IQM.")
    if min(len(own) for by_name in scores for own in by_name) < 2:
        notes.append("An env with one run adds nothing to the aggregate's intervals, which are then too narrow.")
    shortfalls = [shortfall(g for g in members if g.env_name in shared) for _, members in settings]
    if any(shortfalls):
        notes.append("In the aggregate, settings with a run that did not meet its limits rank last.")
    return _ranked([params for params, _ in settings], scores, shortfalls, shared), ranges, notes


def _ranked(
    settings: list[dict[str, Any]], scores: list[list[Array]], shortfalls: list[float], envs: list[str]
) -> list[dict[str, Any]]:
    """`scores` has each setting's normalised scores on each of `envs`."""
    order = sorted(range(len(settings)), key=lambda i: (shortfalls[i], -pooled_iqm(scores[i])))
    ranked = [(settings[i], scores[i]) for i in order]
    everything = np.concatenate([own for by_name in scores for own in by_name])
    thresholds = np.linspace(min(0, everything.min()), max(1, everything.max()), _THRESHOLDS)
    profile, rows = functools.partial(performance_profile, thresholds=thresholds), []
    for place, (params, own) in enumerate(ranked, 1):
        row = {"rank": place, "label": label_of(params), "params": params, "envs": envs, "n": sum(map(len, own))}
        row |= {"mean": float(np.mean([on_env.mean() for on_env in own]))} | bootstrap("iqm", pooled_iqm, own)
        row["profile"] = {"thresholds": thresholds.tolist()} | bootstrap("share", profile, own)
        row["improvement"] = {
            label_of(other): bootstrap("probability", probability_of_improvement, own, theirs)
            for other, theirs in ranked[:_MOST_COMPARED]
            if other is not params
        }
        rows.append(row)
    return rows


def read_ranges(path: Path) -> Ranges:
    """Lines of `env,low,high`, under a header or not."""
    try:
        rows = [row for row in csv.reader(path.read_text("utf-8-sig").splitlines()) if "".join(row).strip()]
    except UnicodeError:
        raise SettingError("--ranges", f"{path} is not UTF-8 text.") from None
    ranges = {}
    for number, row in enumerate(rows):
        try:
            low, high = map(float, row[1:3])
        except ValueError:
            if number or len(row) < 3:
                raise SettingError("--ranges", f"each line must be env,low,high, not {','.join(row)}.") from None
            continue
        if not (np.isfinite([low, high]).all() and low < high):
            raise SettingError("--ranges", f"{row[0]} must have low below high.")
        ranges[row[0].strip()] = (low, high)
    return ranges


def _range_of(name: str, groups: Sequence[Group], given: Ranges | None) -> tuple[float, float]:
    if given is None:
        return min(group.scores.min() for group in groups), max(group.scores.max() for group in groups)
    for key in (name, name.partition(" ")[0]):
        if key in given:
            return given[key]
    raise SettingError("--ranges", f"has no line for {name}.{suggest(name, given)}")


def _normalised(groups: Sequence[Group], name: str, low: float, high: float) -> Array:
    """Where every run ties on every env, each counts as 1."""
    scores = np.concatenate([group.scores for group in groups if group.env_name == name])
    return (scores - low) / (high - low) if high > low else np.ones(len(scores))
