"""Sums up played episodes: their returns, lengths, outcomes and `info`, and which are copies of each other."""

import logging
import math
import statistics
import zlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rltrain.report.limits import Measurement
from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.episodes import Episode
from rltrain.sampler.games.match import outcome_rates
from rltrain.specs.info import SUCCESS_KEYS, InfoTotals
from rltrain.specs.limits import Limit
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import leaves

log = logging.getLogger(__name__)


class Checksums:
    """A checksum of each episode's observations and rewards, by its env and its number."""

    def __init__(self) -> None:
        self.first: dict[tuple[int, int], int] = {}
        """The checksum of the first observation alone."""
        self._whole: dict[tuple[int, int], int] = {}

    def observe(self, core: DirectSamplerCore) -> None:
        """Call before each step."""
        episodes, parts = core.episodes, leaves(core.out.obs)
        for row, start in enumerate(episodes.started_at):
            key = episodes.identity(row)
            checksum = 0 if start == episodes.steps else hash((self._whole[key], episodes.scores[row]))
            for part in parts:
                checksum = zlib.crc32(part[row].tobytes(), checksum & 0xFFFFFFFF)
            self._whole[key] = checksum
            if start == episodes.steps:
                self.first[key] = checksum

    def of_copies(self, episodes: Sequence[Episode], is_game: bool) -> list[Hashable] | None:
        """A label for each episode, which its copies share, or `None` if the episodes are independent.

        Independent episodes of a small env often coincide. So they count as copies only if all are the same, or if
        every env plays the same sequence of them. In a game, neighbouring envs start from opposite seats.
        """
        labels = {(e.env, e.number): (self._whole[e.env, e.number], e.score, e.length) for e in episodes}
        neighbours = {(env, number): (env - 1 - is_game, number) for env, number in labels}
        matches = [labels[key] == labels[other] for key, other in neighbours.items() if other in labels]
        is_constant = len(set(labels.values())) == 1 < len(labels)
        return list(labels.values()) if is_constant or (matches and all(matches)) else None


class Played:
    def __init__(
        self, episodes: list[Episode], core: DirectSamplerCore, engine_faults: int, checksums: Checksums | None
    ) -> None:
        """`episodes` are in an order that is the same for every player."""
        self.episodes, self._is_game = episodes, core.spec.is_game
        self.copies = checksums.of_copies(episodes, self._is_game) if checksums else None
        self.first_observations = [checksums.first[e.env, e.number] for e in episodes] if checksums else []
        means = episode_means(episodes, core.score, self._is_game)
        self.figures: dict[str, Any] = {
            "episodes": len(episodes),
            "return_mean": means.pop("return"),
            "return_std": float(np.std([episode.score for episode in episodes])),
            **_each_return(episodes),
            "length_mean": means.pop("length"),
            "episodes_cut": sum(episode.was_cut for episode in episodes),
            "engine_faults": engine_faults,
            **({"distinct_episodes": len(set(self.copies))} if self.copies else {}),
            **means,
            **_final_info(episodes),
            "info_per_step": _info_per_step(episodes),
        }

    def judge(self, limits: Sequence[Limit]) -> None:
        """Adds a verdict on each limit to the figures."""
        episodes = self.episodes
        # Copies are no evidence, unless the env is deterministic, which shows only once one env has repeated an episode.
        if self.copies and (len(set(self.copies)) > 1 or not any(episode.number for episode in episodes)):
            # Equal episodes of one env all count, or a common one would weigh no more than a rare one.
            episodes = list({(e.number, label): e for e, label in zip(episodes, self.copies, strict=True)}.values())
        was_cut = any(episode.was_cut for episode in episodes)
        if limits:
            self.figures["limits"] = {own.limit.key: own.verdict(was_cut) for own in measured(limits, episodes)}

    def warn_of_cuts(self) -> bool:
        if cut := next((episode for episode in self.episodes if episode.was_cut), None):
            log.warning(
                "Evaluation episodes were cut after %s steps, so the score is not that of whole episodes. Set "
                "env.max_episode_steps to the task's time limit, or raise trainer.eval_max_steps.", f"{cut.length:,}",
            )  # fmt: skip
        return cut is not None

    def warn_of_copies(self, even_if_unsure: bool) -> None:
        """A deterministic env needs no warning, but is recognised only once one env has played an episode twice."""
        if self.copies is None or self._is_game:
            return
        distinct, is_unsure = len(set(self.copies)), not any(episode.number for episode in self.episodes)
        if distinct > 1 or (is_unsure and even_if_unsure):
            log.warning(
                "The evaluation envs repeat each other's episodes: of %d, only %d %s distinct. Unless the env is "
                "deterministic, draw from self.np_random, which is seeded for each episode, or give each env its own "
                "data with env.index_kwarg.", len(self.episodes), distinct, "are" if distinct > 1 else "is",
            )  # fmt: skip


