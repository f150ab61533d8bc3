"""Saves envs in mid-episode, and restores them by replaying their episodes from their seeds and actions.

Pickling them would silently lose the state of native simulators such as MuJoCo and ALE.
"""

import functools
import hashlib
import logging
import secrets
from collections.abc import Collection
from typing import Any

import numpy as np

from rltrain.envs.engine import Engine
from rltrain.inspection.digests import changed_names
from rltrain.sampler.episodes import EpisodeTracker
from rltrain.storage.archive import check_storable
from rltrain.utils.errors import CheckpointError
from rltrain.utils.redaction import with_secrets, without_secrets
from rltrain.utils.trees import Array, leaves

log = logging.getLogger(__name__)

_MOMENTS = ("before_episode", "now")


def load_env_states(engine: Engine, states: dict[int, Any], moment: str, rows: Collection[int] | None = None) -> None:
    """Gives envs the cross-episode state that they had when `built`, `before_episode`, or `now`."""
    for row, state in states.items():
        if state[moment] and (rows is None or row in rows):
            engine.ask(row, "load_env_state", state[moment])


def save_envs(engine: Engine) -> dict[str, Any]:
    """An env whose `state_dict` cannot be stored makes a resume inexact, but does not fail the run."""
    states = {row: {name: state[name] for name in _MOMENTS} for row, state in engine.ask_all("env_states").items()}
    salt = secrets.token_hex(16)
    digests = _digests(engine, salt)
    try:
        check_storable(states)
    except CheckpointError as error:
        _warn_once(f"The env's state is not saved. {error}")
        states = {row: dict.fromkeys(_MOMENTS) for row in states}
        digests = {row: {"its state_dict()": ""} for row in states}
    return {
        "shown": {"obs": engine.out.obs, "masks": engine.out.masks},
        "envs": {
            row: without_secrets(state) | {"salt": salt, "unsaved": digests.get(row, {})}
            for row, state in states.items()
        },
        "has_unsaved_randomness": any(engine.ask_all("unsaved_randomness").values()),
    }


def restore_envs(
    engine: Engine, episodes: EpisodeTracker, saved: dict[str, Any], own_seats: Array | int
) -> tuple[list[int], list[str]]:
    """Returns the rows whose episode could not be restored, and the reasons why the restore is not exact."""
    states, current = saved["envs"], engine.ask_all("env_states")
    lost_state = False
    if current.keys() != states.keys():
        # A batch of envs has one state, which does not fit once the envs are shared out among other workers.
        lost_state, states = any(state["now"] for state in (*states.values(), *current.values())), {}
    states = {row: state | {name: with_secrets(state[name]) for name in _MOMENTS} for row, state in states.items()}
    lost = sorted({*_replay_episodes(engine, episodes, saved["shown"], own_seats, states), *saved["left_broken"]})
    load_env_states(engine, states, "now")
    engine.ask_all("drain_info")
    # A thread shares the run's global generators, which are restored after this. That is no draw by an env.
    engine.ask_all("unsaved_randomness", True)
    salt = states[0]["salt"] if states else None
    digests = _digests(engine, salt or "")
    differing = [name for row in states if salt for name in changed_names(states[row]["unsaved"], digests[row])]
    reasons = ["an env in a worker draws from a global random generator"] if saved["has_unsaved_randomness"] else []
    if lost:
        reasons.append(
            f"the episode of env {', '.join(map(str, lost))} could not be restored, and was cut as a truncation"
        )
    elif lost_state or (not salt and any(digests.values())):
        reasons.append("the envs' state cannot be checked, since an earlier release or another set of workers saved it")
    elif differing:
        reasons.append(
            f"{', '.join(list(dict.fromkeys(differing))[:3])} came back different. If that lasts across episodes, save it "
            "in the env's state_dict(), and restore it in load_state_dict(state)"
        )
    return lost, reasons


def _digests(engine: Engine, salt: str) -> dict[int, dict[str, str]]:
    """They are salted, since an attribute may be a password, whose plain digest could be looked up in a table."""
    return {
        row: {
            name: hashlib.blake2b((salt + part).encode(), digest_size=8).hexdigest() for name, part in digests.items()
        }
        for row, digests in engine.ask_all("reachable_states").items()
    }


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _replay_episodes(
    engine: Engine, episodes: EpisodeTracker, expected: Any, own_seats: Array | int, states: dict[int, Any]
) -> list[int]:
    """Returns the rows that did not arrive at the saved observations, masks and returns.

    Engines step in lockstep, so each episode starts at the step that lets all of them arrive together. Until then its
    env plays episodes that are thrown away.
    """
    all_rows, layout, out = list(range(engine.num_envs)), engine.spec.actions.layout, engine.out
    starts = np.array(episodes.started_at) - (episodes.steps - len(episodes.actions))
    lost = starts < 0
    if lost.all() or not engine.ask_all("traits")[0].is_replayable:
        return all_rows
    actions_taken = list(episodes.actions)
    scores, needs_reset = np.zeros(engine.num_envs), np.ones(engine.num_envs, np.bool_)
    for step in range(starts[~lost].min(), len(actions_taken) + 1):
        if rows := np.flatnonzero(needs_reset | (starts == step)).tolist():
            load_env_states(engine, states, "before_episode", rows)
            if engine.reset(rows, episodes.seeds(rows)):
                return all_rows
            scores[rows] = 0
        if step == len(actions_taken):
            break
        actions, idle = actions_taken[step].copy(), lost | (starts > step)
        is_own_move = out.actor == own_seats if engine.spec.is_game else True
        if layout.discrete_sizes:
            # A replay that has diverged must not give the env an illegal action. An opponent may ignore masks.
            lost |= ~idle & is_own_move & ~layout.are_legal(actions, out.masks)
            first_legal = layout.from_scores(out.masks, np.zeros((len(actions), layout.continuous_dims)))
            replaced = (idle | lost, slice(len(layout.discrete_sizes)))[: actions.ndim]
            actions[replaced] = first_legal[replaced]
        if layout.continuous_dims:
            # A waiting env's recorded actions may span several episodes, and so jump by more than env.max_action_change.
            actions[starts > step, len(layout.discrete_sizes) :] = 0
        engine.step(engine.spec.actions.to_env(actions))
        scores += np.where(is_own_move, out.rewards, -out.rewards)
        needs_reset = out.terminated | out.truncated | (out.engine_status != 0)
        lost |= needs_reset & ~idle
    lost |= scores != episodes.scores
    for now, then in zip(leaves((out.obs, out.masks)), leaves((expected["obs"], expected["masks"])), strict=True):
        lost |= (now != then).any(axis=tuple(range(1, now.ndim)))
    return [int(row) for row in np.flatnonzero(lost)]
