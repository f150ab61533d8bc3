"""Hindsight experience replay (Andrychowicz et al. 2017), with its "future" goals."""

from typing import Any

import numpy as np

from rltrain.replay import kernels
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.goals import GoalRule
from rltrain.specs.batch import TransitionBatch
from rltrain.specs.spaces import ACHIEVED_GOAL, DESIRED_GOAL, space_tree
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array, walk

# The ring has no column for an episode's end, which is found by walking there.
HORIZON = 1000


class HindsightReplay(ReplayBuffer):
    """The first `hindsight` of each batch's rows get a goal that their episode reached at that step or a later one.

    What is stored stays as the env gave it. A priority belongs to the stored step, and comes from its TD error under
    the goal that it was last drawn with.
    """

    def __init__(self, *arguments: Any, hindsight: float, goal_rule: GoalRule, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._share, self.goal_rule, self.other_rewards = hindsight, goal_rule, goal_rule.rewards
        paths = [path for path, _ in walk(space_tree(self.observation_space))]
        self._achieved, self._desired = (
            self._frames.columns[paths.index((key,))] for key in (ACHIEVED_GOAL, DESIRED_GOAL)
        )
        self._own_names |= {"_share", "goal_rule", "other_rewards", "_achieved", "_desired"}

    def add_block(self, block: TrajectoryBlock) -> None:
        self.goal_rule.observe(block)
        super().add_block(block)

    def add_stretch(self, block: TrajectoryBlock) -> None:
        self.goal_rule.observe(block, " of the data")
        super().add_stretch(block)

    def sampling_state(self) -> dict[str, Any]:
        return super().sampling_state() | {"goal_rule": self.goal_rule.state_dict()}

    def load_sampling_state(self, state: dict[str, Any]) -> None:
        super().load_sampling_state(state)
        self.goal_rule.load_state_dict(state["goal_rule"])

    def _read_transitions(self, frames: Array, out: TransitionBatch) -> None:
        super()._read_transitions(frames, out)
        if self.goal_rule.is_trusted and (count := round(self._share * len(out.arrays.indices))):
            try:
                self._relabel(frames, count, out)
            except SettingError as error:
                self.goal_rule.give_up(error.problem)

    def _relabel(self, frames: Array, count: int, out: TransitionBatch) -> None:
        arrays, size = out.arrays, len(out.arrays.indices)
        slots, ahead = frames[:count], np.zeros(count, np.int64)
        kernels.count_steps_ahead(self._steps, self._heads, slots, max(HORIZON, self.n_step), ahead)
        reached = self._later(slots, (self._random.random(count) * ahead).astype(np.int64))
        goals = self._achieved.sample(reached["next_frame"])
        # Past its episode's end, a window repeats the last step.
        window = self._later(slots[:, None], np.minimum(np.arange(self.n_step), ahead[:, None] - 1))
        achieved = self._achieved.sample(window["next_frame"])
        outcomes = self.goal_rule.outcomes(achieved, goals.repeat(self.n_step, axis=0))
        rewards, ends = (column.reshape(count, -1) for column in outcomes)
        ends = ends | self._end_whatever_the_goal(window, achieved)
        lengths = np.minimum(np.where(ends.any(axis=1), ends.argmax(axis=1) + 1, self.n_step), ahead)
        factors = np.where(np.arange(self.n_step) < lengths[:, None], self.gamma ** np.arange(self.n_step), 0)
        arrays.rewards[:count, 0] = (factors * rewards.clip(-self.reward_clip, self.reward_clip)).sum(axis=1)
        arrays.dones[:count, 0] = dones = ends.any(axis=1)
        arrays.discounts[:count, 0] = np.where(dones, 0, self.gamma**lengths)
        last_frames = window["next_frame"][np.arange(count), lengths - 1]
        if (last_frames != frames[size : size + count]).any():
            frames[size : size + count] = last_frames
            self._frames.read(frames, arrays.frame_bytes)
        for observations in (out.states, out.next_states):
            observations[DESIRED_GOAL].numpy()[:count] = goals[:, None] if self._stack > 1 else goals

    def _later(self, slots: Array, steps: Array) -> Array:
        return np.asarray(self._steps[(slots + steps * self.num_envs) % self._size])

    def _end_whatever_the_goal(self, window: Array, achieved: Array) -> Array:
        """A termination stands unless the old goal explains it. If it does, it is as a time limit to the new one."""
        ended = (window["flags"] & kernels.TERMINATED).astype(np.bool_)
        if ended.any():
            old_goals = self._desired.sample(window["index"][ended] % self._size)
            ended[ended] = ~self.goal_rule.outcomes(achieved[ended.ravel()], old_goals)[1]
        return np.asarray(ended)
