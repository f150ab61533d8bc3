"""`trainer.max_time`: measures the run's speed, and keeps its plan at the steps that there is time for."""

import math
from collections.abc import Callable

from rltrain.config.schema import Config
from rltrain.system import stopwatch
from rltrain.training.rounds import Rounds
from rltrain.utils.durations import as_duration
from rltrain.utils.errors import OutOfTimeError

# As shares of the whole time.
_TICK, _TOLERANCE, _MARGIN, _OVERRUN = 0.002, 0.01, 0.025, 0.1
_FIRST_ESTIMATE, _MOST_PREPARATION, _MOST_DATA_UPDATES = 0.03, 0.2, 0.5
_REHEARSAL, _DEAREST_REHEARSAL, _MOST_SPARE = 0.4, 0.15, 0.04
# The plan is revised once it is off by this share of the time that is left, so that a run needs few revisions.
_DRIFT = 0.25
_EVALUATION_MARGIN, _EXIT_SECONDS = 1.15, 0.7
# A stall takes this many times as long as any earlier stretch between two ticks.
_STALL = 3


class Deadline:
    def __init__(self, rounds: Rounds, config: Config, episode_limit: int | None) -> None:
        """`episode_limit` is the most steps of an episode, if that is known."""
        self._rounds, self._plan, self._config = rounds, rounds.schedule.plan, config
        self._limit, self._episode_limit = config.budget.max_seconds or math.inf, episode_limit
        self._started = self._ticked_at = self._learning_since = stopwatch.seconds()
        self._first_step, self._step, self._next_tick = rounds.source.env_steps, rounds.schedule.step(), 0.0
        self._has_training_time = self._started < self._limit and self._step < self._plan.length
        self._recent = [0.0, 0.0]
        """Decaying sums of the steps and the seconds of training."""
        self._longest_stretch = 0.0
        self._episodes, self._episode_length = 0, 0.0
        """How many episodes have ended, and the steps for each as of the last one."""
        self._evaluation: tuple[float, float] | None = None
        """The last one's seconds, and its episodes' mean length."""
        self._save_seconds = self._final_seconds = 0.0
        self.extra_seconds: Callable[[], float] = lambda: 0.0
        """How much longer the final evaluation takes than the others, as it does under limits."""

    def seconds_left(self) -> float:
        return self._limit - stopwatch.seconds()

    def final_seconds(self) -> float:
        """What to keep for the final evaluation, the last checkpoint and the exit."""
        evaluation = self._evaluation_seconds()
        work = min(_EVALUATION_MARGIN * evaluation, evaluation + _MOST_SPARE * self._limit)
        work += _EVALUATION_MARGIN * (self.extra_seconds() + self._save_seconds)
        return work + _EXIT_SECONDS + _MARGIN * self._limit

    @property
    def seconds_in_all(self) -> float:
        return self._limit

    def seconds_to_play(self) -> float:
        """What the final evaluation has left. A run that is resumed with no time or no steps left takes what it needs."""
        closing = _EVALUATION_MARGIN * self._save_seconds + _EXIT_SECONDS + _MARGIN * self._limit
        return max(self.seconds_left() - closing, 0) / _EVALUATION_MARGIN if self._has_training_time else math.inf

    def seconds_per_step(self) -> float:
        """Of collection, so far."""
        return self._rounds.collect_seconds / max(self._rounds.source.env_steps - self._first_step, 1)

    def note_evaluation(self, seconds: float, episode_length: float) -> None:
        self._evaluation, self._ticked_at = (seconds, episode_length), self._ticked_at + seconds

    def note_save(self, seconds: float) -> None:
        self._save_seconds = seconds

    def is_overdue(self) -> bool:
        """Whether to give up. A run that is resumed with no time or no steps left may still wind down and be scored."""
        if not self._rounds.updates:
            return self.seconds_left() < self._final_seconds
        return self._has_training_time and self.seconds_left() < -_OVERRUN * self._limit - 10 * _EXIT_SECONDS

    def failure(self, folder: str) -> OutOfTimeError:
        limit = f"trainer.max_time={self._config.trainer.max_time}"
        if self._rounds.updates:
            return OutOfTimeError(f"{limit} ran out before the final score. To get it: rltrain resume {folder}")
        needs = f"start-up took {self._started:.1f} s, and evaluating and saving need {self.final_seconds():.1f} s"
        more = as_duration(60 * math.ceil(4 * max(self._limit, self._started + self.final_seconds()) / 60))
        budget = self._config.budget
        # A time that is given alone would replace the steps.
        more += "" if budget.rule == "time" else f" {budget.key}={budget.settings[budget.key]}"
        if self._evaluation_seconds() > self._limit / 2:
            needs += " (fewer trainer.eval_episodes would need less)"
        return OutOfTimeError(
            f"{limit} is too short for even one update: {needs}. It took {self._rounds.source.env_steps:,} steps. "
            f"The run is saved. To go on: rltrain resume {folder} trainer.max_time={more}"
        )

    def should_evaluate(self, is_due: bool) -> bool:
        """One that is due gives way to the wind-down. A run that has had none gets one, to learn how long it takes."""
        if is_due:
            return self.seconds_left() > self.final_seconds() + 2 * self._evaluation_seconds()
        is_time = not self._evaluation and _REHEARSAL < stopwatch.seconds() / self._limit < 2 * _REHEARSAL
        return is_time and self._rounds.updates > 0 and self._evaluation_seconds() < _DEAREST_REHEARSAL * self._limit

    def tick(self, next_evaluation: float) -> bool:
        """Call between rounds. Returns whether enough time has passed for it to look at the plan."""
        if (now := stopwatch.seconds()) < self._next_tick:
            return False
        rounds, plan, step = self._rounds, self._plan, self._rounds.schedule.step()
        self._next_tick, self._final_seconds = now + _TICK * self._limit, self.final_seconds()
        left = self._limit - now - self._final_seconds
        steps, seconds, self._step, self._ticked_at = step - self._step, now - self._ticked_at, step, now
        is_on_data = rounds.updates < plan.data_updates and not plan.budget.is_offline
        if is_on_data or (step < plan.learning_starts and not plan.budget.is_offline):
            self._learning_since, spent = now, (now - self._started) / max(now - self._started + left, 1e-9)
            may_end = rounds.updates if is_on_data else "trainer.learning_starts" in self._config.derived and step
            if may_end and spent > (_MOST_DATA_UPDATES if is_on_data else _MOST_PREPARATION):
                # The round that has just been stored counted as warm-up, and must do so in a repeat of the run too.
                plan.end_preparation(step + 1, rounds.updates)
            elif rounds.updates and left < 0:
                plan.afford(step, min(plan.length, step + 1))
        elif steps and step < plan.length:
            self._measure_speed(steps, seconds, left, now)
            trained = now - self._learning_since
            if rounds.updates and self._recent[0] and trained > min(_FIRST_ESTIMATE * self._limit, left / 4):
                self._fit_plan(step, left, next_evaluation)
        return True

    def _measure_speed(self, steps: int, seconds: float, left: float, now: float) -> None:
        """Leaves out a stall, such as a late compilation, unless it recurs.

        Too low a speed runs the schedules down early, and progress cannot be taken back.
        """
        is_stall = seconds > max(_TOLERANCE * self._limit, _STALL * self._longest_stretch)
        self._longest_stretch = max(self._longest_stretch, seconds)
        if is_stall and (self._recent[0] or left > 2 * seconds):
            self._learning_since += seconds
            return
        # The nearer the end, the more the latest speed counts.
        kept = math.exp(-4 * seconds / max(min(left, now - self._learning_since), seconds, 1e-9))
        self._recent = [kept * self._recent[0] + steps, kept * self._recent[1] + seconds]

    def _fit_plan(self, step: int, left: float, next_evaluation: float) -> None:
        period = self._config.trainer.eval_every or 0
        plan, speed = self._plan, self._recent[0] / max(self._recent[1], 1e-9)
        end, cost = step + max(left, 0) * speed, self._evaluation_seconds() * speed
        if (room := end - next_evaluation - 2 * cost) > 0:
            count = 1 + int(room // (period + cost))
            end, next_evaluation = end - count * cost, next_evaluation + count * period
        if self._config.trainer.eval_episodes and not self._config.trainer.eval_envs:
            # An evaluation in the training envs changes what is learned, so it cannot be left out.
            end = min(end, max(next_evaluation, step))
        if self._rounds.learner.is_on_policy:
            rollout = self._rounds.source.block.length * self._config.sampler.num_envs
            end = step + (end - step) // rollout * rollout
        else:
            end = max(end, step + 1)
        end = min(int(end), plan.state.wanted_length)
        if abs(end - plan.length) > max(_DRIFT * (end - step), _TOLERANCE * self._limit * speed):
            plan.afford(step, end)

    def _evaluation_seconds(self) -> float:
        """The last evaluation's, plus collection's time for the steps by which the episodes have grown since."""
        rounds, trainer, num_envs = self._rounds, self._config.trainer, self._config.sampler.num_envs
        seconds, length = self._evaluation or (0.0, 0.0)
        if not (trainer.eval_episodes and (steps := rounds.source.env_steps - self._first_step)):
            return seconds
        episodes, envs = rounds.source.counts()["episodes"], min(trainer.eval_envs, trainer.eval_episodes) or num_envs
        if episodes > self._episodes:
            self._episodes, self._episode_length = episodes, rounds.source.env_steps / max(episodes, num_envs)
        # The episodes that are under way raise the estimate only once they are longer than the others.
        expected = max(self._episode_length, rounds.source.env_steps / (episodes + num_envs))
        expected = min(max(expected, rounds.diagnosis.recent_length), self._episode_limit or math.inf)
        env_steps = math.ceil(trainer.eval_episodes / envs) * max(envs, num_envs) * max(expected - length, 0)
        return seconds + env_steps * rounds.collect_seconds / steps
