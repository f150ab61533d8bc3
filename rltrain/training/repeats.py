"""Finds evaluation episodes that are copies of each other, and so are no further evidence."""

import zlib
from collections.abc import Hashable, Sequence

from rltrain.sampler.core import DirectSamplerCore
from rltrain.sampler.episodes import Episode
from rltrain.utils.trees import leaves


class Checksums:
    """Of each episode's observations and rewards, by its env and its number."""

    def __init__(self) -> None:
        self.first: dict[tuple[int, int], int] = {}
        """Of the first observation alone."""
        self._whole: dict[tuple[int, int], int] = {}

    def observe(self, core: DirectSamplerCore) -> None:
        """Call before each step."""
        ledger, parts = core.episodes, leaves(core.out.obs)
        for row, start in enumerate(ledger.started_at):
            key = ledger.identity(row)
            checksum = 0 if start == ledger.steps else hash((self._whole[key], ledger.scores[row]))
            for part in parts:
                checksum = zlib.crc32(part[row].tobytes(), checksum & 0xFFFFFFFF)
            self._whole[key] = checksum
            if start == ledger.steps:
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
