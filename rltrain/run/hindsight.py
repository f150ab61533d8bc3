"""`buffer.hindsight`, which is saved only where it is on."""

import logging

import numpy as np

from rltrain.config.components import Node, target_of
from rltrain.policy.models import has_memory
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.goals import KEY, GoalRule
from rltrain.sampler.core import DirectSamplerCore
from rltrain.specs.spaces import ACHIEVED_GOAL, DESIRED_GOAL
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import descend

log = logging.getLogger(__name__)


def build_goal_rule(config: Node, core: DirectSamplerCore | None, is_optional: bool) -> GoalRule | None:
    """Where it cannot work, hindsight that `is_optional` is taken out of the config, and any other is refused."""
    if not config["buffer"].get("hindsight"):
        return None
    is_stacked = config["env"].get("frame_stack", 1) > 1
    if problem := _obstacle(config, core, is_stacked):
        if not is_optional:
            raise SettingError(KEY, problem)
        log.warning("Hindsight is off, since %s", problem)
        del config["buffer"]["hindsight"]
        return None
    assert core
    return GoalRule(core.goal_outcomes, is_stacked, is_optional)


def announce_hindsight(config: Node, rule: GoalRule | None) -> None:
    """Once the data and any checkpoint have had their say."""
    if rule and rule.is_trusted:
        share = 100 * config["buffer"]["hindsight"]
        log.info("Hindsight is on: %.0f%% of each batch gets a goal that its episode reached (%s).", share, KEY)


def replay_node(node: Node, rule: GoalRule | None) -> tuple[Node, dict[str, GoalRule]]:
    """A buffer's node with the class that it needs, and what that class takes besides."""
    if not node.get("hindsight"):
        return node, {}
    assert rule
    return node | {"_target_": "rltrain.replay.hindsight.HindsightReplay"}, {"goal_rule": rule}


def _obstacle(config: Node, core: DirectSamplerCore | None, is_stacked: bool) -> str | None:
    if core is None:
        return "it needs the env's compute_reward, and no env is named."
    if not core.spec.has_goals or core.spec.is_game:
        return f"it needs one player, and a Dict observation with {ACHIEVED_GOAL} and {DESIRED_GOAL}."
    if has_memory(config["network"]):
        return "it does not work with network.memory."
    if target_of("buffer", config["buffer"]) is not ReplayBuffer:
        return "it does not work with a buffer of your own."
    achieved, desired = (descend(core.out.obs, (key,)) for key in (ACHIEVED_GOAL, DESIRED_GOAL))
    if not (isinstance(achieved, np.ndarray) and isinstance(desired, np.ndarray) and achieved.shape == desired.shape):
        return f"{ACHIEVED_GOAL} and {DESIRED_GOAL} must be arrays of one shape."
    try:
        core.goal_outcomes(*(goals[:1, -1] if is_stacked else goals[:1] for goals in (achieved, desired)))
    except SettingError as error:
        return error.problem
    return None
