"""The result of an evaluation, and which of its episodes are copies of each other, and so no further evidence."""

import logging
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.episodes import Episode
from rltrain.training.figures import episode_means, final_info, info_per_step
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
            "length_mean": means.pop("length"),
            "episodes_cut": sum(episode.was_cut for episode in episodes),
            "engine_faults": engine_faults,
            **({"distinct_episodes": len(set(self.copies))} if self.copies else {}),
            **means,
            **final_info(episodes),
            "info_per_step": info_per_step(episodes),
        }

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
