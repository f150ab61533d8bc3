"""Watches a run: warns once of each problem that shows during training, and keeps the scores for the closing advice."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rltrain.learning.model import Model
from rltrain.networks.inputs import is_measurement
from rltrain.sampler.episodes import Episode
from rltrain.specs.batch import TransitionBatch
from rltrain.specs.info import INFO, InfoTotals
from rltrain.specs.spaces import leaf_name, space_tree
from rltrain.specs.team import RETURNS, REWARDS
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.training.advice import Evidence, closing_advice
from rltrain.training.recent_steps import recent_steps
from rltrain.training.verdicts import Score
from rltrain.utils.errors import SettingError
from rltrain.utils.numbers import significant
from rltrain.utils.trees import Array, descend, walk

log = logging.getLogger(__name__)

_LARGE, _SMALL, _ROUNDED_ZERO = 50.0, 1e-3, 1e-14
_FAR_PAST_BOUNDS = 2.0
"""As a multiple of the distance between the bounds."""
_RECENT_EPISODES, _RECENT_POINTS, _KEPT_EPISODES = 20, 6, 1024
# Rewards that cancel may leave this share of their size, from rounding in float32.
_ROUNDING = 2e-7
# In fewer episodes, a team's returns may cancel by chance.
_LEAST_CANCELLED = 20
# A run with fewer updates is a smoke test, of which no learning is expected.
_LEAST_UPDATES = 64
# Rewards that never vary are reported after this much of the run, and one episode or this many steps.
_LEAST_PROGRESS, _LEAST_STEPS = 0.25, 5000

_WARNINGS = {
    "wrappers": "Every score is 0, while env.wrappers pay rewards of their own. To score those, add env.score=outer.",
    "rewards": "Rewards reach a size of %.3g, far from 1. Add normalizer.rewards=true, or use agent=auto.",
    "values": "Values average %s, though these rewards allow only %s to %s. Try %s, or network.layer_norm=true.",
    "signal": "Rewards never vary: each so far was %g, so there is nothing to learn from. Check the env's reward, or "
    "make it easier to find.",
    "bounds": "%s holds %.3g, far outside its space %s. Check its units, or the space.",
    "inputs": "%s has inputs of size %.3g, far from 1, and is not normalised. Add normalizer.observations=true, or use "
    "agent=auto.",
}


@dataclass
class TrainingCurve:
    """Evenly spaced episodes of the whole run, in bounded memory."""

    points: list[tuple[int, float]] = field(default_factory=list)
    """The steps of all episodes up to the end of this one, and its return."""
    episodes: int = 0
    steps: int = 0
    stride: int = 1

    def add(self, episode: Episode) -> None:
        self.episodes, self.steps = self.episodes + 1, self.steps + episode.length
        if self.episodes % self.stride == 0:
            self.points.append((self.steps, episode.score))
            if len(self.points) == _KEPT_EPISODES:
                self.points, self.stride = self.points[1::2], 2 * self.stride


class Diagnosis:
    def __init__(self, model: Model, has_initial_weights: bool) -> None:
        self._model, self.has_initial_weights = model, has_initial_weights
        self._warned: set[str] = set()
        self._rewards, self._scores = [math.inf, -math.inf], [math.inf, -math.inf]
        """The lowest and the highest so far."""
        self._first_scores: list[float] = []
        self._recent_scores: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._curve, self._evaluations = TrainingCurve(), list[Score]()
        self.random_episodes = math.inf
        """How many episodes of random play ended before the first update."""

    @property
    def recent_score(self) -> float | None:
        return statistics.fmean(self._recent_scores) if self._recent_scores else None

    @property
    def recent_length(self) -> float:
        """The mean of the last few episodes, or 0."""
        steps = [0, *(step for step, _ in self._curve.points[-_RECENT_POINTS:])][-_RECENT_POINTS:]
        return (steps[-1] - steps[0]) / max(len(steps) - 1, 1) / self._curve.stride

    @property
    def episodes(self) -> list[Score]:
        """Training episodes from all over the run."""
        return [Score(*point) for point in self._curve.points]

    @property
    def evaluations(self) -> list[Score]:
        return self._evaluations

    @property
    def has_no_signal(self) -> bool:
        """A constant reward is a signal too, if episodes differ in length."""
        return self._rewards[0] == self._rewards[1] and self._scores[0] >= self._scores[1]

    def observe_rewards(self, block: TrajectoryBlock) -> None:
        # For a round of a step or two, Python's own min and max are much quicker than NumPy's.
        _widen(self._rewards, block.flat_rewards())

    def observe_episodes(self, episodes: Sequence[Episode]) -> None:
        scores = [episode.score for episode in episodes]
        self._first_scores += scores[: int(min(len(scores), max(0, self.random_episodes - len(self._first_scores))))]
        self._recent_scores += scores
        for episode in episodes:
            self._curve.add(episode)
        _widen(self._scores, scores)
        if self._scores == [0, 0] and any(episode.other_score for episode in episodes):
            self._warn("wrappers")

    def observe_evaluation(self, step: int, figures: dict[str, Any]) -> None:
        # An evaluation is repeated at the same step if the task has changed.
        if self._evaluations and self._evaluations[-1].step == step:
            self._evaluations.pop()
        score = Score.summarised(step, figures["return_mean"], figures["return_std"], figures["episodes"])
        self._evaluations.append(score)

    def check_learning(self, buffer: Any, batch: TransitionBatch | None, scalars: dict[str, float]) -> None:
        """`batch` and `scalars` are what the learner gave for a line of the curves."""
        # A data set's rewards and relabelled ones were in no round.
        _widen(self._rewards, list(filter(math.isfinite, getattr(buffer, "other_rewards", ()))))
        if "agent/td_error" in scalars:
            self._check_values(scalars, buffer.reward_clip)
        for path, space in walk(space_tree(self._model.spec.observation_space)):
            if batch and is_measurement(space):
                values = descend(batch.states, path).numpy(force=True).astype(np.float64)
                self._check_bounds(leaf_name(path), values, space)
                self._check_scale(leaf_name(path), values)

    def _check_values(self, scalars: dict[str, float], reward_clip: float) -> None:
        model, largest = self._model, min(max(-self._rewards[0], self._rewards[1], 0), reward_clip)
        is_unscaled = model.agent.learns_from_rewards and not model.normalizer.rewards
        if is_unscaled and largest and not _SMALL <= largest <= 10 * _LARGE:
            self._warn("rewards", largest)
        value = scalars.get("agent/q_mean", scalars.get("agent/value_mean"))
        if value is None or model.agent.gamma == 1:
            return
        scale = float(model.state["normalizer"]["returns"]["scale"]) if model.normalizer.rewards else 1.0
        least, most = (-largest, largest) if model.spec.is_game else np.clip(self._rewards, -largest, largest)
        # A soft agent's values hold an entropy bonus too.
        action_size = model.spec.mask_size + model.spec.actions.layout.continuous_dims
        bonus = scalars.get("agent/temperature", 0) * (abs(scalars.get("agent/entropy", 0)) + action_size)
        low = (min(0, least * scale) - bonus) / (1 - model.agent.gamma)
        high = (max(0, most * scale) + bonus) / (1 - model.agent.gamma)
        if not low - (margin := max(1, high - low)) <= value <= high + margin:
            advice = "a lower agent.lr" if model.normalizer.observations else "normalizer.observations=true"
            self._warn("values", *map(significant, (value, low, high)), advice)

    def check_signal(self, updates: int, progress: float, episodes: int, env_steps: int) -> None:
        is_due = updates >= _LEAST_UPDATES and progress >= _LEAST_PROGRESS and (episodes or env_steps >= _LEAST_STEPS)
        if is_due and self.has_no_signal and not self.has_initial_weights:
            self._warn("signal", self._rewards[0] + 0.0)

    def refuse_zero_sum(self, info: InfoTotals, episodes: int, env_steps: int) -> None:
        """For a team, whose `info` has the rewards and the returns of its agents. A loser may pay before the winner is paid."""

        def cancel(key: str, sums: list[float]) -> bool:
            own = [max(-low, high) for tag, (_, _, low, high) in info.items() if tag.startswith(f"{INFO}{key}/")]
            return max(map(abs, sums)) < _ROUNDING * sum(own)

        in_steps = cancel(REWARDS, self._rewards) and (episodes or env_steps >= _LEAST_STEPS)
        if in_steps or (episodes >= _LEAST_CANCELLED and cancel(RETURNS, self._scores)):
            span = f"{env_steps:,} steps" if in_steps else f"{episodes:,} episodes"
            raise SettingError(
                "env.id",
                f"the agents' rewards have cancelled in all {span}, so as a team they have nothing to gain. For "
                "opponents, use env=pettingzoo, which trains two-player games. If the team has a goal that it has not "
                "reached yet, leave out the payments between its agents, which add nothing to the score.",
            )

    def advise(
        self, updates: int, buffer: Any, last_round: TrajectoryBlock | None, task_since: int, evaluates_alike: bool
    ) -> None:
        """Gives the closing advice. An offline run has no `last_round`. Scores before `task_since` are of another task."""
        if updates < _LEAST_UPDATES or "wrappers" in self._warned:
            return
        # In self-play, the training returns say nothing about strength.
        spec, is_game = self._model.spec, self._model.spec.is_game
        # Random play and earlier policies may owe their returns to breaking a limit.
        is_limited = bool(self._model.agent.limits)
        evidence = Evidence(
            spec=spec,
            random=[] if is_game or is_limited else self._first_scores,
            episodes=[] if is_game else self.episodes,
            evaluations=[score for score in self._evaluations if score.step >= task_since and not is_limited],
            steps=recent_steps(spec, buffer, last_round) if last_round and not is_game else None,
            evaluates_alike=evaluates_alike,
            is_default_agent=bool(self._model.agent.auto_keys),
            budget_key="trainer.total_steps" if last_round else "data.updates",
        )
        is_warning, sentences = closing_advice(evidence)
        if sentences:
            log.log(logging.WARNING if is_warning else logging.INFO, "%s", "\n".join(sentences))

    def state_dict(self) -> dict[str, Any]:
        ranges = {"rewards": self._rewards, "scores": self._scores, "random_episodes": self.random_episodes}
        curves = {"curve": asdict(self._curve), "evaluations": list(map(list, self._evaluations))}
        scores = {"first": self._first_scores, "recent": list(self._recent_scores)}
        return ranges | curves | scores | {"warned": list(self._warned)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rewards, self._scores, self.random_episodes = state["rewards"], state["scores"], state["random_episodes"]
        self._first_scores, self._warned = state["first"], set(state["warned"])
        self._recent_scores += state["recent"]
        self._curve, self._evaluations = TrainingCurve(**state["curve"]), list(map(Score._make, state["evaluations"]))

    def _check_bounds(self, name: str, values: Array, space: Box) -> None:
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        with np.errstate(over="ignore"):
            outside = np.maximum(low - values, values - high) > _FAR_PAST_BOUNDS * (high - low)
        if outside.any():
            self._warn("bounds", name, values[outside][0], space)

    def _check_scale(self, name: str, values: Array) -> None:
        sizes = np.sqrt(np.square(values).mean(axis=0)).ravel()
        odd = sizes[(sizes > _LARGE) | ((sizes > _ROUNDED_ZERO) & (sizes < _SMALL))]
        if odd.size and not self._model.normalizer.observations:
            self._warn("inputs", name, odd.max())

    def _warn(self, cause: str, *details: object) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            log.warning(_WARNINGS[cause], *details)


def _widen(span: list[float], values: Sequence[float]) -> None:
    if values and not span[0] <= min(values) <= max(values) <= span[1]:
        span[:] = min(span[0], min(values)), max(span[1], max(values))
