"""Hindsight experience replay (Andrychowicz et al. 2017) with its "future" goals, as a transform of a drawn batch."""

from typing import TYPE_CHECKING

import numpy as np

from rltrain.replay import kernels
from rltrain.replay.goals import GoalRule
from rltrain.replay.ring import Ring
from rltrain.specs.batch import MEMORIES, TransitionBatch
from rltrain.specs.info import INFO
from rltrain.specs.spaces import ACHIEVED_GOAL, DESIRED_GOAL
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array

if TYPE_CHECKING:
    from rltrain.replay.buffer import ReplayBuffer

# The ring has no column for an episode's end, so finding it means walking there.
HORIZON = 1000


class Hindsight:
    """Gives a share of each batch a goal that its episode reached at that step or a later one.

    What is stored stays as the env gave it. A priority belongs to the stored step, and comes from its TD error under
    the goal that it was last drawn with. A sequence gets one goal for all its steps, since its memory reads them all.
    """

    name = "goal_rule"

    def __init__(self, rule: GoalRule, is_logged: bool = False) -> None:
        self.rule, self._is_logged = rule, is_logged

    def observe(self, block: TrajectoryBlock) -> None:
        self.rule.observe(block, self._is_logged)

    def apply(self, replay: "ReplayBuffer", frames: Array, out: TransitionBatch) -> None:
        rule, n = self.rule, len(out.indices)
        if not rule.is_trusted or (self._is_logged and not rule.fits_logs):
            return
        groups, count = n, round(rule.share * n)
        if out.sequences:
            # A batch may have only one or two sequences, so their share is rounded at random.
            groups = out.sequences[MEMORIES].shape[1]
            count = int(rule.share * groups + replay.sampler.random.random())
        if not count:
            return
        rows = np.flatnonzero(np.arange(n) % groups < count)
        try:
            self._relabel(replay, frames, rows, rows % groups, out)
        except SettingError as error:
            rule.give_up(error.problem)

    def _relabel(self, replay: "ReplayBuffer", frames: Array, rows: Array, groups: Array, out: TransitionBatch) -> None:
        """The `rows` of one group share a goal, which is drawn for the first of them. Those come first in `rows`."""
        ring, n_step, arrays, count = replay.ring, replay.n_step, out.arrays, groups.max() + 1
        slots, ahead = frames[rows], np.zeros(len(rows), np.int64)
        kernels.count_steps_ahead(ring.steps, ring.heads, slots, max(HORIZON, n_step), ahead)
        future = (replay.sampler.random.random(count) * ahead[:count]).astype(np.int64)
        goals = ring.frames.column_at(ACHIEVED_GOAL).sample(_later(ring, slots[:count], future)["next_frame"])
        # Past its episode's end, an n-step return repeats the last step.
        steps = _later(ring, slots[:, None], np.minimum(np.arange(n_step), ahead[:, None] - 1))
        outcomes = self._outcomes(ring, steps.ravel(), goals[groups].repeat(n_step, axis=0))
        rewards, ends = (column.reshape(steps.shape) for column in outcomes)
        dones = ends.any(axis=1)
        lengths = np.minimum(np.where(dones, ends.argmax(axis=1) + 1, n_step), ahead)
        factors = np.where(np.arange(n_step) < lengths[:, None], replay.gamma ** np.arange(n_step), 0)
        arrays.rewards[rows, 0] = (factors * rewards.clip(-replay.reward_clip, replay.reward_clip)).sum(axis=1)
        arrays.dones[rows, 0], arrays.discounts[rows, 0] = dones, np.where(dones, 0, replay.gamma**lengths)
        last_frames = steps["next_frame"][np.arange(len(rows)), lengths - 1]
        if (last_frames != frames[len(arrays.indices) + rows]).any():
            frames[len(arrays.indices) + rows] = last_frames
            ring.frames.read(frames, arrays.frame_bytes)
        goals = goals[:, None] if ring.frame_stack > 1 else goals
        out.states[DESIRED_GOAL].numpy()[rows] = out.next_states[DESIRED_GOAL].numpy()[rows] = goals[groups]
        if out.sequences:
            out.sequences["states"][DESIRED_GOAL].numpy()[:, :count] = goals

    def _outcomes(self, ring: Ring, steps: Array, goals: Array) -> tuple[Array, Array]:
        """Each step's reward under its new goal, and whether it ends the episode. Each keeps its own `info`."""
        slots, achieved = steps["index"] % ring.size, ring.frames.column_at(ACHIEVED_GOAL).sample(steps["next_frame"])
        info = {name: column.sample(slots) for name, column in ring.extras.items() if name.startswith(INFO)}
        rewards, ends = self.rule.outcomes(achieved, goals, info)
        if (ended := (steps["flags"] & kernels.TERMINATED).astype(np.bool_)).any():
            old_goals = ring.frames.column_at(DESIRED_GOAL).sample(slots[ended])
            info = {name: column[ended] for name, column in info.items()}
            old_rewards, old_ends = self.rule.outcomes(achieved[ended], old_goals, info)
            # A termination that the old goal explains is as a time limit to the new one. Any other stands.
            ends[ended] |= ~old_ends
            rewards[ended] -= self.rule.crash_penalties(steps["reward"][ended], old_rewards)
        return rewards, ends


def _later(ring: Ring, slots: Array, steps: Array) -> Array:
    return np.asarray(ring.steps[(slots + steps * ring.num_envs) % ring.size])
