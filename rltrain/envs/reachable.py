"""Digests of all the state that envs' Python code can reach. A resume is exact only if all of it comes back."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import gymnasium as gym

from rltrain.envs.hosted import EpisodeGenerator
from rltrain.inspection.digests import Digests
from rltrain.inspection.walker import Walker
from rltrain.utils.users_code import is_library_code


class _EnvWalker(Walker):
    def ignored_attributes(self, value: Any) -> Collection[str]:
        # A generator that each episode's seed replaces carries nothing to the next episode.
        is_reseeded = isinstance(value, gym.Space) and isinstance(value._np_random, EpisodeGenerator | None)
        return ("_np_random",) if is_reseeded else ()


def reachable_state(layers_by_row: Mapping[int, list[Any]]) -> dict[int, dict[str, str]]:
    """For each env in this process, a digest of each attribute, class attribute and global that it can reach."""
    every_layer = [layer for layers in layers_by_row.values() for layer in layers]
    digests = Digests(_EnvWalker(every_layer), every_layer)

    def parts_of(layer: Any) -> Iterator[tuple[str, Any]]:
        # A library's layer keeps nothing that matters, except in a user's function, as `TransformReward` has one.
        return (part for part in digests.parts_of(layer) if callable(part[1]) or not is_library_code(type(layer)))

    own = {
        row: digests.by_name(part for layer in layers for part in parts_of(layer))
        for row, layers in layers_by_row.items()
    }
    shared = digests.by_name(digests.shared())
    return {row: found | shared for row, found in own.items()}
