"""The closing advice: says whether a run failed, the likely causes that it measured, and whether to train for longer."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rltrain.specs.spaces import EnvSpec
from rltrain.training.causes import huge_penalties, likely_causes
from rltrain.training.recent_steps import Steps
from rltrain.training.verdicts import (
    ENOUGH_EPISODES,
    Score,
    beats_random,
    collapsed_from,
    has_failed,
    last_periods,
    late_rise,
)
from rltrain.utils.numbers import significant


@dataclass(frozen=True, kw_only=True)
class Evidence:
    spec: EnvSpec
    random: Sequence[float]
    """The returns of the episodes that ended before the first update."""
    episodes: Sequence[Score]
    """Training episodes from all over the run."""
    evaluations: Sequence[Score]
    steps: Steps | None
    evaluates_alike: bool = True
    """Whether evaluation plays whole episodes of the training env, so that its scores compare with the others."""
    is_default_agent: bool = True
    budget_key: str = "trainer.total_steps"


class Advice(NamedTuple):
    is_warning: bool
    sentences: list[str]


def closing_advice(run: Evidence) -> Advice:
    """A healthy run that has levelled off gets no sentence."""
    comparable = run.evaluations if run.evaluates_alike else []
    recent = Score.of(0, late) if (late := last_periods(run.episodes)[-1]).size else None
    final = comparable[-1] if comparable else recent
    name = "The final score" if comparable else "The recent training return"
    problems, notes = [], []
    if final and has_failed(final, run.random):
        random = statistics.fmean(run.random)
        problems.append(
            f"{name}, {significant(final.mean)}, is {'no' if final.mean <= random else 'not clearly'} better than the "
            f"{significant(random)} of random play at the start."
        )
        if recent and comparable and beats_random(recent, run.random):
            problems.append(
                f"While exploring it scores {significant(recent.mean)}, so acting greedily may trap it: see "
                "rltrain eval --stochastic, and trainer.eval_stochastic=true."
            )
    elif final and 0 < len(run.random) < ENOUGH_EPISODES and final.mean <= max(run.random):
        notes.append(
            f"{name} may be no better than random play, of which the warm-up had too few episodes to tell. "
            "rltrain eval RUN --baseline random compares them."
        )
    if best := collapsed_from(run.evaluations, run.random if run.evaluates_alike else []):
        problems.append(
            f"The score fell from {significant(best.mean)} to {significant(run.evaluations[-1].mean)}. The best policy "
            "is kept: use it with --best, or load_policy(RUN, best=True). A lower agent.lr may prevent such a fall."
        )
    if (problems or notes) and run.steps:
        notes += likely_causes(run.steps, run.spec)
    # One episode with a penalty gives the mean a standard error of that penalty divided by the number of episodes.
    elif run.steps and final and (penalties := huge_penalties(run.steps, at_most=2 * final.error * final.episodes)):
        problems.append(penalties)
    if not best and (rise := late_rise(run.evaluations, run.episodes)):
        notes.append(
            f"The score was still rising at the end, from {significant(rise[0])} to {significant(rise[1])}, so train "
            f"for longer, with a higher {run.budget_key}."
        )
    elif final and len(problems + notes) == 1 and has_failed(final, run.random):
        notes.append(
            "No likely cause was found. Check that the observation holds all that the best action depends on, and that "
            f"actions change the reward{'' if run.is_default_agent else ', or try agent=auto'}."
        )
    return Advice(bool(problems), problems + notes)
