"""Hindsight experience replay (Andrychowicz et al. 2017) with its "future" goals, as a transform of a drawn batch."""

import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rltrain.replay import kernels
from rltrain.replay.ring import Ring
from rltrain.specs.batch import MEMORIES, TransitionBatch
from rltrain.specs.info import INFO, KIND, InfoReadError
from rltrain.specs.spaces import ACHIEVED_GOAL, DESIRED_GOAL
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.errors import SettingError
from rltrain.utils.trees import Array

if TYPE_CHECKING:
    from rltrain.replay.buffer import ReplayBuffer

# The ring has no column for an episode's end, so finding it means walking there.
HORIZON = 1000
log = logging.getLogger(__name__)

KEY = "buffer.hindsight"
# Rounding a goal to float32 may now and then take it across the env's threshold.
_STEPS_PER_MISMATCH = 10_000
_STEPS_OF_EVIDENCE, _ENDINGS_OF_EVIDENCE = 200, 4


class Hindsight:
    """Gives a share of each batch a goal that its episode reached at that step or a later one.

    What is stored stays as the env gave it. A priority belongs to the stored step, and comes from its TD error under
    the goal that it was last drawn with. A sequence gets one goal for all its steps, since its memory reads them all.
    """

    name = "goal_rule"

    def __init__(self, rule: "GoalRule", is_logged: bool = False) -> None:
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
            # Reaching the old goal is only a truncation under the new one. Any other termination remains one.
            ends[ended] |= ~old_ends
            rewards[ended] -= self.rule.crash_penalties(steps["reward"][ended], old_rewards)
        return rewards, ends


def _later(ring: Ring, slots: Array, steps: Array) -> Array:
    return np.asarray(ring.steps[(slots + steps * ring.num_envs) % ring.size])


def goal_problem(core: Any, frame_stack: int) -> str | None:
    """Why hindsight cannot work in a `DirectSamplerCore`'s env. If its functions read `info`, the core will record that."""
    if not core.spec.has_goals:
        return f"it needs a Dict observation with {ACHIEVED_GOAL} and {DESIRED_GOAL}."
    goals = [core.out.obs[key] for key in (ACHIEVED_GOAL, DESIRED_GOAL)]
    if not all(isinstance(goal, np.ndarray) for goal in goals) or goals[0].shape != goals[1].shape:
        return f"{ACHIEVED_GOAL} and {DESIRED_GOAL} must be arrays of one shape."
    achieved, desired = (goal[:1, -1] if frame_stack > 1 else goal[:1] for goal in goals)
    try:
        # A goal that is missed and one that is reached, since only one of the two cases may read `info`.
        core.goal_outcomes(achieved.repeat(2, axis=0), np.concatenate([desired, achieved]), None)
    except InfoReadError:
        core.records_info = True
    except SettingError as error:
        return error.problem
    return None


