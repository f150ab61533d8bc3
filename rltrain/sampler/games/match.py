"""Turns the steps of a game into transitions, in self-play or against a fixed opponent, and counts its outcomes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rltrain.sampler.episodes import Episode, EpisodeTracker
from rltrain.specs.env_output import BatchOutMinimalBuffers
from rltrain.specs.spaces import EnvSpec, allocate
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.seeding import derive_seed
from rltrain.utils.trees import Array, assign, tree_map

Opponent: TypeAlias = Callable[[BatchOutMinimalBuffers, np.random.Generator], Array]
"""A move for every row, from 0 to n-1."""
_OUTCOMES = {"win": "wins", "draw": "draws", "loss": "losses", "timeout": "timeouts"}


class Match:
    """Returns are those of the policy's own seat, which in self-play is taken to be seat 0.

    An opponent counts as part of the env: a transition runs from one of the policy's moves to its next.
    """

    def __init__(
        self, spec: EnvSpec, num_envs: int, opponent: Opponent | None = None, timeout_reward: float = -1.0
    ) -> None:
        self.opponent, self.timeout_reward = opponent, timeout_reward
        self.was_own_move = np.ones(num_envs, np.bool_)
        self._rows, self._movers = np.arange(num_envs), np.zeros(num_envs, np.int8)
        self._own_seats = np.zeros(num_envs, np.int64)
        self._random = np.random.default_rng(0)
        self._is_pending = np.zeros(num_envs, np.bool_)
        self._pending = {
            "states": allocate(spec.observation_space, num_envs),
            "actions": np.zeros(num_envs, np.int64),
            "masks": np.zeros((num_envs, spec.mask_size), np.uint8),
            "rewards": np.zeros(num_envs, np.float32),
        }
        """Each env's last own move, while it waits for the opponent's answer."""

    def seed(self, episodes: EpisodeTracker) -> None:
        self._random = np.random.default_rng(derive_seed(episodes.seed, "opponent", episodes.is_evaluation))

    def own_seats(self, episodes: EpisodeTracker) -> Array:
        return np.zeros_like(self._rows) if self.opponent is None else (episodes.completed + self._rows) % 2

    def choose(self, actions: Array, out: BatchOutMinimalBuffers, episodes: EpisodeTracker) -> Array:
        """The policy's actions, with the opponent's in their place where it is to move."""
        self._movers[:], self._own_seats = out.actor, self.own_seats(episodes)
        self.was_own_move = self._movers == self._own_seats
        if self.opponent is None:
            return actions
        return np.where(self.was_own_move, actions, self.opponent(out, self._random))

    def own_rewards(self, rewards: Array) -> Array:
        return np.where(self.was_own_move, rewards, -rewards)

    def record(self, block: TrajectoryBlock, out: BatchOutMinimalBuffers) -> None:
        """Rewrites the step that `block` has just taken in."""
        step = block.length - 1
        # Bootstrapping through a time limit would make stalling a way out of a lost game.
        timeouts = out.truncated & ~out.terminated
        block.rewards[step, timeouts] = self.timeout_reward
        block.terminated[step] |= timeouts
        block.truncated[step] = False
        if self.opponent is None:
            block.same_seat[step] = out.actor == self._movers
            return
        own = self.was_own_move
        rewards = self.own_rewards(block.rewards[step]) + np.where(own, 0, self._pending["rewards"])
        for name, pending in self._pending.items():
            tree_map(lambda column, kept: _exchange(column[step], kept, own), getattr(block, name), pending)
        block.rewards[step] = self._pending["rewards"][:] = rewards
        self._is_pending |= own
        completes = self._is_pending & (block.terminated[step] | (out.actor == self._own_seats))
        self._is_pending &= ~completes
        block.drop(~completes)

    def forget(self, rows: list[int]) -> None:
        self._is_pending[rows] = False

    def state_dict(self) -> dict[str, Any]:
        state = {"open": self._pending, "is_open": self._is_pending, "random": self._random.bit_generator.state}
        return state | {"opponent": getattr(self.opponent, "weights_sha256", None)}

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns the reasons, if any, why play will not go on exactly as it would have."""
        assign((self._pending, self._is_pending), (state["open"], state["is_open"]))
        self._random.bit_generator.state = state["random"]
        return [] if state["opponent"] == self.state_dict()["opponent"] else ["the opponent's run has trained on"]


def _exchange(recorded: Array, kept: Array, own: Array) -> None:
    kept[own] = recorded[own]
    recorded[:] = kept


def outcome_rates(games: Sequence[Episode]) -> dict[str, float]:
    counts = Counter(
        "timeout" if game.timed_out else "win" if game.score > 0 else "loss" if game.score < 0 else "draw"
        for game in games
    )
    return {f"{outcome}_rate": counts[outcome] / len(games) for outcome in _OUTCOMES}


def rates_among(scores: Mapping[str, float]) -> dict[str, float]:
    return {f"{outcome}_rate": scores[f"{outcome}_rate"] for outcome in _OUTCOMES if f"{outcome}_rate" in scores}


def describe_rates(rates: Mapping[str, float], opponent: str) -> str:
    shares = ", ".join(f"{rates[f'{outcome}_rate']:.1%} {plural}" for outcome, plural in _OUTCOMES.items())
    return f"Against {opponent}: {shares}."