def measured(limits: Sequence[Limit], episodes: Sequence[Episode]) -> list[Measurement]:
    infos, lengths = [episode.info for episode in episodes], [episode.length for episode in episodes]
    return [Measurement.of(limit, infos, lengths, sum(episode.lost for episode in episodes)) for limit in limits]


def episode_means(episodes: Sequence[Episode], score: str, is_game: bool) -> dict[str, float]:
    """`score` is `env.score`. The returns beneath and above the wrappers are given if they differ by more than rounding."""
    scores, others = [e.score for e in episodes], [e.other_score for e in episodes if e.other_score is not None]
    means = {"return": float(np.mean(scores)), "length": float(np.mean([e.length for e in episodes]))}
    if len(others) == len(scores) and not np.allclose(scores, others, rtol=1e-5, atol=1e-6 * np.abs(scores).max()):
        inner, outer = (scores, others) if score == "inner" else (others, scores)
        means |= {"return_inner": statistics.fmean(inner), "return_outer": statistics.fmean(outer)}
    return means | (outcome_rates(episodes) if is_game else {})


def _each_return(episodes: Sequence[Episode]) -> dict[str, Any]:
    returns, seeds = [float(episode.score) for episode in episodes], [episode.seed for episode in episodes]
    tail = {"return_min": min(returns), "return_p05": float(np.percentile(returns, 5))}
    return tail | {"worst_seed": seeds[returns.index(min(returns))], "returns": returns, "seeds": seeds}


def reported(episodes: list[Episode], only_seed: int | None) -> list[Episode]:
    """All of the episodes, or the one that is being replayed."""
    if not (chosen := [episode for episode in episodes if only_seed in (None, episode.seed)]):
        raise SettingError(
            "--replay", f"no episode had the seed {only_seed}. Add it to the command that reported that seed."
        )
    return chosen


def _final_info(episodes: Sequence[Episode]) -> dict[str, Any]:
    """`info` is the mean over episodes of each key's last value. If the last step lacks a key, its mean stands in."""
    ends = defaultdict(list)
    for episode in episodes:
        means = (episode.info or InfoTotals()).means()
        final_last = sorted(means, key=lambda tag: tag.startswith("final_info/"))
        for key, value in {tag.partition("/")[2]: means[tag] for tag in final_last}.items():
            ends[key].append(value)
    info = {key: statistics.fmean(values) for key, values in ends.items() if np.isfinite(values).all()}
    if key := next((key for key in SUCCESS_KEYS if key in info), ""):
        # An episode that never reports success has failed.
        info[key] = sum(ends[key]) / len(episodes)
    return {"info": info} | ({"success_rate": info[key]} if key else {})


def _info_per_step(episodes: Sequence[Episode]) -> dict[str, dict[str, float | None]]:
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
    for key, verdict in scores.get("limits", {}).items():
        scalars |= {f"limits/{key}/{name}": verdict[name] for name in ("value", "ci_high") if verdict[name] is not None}
    return {f"eval/{name}": value for name, value in scalars.items()}