class GoalRule:
    """What a step would have paid, and whether it would have ended its episode, had the goal been another.

    It asks the env's `compute_reward` and `compute_terminated`, and checks them against each step that is really taken.
    With no `compute_terminated`, a goal ends the episode if the env has shown that it does: a reward counts as
    reaching it if the env has ended an episode on that much or less, and has never gone on after that much.
    """

    def __init__(
        self, ask: Callable[..., Any], share: float, is_stacked: bool, is_optional: bool, reads_info: bool = False
    ) -> None:
        """`ask` is a `GoalFunctions`. If hindsight `is_optional`, no fault stops the run."""
        self._ask, self.share, self._is_stacked, self._may_refuse = ask, share, is_stacked, not is_optional
        self.is_trusted, self.reads_info, self.fits_logs = True, reads_info, True
        self.rewards = [math.inf, -math.inf]
        """The least and the most that new goals have paid."""
        self._most_going_on, self._least_ending, self._slack = -math.inf, math.inf, 0.0
        self._evidence: dict[str, Any] = {"has_crashed": False, "doubtful": [], "unmoved": 0, "flags": {}}

    def outcomes(self, achieved: Array, desired: Array, info: dict[str, Array]) -> tuple[Array, Array]:
        # Training has begun, so from here on a fault turns hindsight off and does not stop the run.
        self._may_refuse = False
        rewards, ends = self._ask(achieved, desired, self._without_goal_flags(info))
        self.rewards[:] = min(self.rewards[0], float(rewards.min())), max(self.rewards[1], float(rewards.max()))
        return rewards, rewards >= self._least_ending if ends is None else ends

    def crash_penalties(self, paid: Array, rewards: Array) -> Any:
        """How far terminations' rewards fell short of `compute_reward`. A new goal does not change that part."""
        if not self._evidence["has_crashed"]:
            return 0
        self.rewards[0] = min(self.rewards[0], float(paid.min()))
        return np.where(_are_close(rewards, paid), 0, np.maximum(rewards - paid, 0))

    def observe(self, block: TrajectoryBlock, is_logged: bool = False) -> None:
        if not self.is_trusted or (is_logged and not self.fits_logs) or block.dropped[: block.length].all():
            return
        try:
            self._check(block, " of the data" if is_logged else "")
        except SettingError as error:
            if not (is_logged and self.reads_info):
                return self.give_up(error.problem)
            self.fits_logs, self._slack = False, 0.0
            log.warning("Logged steps keep their own goals, since the env's reward reads info and logs hold none.")

    def give_up(self, problem: str) -> None:
        if self._may_refuse:
            raise SettingError(KEY, f"{problem} To do without hindsight, set it to 0.")
        self.is_trusted = False
        log.warning("Hindsight is off, since %s", problem)

    def state_dict(self) -> dict[str, Any]:
        limits = [self._most_going_on, self._least_ending, self._slack]
        return {"is_trusted": self.is_trusted, "limits": limits, "paid": self.rewards, "evidence": self._evidence}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.is_trusted and not state["is_trusted"]:
            log.warning("Hindsight stays off, as it was when the run was saved.")
        self.is_trusted, self.rewards[:] = state["is_trusted"], state["paid"]
        self._most_going_on, self._least_ending, self._slack = state["limits"]
        self._evidence |= state["evidence"]

    def _check(self, block: TrajectoryBlock, whose: str) -> None:
        kept = ~block.dropped[: block.length]

        def rows(column: Array) -> Array:
            return column[: block.length][kept]

        def goals(column: Array) -> Array:
            return rows(column)[:, -1] if self._is_stacked else rows(column)

        paid, ended, achieved = rows(block.rewards), rows(block.terminated), goals(block.next_states[ACHIEVED_GOAL])
        desired = goals(block.states[DESIRED_GOAL])
        info = {name: rows(column) for name, column in block.extras.items() if name.startswith(INFO)}
        if self.reads_info:
            self._track_flags(info, np.linalg.norm((1.0 * achieved - desired).reshape(len(paid), -1), axis=1))
        info = self._without_goal_flags(info)
        rewards, ends = self._ask(achieved, desired, info)
        # An env whose goal moves may pay for the one that it shows after the step.
        if (is_off := ~_are_close(rewards, paid)).any():
            is_off &= ~_are_close(self._ask(achieved, goals(block.next_states[DESIRED_GOAL]), info)[0], paid)
        if self.reads_info and self._evidence["unmoved"] is not None:
            self._check_goal_matters(achieved, desired, info, rewards)
        went_on = ~ended & ~rows(block.truncated)
        crashed = is_off & ended & (paid < rewards)
        is_wrong, should_have_ended = is_off & ~crashed, went_on & (False if ends is None else ends)
        self._slack += len(paid) / _STEPS_PER_MISMATCH - np.count_nonzero(is_wrong | should_have_ended)
        self._most_going_on = max([self._most_going_on, *rewards[went_on & ~is_off].tolist()])
        endings = [self._least_ending, *rewards[ended & ~is_off].tolist()]
        self._least_ending = min((reward for reward in endings if reward > self._most_going_on), default=math.inf)
        if crashed.any() and not self._could_be_crashes(rewards[crashed]):
            is_wrong, self._slack = crashed, -1.0
        if self._slack < 0 and is_wrong.any():
            row = is_wrong.argmax()
            raise SettingError(
                KEY,
                f"the env's compute_reward gives {rewards[row]:g} for a step{whose} that paid {paid[row]:g}. It must "
                "give the step's own reward, as any wrappers leave it, from the two goals and the rest of info.",
            )
        if self._slack < 0:
            raise SettingError(KEY, "the env's compute_terminated is true for a step that did not terminate.")

    def _could_be_crashes(self, rewards: Array) -> bool:
        """Whether the terminations that paid less than these `rewards` of `compute_reward` are not simply successes.

        A success has a reward above any after which the env went on. So has a crash at the closest approach so far,
        which is why it takes several to decide.
        """
        self._evidence["has_crashed"] = True
        doubtful = [*self._evidence["doubtful"], *rewards.tolist()]
        self._evidence["doubtful"] = [
            reward for reward in doubtful if self._most_going_on < reward < self._least_ending
        ]
        return len(self._evidence["doubtful"]) < _ENDINGS_OF_EVIDENCE

    def _check_goal_matters(self, achieved: Array, desired: Array, info: dict[str, Array], rewards: Array) -> None:
        """A function that takes its answer from `info` agrees with every real step, and is wrong for any new goal."""
        if (self._ask(achieved, achieved, info)[0] != rewards).any():
            self._evidence["unmoved"] = None
            return
        self._evidence["unmoved"] += int((achieved != desired).reshape(len(rewards), -1).any(axis=1).sum())
        if self._evidence["unmoved"] >= _STEPS_OF_EVIDENCE:
            raise SettingError(
                KEY, "the env's compute_reward gives the same for any goal: what it reads in info is of the real goal."
            )

    def _track_flags(self, info: dict[str, Array], distances: Array) -> None:
        """For each number in `info`: how often it was set and not, the goal's largest distance when set, and least when not."""
        for name in (name for name in info if name + KIND in info and info[name].ndim == 1):
            count, others, farthest, nearest = self._evidence["flags"].get(name, (0, 0, 0.0, math.inf))
            is_set = info[name] != 0
            farthest, nearest = distances[is_set].max(initial=farthest), distances[~is_set].min(initial=nearest)
            counts = count + int(is_set.sum()), others + int((~is_set).sum())
            self._evidence["flags"][name] = *counts, float(farthest), float(nearest)

    def _without_goal_flags(self, info: dict[str, Array]) -> dict[str, Array]:
        """A flag of success is true of the real goal alone, so the functions never get one.

        It is known by its name, or by being set exactly when the goal is near. A function that needs it then fails the
        check of real steps.
        """
        hidden = {f"{INFO}is_success", f"{INFO}success"}
        for name, (count, others, farthest, nearest) in self._evidence["flags"].items():
            if count >= _ENDINGS_OF_EVIDENCE and others >= _STEPS_OF_EVIDENCE and farthest < nearest:
                hidden.add(name)
        return {name: column for name, column in info.items() if name not in hidden}


def _are_close(rewards: Array, paid: Array) -> Array:
    """The env may have worked from float64 positions, and shown float32 ones."""
    return np.asarray(np.abs(rewards - paid) <= 1e-4 * (np.abs(paid) + np.abs(paid).max()) + 1e-6)
