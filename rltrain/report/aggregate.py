"""Each setting over all envs, as in Agarwal et al. (2021)."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.report.grouping import Group, by_env, by_setting
from rltrain.report.ranking import as_text, evaluation_words
from rltrain.report.statistics import (
    chance_of_improvement,
    interquartile_mean,
    middle_95,
    share_above,
    stratified_resamples,
)
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.trees import Array

_THRESHOLDS = 51
# Each pair takes a bootstrap of its own.
_MOST_COMPARED = 12


@dataclass
class Aggregate:
    rows: list[dict[str, Any]] = field(default_factory=list)
    """As `--json` gives them, best first."""
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For each env, the scores that count as 0 and 1."""
    notes: list[str] = field(default_factory=list)


def env_name(group: Group) -> str:
    return " ".join(evaluation_words(group.runs[0]))


def aggregate(groups: Sequence[Group], given_ranges: Mapping[str, tuple[float, float]] | None) -> Aggregate:
    envs, settings = {env_name(alike[0]): alike for alike in by_env(groups)}, by_setting(groups)
    if len(envs) < 2:
        return Aggregate()
    shared = [name for name in envs if all(name in map(env_name, members) for _, members in settings)]
    if len(shared) < 2:
        return Aggregate(notes=["There is no aggregate, since no two envs have finished runs of every setting."])
    result = Aggregate(ranges={name: _range_of(name, envs[name], given_ranges) for name in shared})
    if left_out := [name for name in envs if name not in shared]:
        result.notes.append(f"The aggregate leaves out {', '.join(left_out)}, which not every setting has run on.")
    tied = [name for name, (low, high) in result.ranges.items() if low == high]
    if tied and tied != shared:
        result.notes.append(f"The aggregate leaves out {', '.join(tied)}, where every run has the same score.")
        shared = [name for name in shared if name not in tied]
    scores = [[_normalised(members, name, *result.ranges[name]) for name in shared] for _, members in settings]
    if any(len({len(own) for own in by_name}) > 1 for by_name in scores):
        result.notes.append("Envs have unequal numbers of runs, so those with more weigh more in the aggregate's IQM.")
    if min(len(own) for by_name in scores for own in by_name) < 2:
        result.notes.append("An env with one run adds nothing to the aggregate's intervals, which are then too narrow.")
    ranked = sorted(zip(settings, scores, strict=True), key=lambda pair: -interquartile_mean(np.concatenate(pair[1])))
    labels = [
        " ".join(f"{key}={as_text(value)}" for key, value in params.items() if value is not None)
        for (params, _), _ in ranked
    ]
    everything = np.concatenate([own for by_name in scores for own in by_name])
    thresholds = np.linspace(min(0, everything.min()), max(1, everything.max()), _THRESHOLDS)
    resampled = [stratified_resamples(by_name, seed) for seed, (_, by_name) in enumerate(ranked)]
    for place, ((params, _), by_name) in enumerate(ranked):
        row = {"rank": place + 1, "label": labels[place], "params": params, "envs": shared, "n": sum(map(len, by_name))}
        row["mean"] = float(np.mean([own.mean() for own in by_name]))
        row |= _with_interval(
            "iqm", *(interquartile_mean(np.concatenate(s, axis=-1)) for s in (by_name, resampled[place]))
        )
        profile = _with_interval("share", *(share_above(s, thresholds) for s in (by_name, resampled[place])))
        row["profile"] = {"thresholds": thresholds.tolist()} | profile
        row["improvement"] = {
            labels[other]: _with_interval(
                "probability",
                chance_of_improvement(by_name, ranked[other][1]),
                chance_of_improvement(resampled[place], resampled[other]),
            )
            for other in range(min(len(ranked), _MOST_COMPARED))
            if other != place
        }
        result.rows.append(row)
    return result


def read_ranges(path: Path) -> dict[str, tuple[float, float]]:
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
                raise SettingError(
                    "--ranges", f"each line must be env,low,high with commas, not {','.join(row)}."
                ) from None
            continue
        if not (np.isfinite([low, high]).all() and low < high):
            raise SettingError("--ranges", f"{row[0]} must have low below high.")
        ranges[row[0].strip()] = (low, high)
    return ranges


def _range_of(
    name: str, groups: Sequence[Group], given: Mapping[str, tuple[float, float]] | None
) -> tuple[float, float]:
    if given is None:
        scores = [run.summary["eval_return"] for group in groups for run in group.runs]
        return min(scores), max(scores)
    for key in (name, name.partition(" ")[0]):
        if key in given:
            return given[key]
    raise SettingError("--ranges", f"has no line for {name}.{suggest(name, given)}")


def _normalised(groups: Sequence[Group], name: str, low: float, high: float) -> Array:
    """Where every run ties on every env, each counts as 1."""
    scores = np.array([run.summary["eval_return"] for group in groups if env_name(group) == name for run in group.runs])
    return (scores - low) / (high - low) if high > low else np.ones(len(scores))


def _with_interval(name: str, value: Array, resampled: Array) -> dict[str, Any]:
    low, high = middle_95(resampled)
    return {name: value.tolist(), "ci_low": low.tolist(), "ci_high": high.tolist()}
