"""A run's plan in steps: where its warm-up ends, how its progress rises, and where it stops.

A plateau or the clock may change the plan from the present step on, and only by picking step numbers. The plan is
therefore all that is needed to repeat the run.
"""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from rltrain.config.schema import Config
from rltrain.utils.budget import UNLIMITED, ends_text

_FINISH_SHARE = 0.1
OPEN_PROGRESS = 0.4
"""With no end in sight, progress rises to about this and then all but stays, so that most of the decay is left."""


@dataclass
class _State:
    ends: list[tuple[int, int]]
    """From each pair's step on, progress rises linearly, so that it would reach 1 at the pair's end."""
    wanted_end: int
    wanted_length: int
    """The schedules' end and the run's length, if there is time for them."""
    affordable: int
    """The last step that there is time for."""
    learning_starts: int
    data_updates: int
    """Updates on a data set alone, before the first env step."""
    warm_up_start: int = 0
    update_offset: int = 0
    """Makes up for the updates before an extension, which were done at another rate."""
    reason: str = "steps"
    """Why the run ends at `wanted_length`."""
    budget_changed_at: int | None = None


class Plan:
    def __init__(self, config: Config, progress_past_the_end: float = 1.0) -> None:
        self.budget = budget = config.budget
        self._trainer, self._past_the_end = config.trainer, progress_past_the_end
        ends = list(budget.schedule_ends) or [(0, budget.schedule_length)]
        data_updates = budget.length if budget.is_offline else config.data.updates or 0
        self._use(_State(ends, ends[-1][1], budget.length, UNLIMITED, self._trainer.learning_starts or 0, data_updates))

    def progress(self, step: int) -> float:
        for start, end, reached in self._parts:  # noqa: B007
            if start < step or not start:
                break
        if step >= end:
            return self._past_the_end if step > end and self.length > end else 1.0
        return reached + (1 - reached) * ((step - start) / (end - start))

    def is_met(self, step: int, score: float | None) -> bool:
        """Whether the run ends with an evaluation that gave `score` at `step`."""
        return step >= self.length or self.budget.has_reached_target(score)

    def updates_by(self, env_steps: int) -> int:
        earlier = self.data_updates + self.state.update_offset
        return earlier + self._trainer.replay_updates_by(env_steps, self.learning_starts)

    @property
    def stop_reason(self) -> str:
        return "time" if self.state.affordable < self.state.wanted_length else self.state.reason

    def aim_at(self, step: int, end: int) -> None:
        """Sets the pace of the schedules, unless the user has."""
        if not self._trainer.schedule_steps:
            self._revise(step, wanted_end=end)

    def wind_down(self, step: int, end: int, reason: str) -> None:
        wanted_end = min(end, self._trainer.schedule_steps or end)
        self._revise(step, wanted_end=wanted_end, wanted_length=end, reason=reason)

    def afford(self, step: int, last_step: int) -> None:
        self._revise(step, affordable=last_step if last_step < self.state.wanted_length else UNLIMITED)

    def end_preparation(self, step: int, updates: int) -> None:
        """Ends the updates on data alone if they are under way, and otherwise the warm-up."""
        if updates < self.data_updates:
            self._use(replace(self.state, data_updates=updates))
        else:
            self._use(replace(self.state, learning_starts=step))

    def repeating(self, step: int) -> dict[str, Any]:
        """The settings under which a run follows this plan up to `step`, with no clock and no rule."""
        on_data = {"data.updates": self.data_updates} if self.data_updates else {}
        length = {self.budget.key: min(step, self.length), "trainer.max_time": None}
        return on_data | length | {"trainer.schedule_ends": ends_text(self.state.ends)}

    def finishing(self, step: int, updates: int) -> dict[str, Any]:
        """The settings that wind the run down from here, in a small share of the steps that it has taken."""
        if self.budget.is_known and self.length <= _finish_step(step):
            return {}
        if not self.budget.is_offline and updates < self.data_updates:
            self.end_preparation(step, max(updates, 1))
        if (end := _finish_step(step)) < self.length:
            self.wind_down(step, end, "steps")
        return self.repeating(self.length)

    def continue_from(self, earlier: Self, step: int, time_used: float) -> None:
        """Takes over at `step` from the plan of another budget. Progress goes to where this plan has it at that step.

        `time_used` is the share of this budget's time that has passed, or 0 if it has no time.
        """
        state, old = self.state, earlier.state
        state.budget_changed_at, wanted, had = step, state.learning_starts, old.learning_starts - old.warm_up_start
        is_timed, has_own_pace = self.budget.rule == "time", step and not self._trainer.schedule_steps
        if is_timed and has_own_pace:
            # As in a new run, progress then stands still until the speed is known.
            end = max(math.ceil(step / max(time_used, step / UNLIMITED)), step + 1)
            state.ends = [(0, end), (step, UNLIMITED)]
        if self.budget.rule == "plateau":
            if has_own_pace:
                state.ends = [(0, max(math.ceil(step / OPEN_PROGRESS), self.budget.schedule_length))]
            state.wanted_end, state.wanted_length = state.ends[-1][1], max(self.budget.length, 2 * step)
        if not self.budget.is_offline and step:
            state.data_updates = old.data_updates
        # In the second half of a budget, random play and new networks would cost more than the rest could win back.
        is_enough = wanted <= 2 * had or max(time_used, step / state.wanted_length) >= 1 / 2
        if self.budget.schedule_ends and self.length <= _finish_step(step):
            # A wind-down needs updates.
            state.warm_up_start, state.learning_starts = old.warm_up_start, min(old.learning_starts, step)
        elif self.budget.schedule_ends or (step > old.learning_starts and is_enough):
            state.warm_up_start, state.learning_starts = old.warm_up_start, old.learning_starts
        elif step <= old.learning_starts:
            state.warm_up_start, state.learning_starts = old.warm_up_start, max(step, old.warm_up_start + wanted)
        else:
            # A much longer run would have had more random play, from which it also tests for hidden state.
            state.warm_up_start, state.learning_starts = step, step + wanted - had
        self._use(state)
        state.update_offset = earlier.updates_by(step) - self.updates_by(step) if step else 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.state)

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A run of an earlier release has no state, since its plan never changed."""
        if state:
            self._use(_State(**state))

    def _revise(self, step: int, **changes: Any) -> None:
        state = replace(self.state, **changes)
        end, present_end = min(state.wanted_end, state.affordable), state.ends[-1][1]
        if end != present_end and step < min(end, present_end):
            state.ends = [*(pair for pair in state.ends if pair[0] < step), (step, end)]
        self._use(state)

    def _use(self, state: _State) -> None:
        self.state, self.learning_starts, self.data_updates = state, state.learning_starts, state.data_updates
        self.length = min(state.wanted_length, state.affordable)
        """The step of the final evaluation."""
        self._parts: list[tuple[int, int, float]] = []
        """Each pair of `ends` with the progress at its step, newest first."""
        for start, end in state.ends:
            self._parts.insert(0, (start, end, self.progress(start) if start else 0.0))


def _finish_step(step: int) -> int:
    """The end of a wind-down that `--finish` begins at `step`."""
    return step + math.ceil(_FINISH_SHARE * step or 1)
