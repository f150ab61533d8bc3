"""Moves a run to a model with history inputs, at the end of its warm-up. Its envs and its replay go on as they are."""

import logging
from typing import Any

import numpy as np

from rltrain.replay.history import carries_before, newest_steps
from rltrain.training.rounds import Rounds
from rltrain.utils.trees import assign

log = logging.getLogger(__name__)


def take_over(rounds: Rounds, earlier: Rounds) -> None:
    """`rounds` gets all the state of `earlier` that does not depend on the model's inputs. Neither has had an update."""
    model, ring, history = rounds.model, rounds.learner.buffer.ring, rounds.model.history
    assert history
    state: dict[str, Any] = earlier.state_dict() | {"optimizers": {}}
    state["sampler"].pop("core", None)
    state["sampler"]["memories"] = carries_before(ring, history, ring.heads)
    rounds.load_state_dict(state)
    statistics = model.state["normalizer"]
    assign(statistics.get("returns"), earlier.model.state["normalizer"].get("returns"))
    model.normalizer.observe_states(statistics, newest_steps(ring, history, np.full(ring.num_envs, ring.capacity)))
    log.info(
        "%s So the inputs gain %s, and the policy needs policy.start(). To forbid that, set network.history=null.",
        earlier.hidden_state, history,
    )  # fmt: skip
