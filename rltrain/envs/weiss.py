"""weiss-sim, a two-player card game with a batched engine."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.envs.batched import BatchEngine
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.imports import require_extra
from rltrain.utils.settings import Natural, check
from rltrain.utils.trees import Array

_FIELDS = ("obs", "rewards", "terminated", "truncated", "actor", "decision_id", "engine_status")


class Weiss(BatchEngine):
    """`blocked_actions` are [first, last] ranges that masks leave out. `pool_settings` go to `make_pool`."""

    seats = 2
    has_masks = True

    def __init__(
        self, num_envs: int, decks: Sequence[str], blocked_actions: Sequence[Sequence[int]] = (), **pool_settings: Any
    ) -> None:
        require_extra("weiss", "env.id", "weiss")
        import weiss_sim

        self.observation_space = spaces.Box(-1, np.iinfo(np.int32).max, (weiss_sim.OBS_LEN,), np.int32)
        self.action_space = spaces.Discrete(weiss_sim.ACTION_SPACE_SIZE)
        self.layout = weiss_sim.SPEC_HASH
        self._allowed = np.ones(weiss_sim.ACTION_SPACE_SIZE, np.uint8)
        for span in check("env.kwargs.blocked_actions", blocked_actions, Sequence[Sequence[Natural]]):
            if len(span) != 2 or not span[0] <= span[1] < len(self._allowed):
                raise SettingError("env.kwargs.blocked_actions", f"{span} is no [first,last] range of actions.")
            self._allowed[span[0] : span[1] + 1] = 0
        settings: dict[str, Any] = {"num_threads": 1, "curriculum_json": json.dumps({"enable_approx_effects": True})}
        # Under any other error policy, an illegal action is a silent no-op.
        self._pool, buffers = weiss_sim.make_pool(
            "train", num_envs, deck_lists=_decks(decks), layout="mask", error_policy="raise", **settings | pool_settings
        )
        self._shown: Any = buffers.out
        self._rows = np.arange(num_envs, dtype=np.uint32)

    def reset(self, rows: Sequence[int], seeds: Sequence[int], out: BatchOutMinimalBuffers) -> None:
        self._pool.reset_indices_with_episode_seeds_into(rows, seeds, self._shown)
        # The engine also clears the other rows' rewards, so only these are copied.
        self._copy(rows, out)

    def step(self, actions: Array, out: BatchOutMinimalBuffers) -> None:
        self._pool.step_into(actions.astype(np.uint32), self._shown)
        self._copy(slice(None), out)

    def heuristic_actions(self) -> Array:
        actions = np.zeros(len(self._rows), np.uint16)
        self._pool.choose_heuristic_public_profile_actions_into(self._rows, actions, "base")
        return actions

    def _copy(self, rows: Any, out: BatchOutMinimalBuffers) -> None:
        for name in _FIELDS:
            getattr(out, name)[rows] = getattr(self._shown, name)[rows]
        legal = self._shown.masks[rows]
        masks = legal & self._allowed
        only_blocked = ~masks.view(np.bool_).any(axis=1)
        masks[only_blocked] = legal[only_blocked]
        out.masks[rows] = masks


def _decks(names: Sequence[str]) -> list[list[int]]:
    from weiss_sim import cards

    if len(check("env.kwargs.decks", names, Sequence[str])) != 2:
        raise SettingError("env.kwargs.decks", "must name one deck for each of the two seats.")
    known = cards.presets()
    if unknown := [name for name in names if name not in known]:
        hint = suggest(unknown[0], known)
        raise SettingError("env.kwargs.decks", f"there is no deck {unknown[0]}.{hint} Decks: {', '.join(known)}.")
    return [cards.builder(initial=name).build(rules_profile="approx", card_pool="all") for name in names]
