"""Puts envs back into the middle of their episodes. Pickling would lose MuJoCo's and ALE's state in silence."""

from typing import Any

import numpy as np

from rltrain.base.trees import Array, leaves
from rltrain.data.env_output import BatchOutMinimalBuffers
from rltrain.envs.engine import Engine
from rltrain.sampler.episodes import EpisodeLedger


def replay_episodes(
    engine: Engine, out: BatchOutMinimalBuffers, ledger: EpisodeLedger, shown: Any, own_seats: Array | int
) -> list[int]:
    """Replays each episode from its seed and actions. Returns the rows that did not arrive at `shown`.

    Engines step in lockstep, so each episode starts when it has to in order for all to arrive together.
    Until then its env idles through throw-away episodes.
    """
    everyone, layout = list(range(engine.num_envs)), engine.spec.actions.layout
    if not engine.is_replayable():
        return everyone
    first_step = ledger.steps - len(ledger.actions)
    starts = np.array(ledger.started_at) - first_step
    lost = starts < 0
    scores = np.zeros(engine.num_envs)
    due = np.ones(engine.num_envs, np.bool_)
    for step in range(len(ledger.actions) + 1):
        if rows := np.flatnonzero(due | (starts == step)).tolist():
            if engine.reset(rows, ledger.seeds(rows), out):
                return everyone
            scores[rows] = 0
        if step == len(ledger.actions):
            break
        actions, idle = ledger.actions[step].copy(), lost | (starts > step)
        own = out.actor == own_seats if engine.spec.is_game else True
        if layout.choices:
            # A replay that has strayed must not hand the env an illegal action. A heuristic knows no masks.
            lost |= ~idle & own & ~layout.are_legal(actions, out.masks)
            first_legal = layout.from_scores(out.masks, np.zeros((len(actions), layout.amounts)))
            actions[idle | lost] = first_legal[idle | lost]
        engine.step(engine.spec.actions.to_env(actions), out)
        scores += np.where(own, out.rewards, -out.rewards)
        due = out.terminated | out.truncated | (out.engine_status != 0)
        lost |= due & ~idle
    lost |= scores != ledger.scores
    for now, then in zip(leaves((out.obs, out.masks)), leaves((shown["obs"], shown["masks"])), strict=True):
        lost |= (now != then).any(axis=tuple(range(1, now.ndim)))
    return [int(row) for row in np.flatnonzero(lost)]
