"""Puts a buffer's parts together for a run."""

from typing import Any, TypeVar

import numpy as np

from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.hindsight import GoalRule, Hindsight
from rltrain.replay.rollout import RolloutBuffer
from rltrain.replay.views import Sequences
from rltrain.specs.batch import MEMORIES

B = TypeVar("B")


def is_composable(kind: Any) -> bool:
    """Whether a buffer class can take a memory and hindsight. An `add` of its own may store other steps than it got."""
    is_replay = isinstance(kind, type) and issubclass(kind, ReplayBuffer) and kind.add is ReplayBuffer.add
    return is_replay or kind is RolloutBuffer


def compose(buffer: B, memory_size: int = 0, goal_rule: GoalRule | None = None, is_logged: bool = False) -> B:
    """Call before the first batch is made. `is_logged` says that it will hold a data set."""
    parts: Any = buffer
    if memory_size and isinstance(buffer, RolloutBuffer):
        parts.memory_size = memory_size
    elif memory_size:
        parts.view = Sequences(memory_size, is_logged)
        if not is_logged:
            # Added now, so that a column that cannot fit is refused before the run begins.
            parts.ring.extra(MEMORIES, np.zeros(memory_size, np.float32))
    if goal_rule:
        parts.transforms.append(Hindsight(goal_rule, is_logged))
    return buffer
