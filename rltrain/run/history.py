"""Moves a run to a model with history inputs, at the end of its warm-up. Its envs and its replay go on as they are."""

import logging
from typing import Any

import numpy as np

from rltrain.replay.history import carries_before, newest_steps
from rltrain.specs.spaces import space_tree
from rltrain.training.rounds import Rounds
from rltrain.utils.trees import assign, leaves

log = logging.getLogger(__name__)


def take_over(rounds: Rounds, earlier: Rounds) -> None:
    """`rounds` gets all the state of `earlier` that does not depend on the model's inputs. Neither has had an update."""
    model, ring, history = rounds.model, rounds.learner.buffer.ring, rounds.model.history
    assert history
    state: dict[str, Any] = earlier.state_dict() | {"optimizers": {}, "unobserved": 0}
    state["sampler"].pop("core", None)
    state["sampler"].pop("lagging_weights", None)
    carries = carries_before(ring, history, ring.heads)
    if earlier.model.window:
        # The fences of the earlier model's last input, the previous action, do not fit the longer history.
        state["fences"].pop(f"observation{len(leaves(space_tree(model.spec.observation_space)))}", None)
        if (own := state["sampler"].get("memories")) is not None:
            # Replay may have cut an episode that the env goes on with, and the limit must hold across that cut.
            carries[:, model.action_columns] = own[:, model.action_columns]
            carries[:, -1] = np.maximum(carries[:, -1], own[:, -1])
    state["sampler"]["memories"] = carries
    rounds.load_state_dict(state)
    statistics = model.state["normalizer"]
    assign(statistics.get("returns"), earlier.model.state["normalizer"].get("returns"))
    model.normalizer.observe_states(statistics, newest_steps(ring, history, np.full(ring.num_envs, ring.capacity)))
    log.info(
        "%s So the inputs gain %s, and the policy needs policy.start(). To forbid that, set network.history=null.",
        earlier.hidden_state, history,
    )  # fmt: skip
