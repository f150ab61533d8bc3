"""Puts envs back into the middle of their episodes. Pickling would lose MuJoCo's and ALE's state in silence."""

import functools
import hashlib
import logging
import secrets
from typing import Any

import numpy as np

from rltrain.envs.engine import Engine
from rltrain.envs.lasting_state import EnvState
from rltrain.sampler.episodes import EpisodeLedger
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.storage.archive import check_storable
from rltrain.utils.errors import CheckpointError
from rltrain.utils.fingerprint import changed_names
from rltrain.utils.redaction import with_secrets, without_secrets
from rltrain.utils.trees import Array, leaves

log = logging.getLogger(__name__)

_SAVED = ("before_episode", "now")


def storable_states(engine: Engine) -> dict[int, Any]:
    """An env whose `state_dict` cannot be stored counts as one with unsaved state, which must not cost the run."""
    salt, reachable = secrets.token_hex(16), engine.reachable_states()
    states: dict[int, Any] = {
        row: {**state, "built": None, "salt": salt, "unsaved": _salted(reachable.get(row, {}), salt)}
        for row, state in engine.env_states().items()
    }
    try:
        check_storable(states)
    except CheckpointError as error:
        _warn_once(f"The env's state is not saved. {error}")
        return {row: {"before_episode": None, "now": None, "unsaved": {"its state_dict()": ""}} for row in states}
    return {row: state | {name: without_secrets(state[name]) for name in _SAVED} for row, state in states.items()}


def restore_envs(
    engine: Engine,
    out: BatchOutMinimalBuffers,
    ledger: EpisodeLedger,
    shown: Any,
    own_seats: Array | int,
    saved: dict[int, Any] | None,
) -> tuple[list[int], list[str]]:
    """Returns the rows that did not arrive at `shown`, and the names of the unsaved state that differs."""
    lacking = []
    if saved is None:
        # Format 1 has no fingerprints. An env that remembers earlier episodes differs after a second replay.
        _replay_episodes(engine, out, ledger, shown, own_seats, {})
        saved = {row: state | {"before_episode": state["built"]} for row, state in engine.env_states().items()}
        lacking = ["its state_dict()"] if any(state["now"] for state in saved.values()) else []
    saved = {row: state | {name: with_secrets(state[name]) for name in _SAVED} for row, state in saved.items()}
    if engine.env_states().keys() != saved.keys():
        # Envs that are one object have been shared out among other workers.
        lacking += ["the envs' state"] if any(state["now"] or state["unsaved"] for state in saved.values()) else []
        saved = {}
    strayed = _replay_episodes(engine, out, ledger, shown, own_seats, saved)
    if not saved:
        return strayed, lacking
    engine.load_env_states({row: state["now"] for row, state in saved.items()})
    if salt := next(iter(saved.values())).get("salt"):
        restored = {row: _salted(digests, salt) for row, digests in engine.reachable_states().items()}
    else:
        # Earlier checkpoints have only the quick fingerprint of the layers' attributes.
        restored = {row: state["unsaved"] for row, state in engine.env_states().items()}
    differing = (name for row, state in saved.items() for name in changed_names(state["unsaved"], restored[row]))
    return strayed, lacking + list(dict.fromkeys(differing))


def _salted(digests: dict[str, str], salt: str) -> dict[str, str]:
    """An attribute may be a password, whose plain digest could be looked up in a table."""
    return {name: hashlib.blake2b((salt + part).encode(), digest_size=8).hexdigest() for name, part in digests.items()}


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _replay_episodes(
    engine: Engine,
    out: BatchOutMinimalBuffers,
    ledger: EpisodeLedger,
    shown: Any,
    own_seats: Array | int,
    saved: dict[int, EnvState],
) -> list[int]:
    """Replays each episode from its seed and actions. Returns the rows that did not arrive at `shown`.

    Engines step in lockstep, so each episode starts when it has to in order for all to arrive together.
    Until then its env idles through throw-away episodes.
    """
    everyone, layout = list(range(engine.num_envs)), engine.spec.actions.layout
    first_step = ledger.steps - len(ledger.actions)
    starts = np.array(ledger.started_at) - first_step
    lost = starts < 0
    if lost.all() or not engine.traits().is_replayable:
        return everyone
    actions_taken = list(ledger.actions)
    scores = np.zeros(engine.num_envs)
    due = np.ones(engine.num_envs, np.bool_)
    for step in range(starts[~lost].min(), len(actions_taken) + 1):
        if rows := np.flatnonzero(due | (starts == step)).tolist():
            engine.load_env_states({row: saved[row]["before_episode"] for row in rows if row in saved})
            if engine.reset(rows, ledger.seeds(rows), out):
                return everyone
            scores[rows] = 0
        if step == len(actions_taken):
            break
        actions, idle = actions_taken[step].copy(), lost | (starts > step)
        own = out.actor == own_seats if engine.spec.is_game else True
        if layout.discrete_sizes:
            # A replay that has strayed must not hand the env an illegal action. A heuristic knows no masks.
            lost |= ~idle & own & ~layout.are_legal(actions, out.masks)
            first_legal = layout.from_scores(out.masks, np.zeros((len(actions), layout.continuous_dims)))
            actions[idle | lost] = first_legal[idle | lost]
        engine.step(engine.spec.actions.to_env(actions), out)
        scores += np.where(own, out.rewards, -out.rewards)
        due = out.terminated | out.truncated | (out.engine_status != 0)
        lost |= due & ~idle
    lost |= scores != ledger.scores
    for now, then in zip(leaves((out.obs, out.masks)), leaves((shown["obs"], shown["masks"])), strict=True):
        lost |= (now != then).any(axis=tuple(range(1, now.ndim)))
    return [int(row) for row in np.flatnonzero(lost)]
