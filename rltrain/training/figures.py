"""Sums up episodes: returns, lengths, outcomes, and the numbers in `info`."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rltrain.sampler.episodes import Episode
from rltrain.sampler.games.match import outcome_rates
from rltrain.specs.info import InfoTotals

_SUCCESS_KEYS = ("is_success", "success")


def episode_means(episodes: Sequence[Episode], score: str, is_game: bool) -> dict[str, float]:
    """`score` is `env.score`. The returns beneath and above the wrappers are given if they differ by more than rounding."""
    scores, others = [e.score for e in episodes], [e.other_score for e in episodes if e.other_score is not None]
    means = {"return": float(np.mean(scores)), "length": float(np.mean([e.length for e in episodes]))}
    if len(others) == len(scores) and not np.allclose(scores, others, rtol=1e-5, atol=1e-6 * np.abs(scores).max()):
        inner, outer = (scores, others) if score == "inner" else (others, scores)
        means |= {"return_inner": statistics.fmean(inner), "return_outer": statistics.fmean(outer)}
    return means | (outcome_rates(episodes) if is_game else {})


def final_info(episodes: Sequence[Episode]) -> dict[str, Any]:
    """`info` is the mean over episodes of each key's last value. If the last step lacks a key, its mean stands in."""
    ends = defaultdict(list)
    for episode in episodes:
        means = (episode.info or InfoTotals()).means()
        final_last = sorted(means, key=lambda tag: tag.startswith("final_info/"))
        for key, value in {tag.partition("/")[2]: means[tag] for tag in final_last}.items():
            ends[key].append(value)
    info = {key: statistics.fmean(values) for key, values in ends.items() if np.isfinite(values).all()}
    if key := next((key for key in _SUCCESS_KEYS if key in info), ""):
        # An episode that never reports success has failed.
        info[key] = sum(ends[key]) / len(episodes)
    return {"info": info} | ({"success_rate": info[key]} if key else {})


def info_per_step(episodes: Sequence[Episode]) -> dict[str, dict[str, float | None]]:
    """A key that some steps lack also has `steps`, the number that gave it. What is not finite is `None`, for JSON."""
    totals, steps, per_step = InfoTotals(), sum(episode.length for episode in episodes), {}
    totals.add_totals(*(episode.info for episode in episodes if episode.info))
    for tag, (total, count, low, high) in totals.items():
        if tag.startswith("info/"):
            figures = {"mean": total / count, "min": low, "max": high}
            finite = {name: float(value) if math.isfinite(value) else None for name, value in figures.items()}
            per_step[tag.removeprefix("info/")] = finite | ({"steps": count} if count < steps else {})
    return per_step


def as_scalars(scores: dict[str, Any]) -> dict[str, float]:
    """The curves' tags for a scorer's result. A score that is the training return has its curve already."""
    if "episodes" not in scores:
        return {f"held_out/{name}": loss for name, loss in scores.get("held_out", {}).items()}
    scalars = {"return": scores["return_mean"], "return_std": scores["return_std"], "length": scores["length_mean"]}
    scalars |= {"engine_faults": scores["engine_faults"]} if scores["engine_faults"] else {}
    scalars |= {name: value for name, value in scores.items() if name.endswith(("_rate", "_inner", "_outer"))}
    scalars |= {f"info/{key}": mean for key, mean in scores["info"].items()}
    means = {key: figures["mean"] for key, figures in scores["info_per_step"].items()}
    scalars |= {f"info_per_step/{key}": mean for key, mean in means.items() if mean is not None}
    return {f"eval/{name}": value for name, value in scalars.items()}
