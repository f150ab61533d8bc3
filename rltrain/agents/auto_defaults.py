"""The value that `agent=auto` gives each config key that is set to `auto`, from the spaces and the step budget."""

from typing import Any

from rltrain.specs.spaces import EnvSpec, space_bytes
from rltrain.specs.team import Team

KEYS = (
    *("agent.shrink", "agent.hold_steps", "agent.explore_start", "agent.explore_middle", "agent.imitation"),
    *("agent.gamma", "agent.lr", "agent.pessimistic_fraction", "agent.actor_every_updates"),
    *("network.hidden", "network.activation", "network.layer_norm"),
    *("buffer.capacity", "buffer.n_step", "buffer.hindsight"),
    *("buffer.per.alpha", "buffer.per.relative_floor", "agent.novelty"),
    *("trainer.learning_starts", "trainer.updates_per_step"),
)
_MOST_REPLAY_BYTES = 4 * 10**9


def settings_for(spec: EnvSpec, total_steps: int, has_data: bool = False) -> dict[str, Any]:
    # Agents that share their weights have no more to learn than one of them has.
    learned = Team(spec).one_of_each if spec.is_team else spec
    dims = learned.actions.layout.continuous_dims
    settings: dict[str, Any] = {
        "agent.gamma": 0.99,
        "agent.lr": 2e-3,
        # Stronger decay makes the networks forget the states that they seldom visit, and stalls a long run.
        "agent.shrink": 0.03 if dims else 0.1,
        "agent.pessimistic_fraction": 0.0,
        "agent.actor_every_updates": 2,
        # Long action repeats destabilise locomotion, so they shorten as dimensions grow.
        "agent.hold_steps": max(32 // max(dims, 1) ** 2, 1),
        "agent.explore_start": 1.0,
        "agent.explore_middle": 0.05,
        "agent.imitation": 0.0,
        # Logs, hindsight and self-play each find rewards in their own way.
        "agent.novelty": 0.0 if has_data or spec.has_goals or spec.is_game else 0.1,
        "network.hidden": hidden_widths(learned),
        "network.activation": None,
        "network.layer_norm": True,
        "buffer.capacity": replay_capacity(total_steps, space_bytes(spec.observation_space)),
        "buffer.n_step": n_step(spec),
        "buffer.per.alpha": 1.0,
        "buffer.per.relative_floor": 2.0,
        "buffer.hindsight": 0.8 if spec.has_goals else None,
        "trainer.learning_starts": min(total_steps // 20, 5000),
        "trainer.updates_per_step": updates_per_step(total_steps, dims),
    }
    if has_data:
        # A better policy is likely to lie near the logged one, so exploration stays local.
        settings |= {"agent.hold_steps": 1, "agent.explore_start": 0.1, "agent.explore_middle": 0.3}
        # Offline updates cannot correct overestimation, so imitate the data and use clipped double Q throughout.
        settings |= {"agent.imitation": 0.4, "agent.pessimistic_fraction": 1.0}
    if spec.is_game:
        # Self-play meets other lines of play only by exploring.
        settings |= {"agent.hold_steps": 1, "agent.explore_middle": 0.5}
    return settings


def replay_capacity(total_steps: int, observation_bytes: int) -> int:
    """Three quarters of the run, so that the earliest and worst transitions are gone by its end."""
    return min(max(total_steps * 3 // 4, 10_000), 1_000_000, _MOST_REPLAY_BYTES // observation_bytes)


def hidden_widths(spec: EnvSpec) -> list[int]:
    """A value that takes actions as input needs a third layer. Its width grows with the actions and the observation."""
    layout = spec.actions.layout
    if not layout.continuous_dims:
        return [128, 128]
    size = layout.continuous_dims + len(layout.discrete_sizes) + space_bytes(spec.observation_space) // 256
    return [min(48 + 16 * size, 128)] * 3


def n_step(spec: EnvSpec) -> int:
    """Exploratory actions bias an n-step return. Only with a single discrete dimension are most steps greedy.

    A run may lengthen these returns for a slow plant, or for late pay.
    """
    layout = spec.actions.layout
    return 1 if spec.is_game or layout.continuous_dims or len(layout.discrete_sizes) > 1 else 2


def updates_per_step(total_steps: int, continuous_dims: int) -> float:
    """Spreads a fixed number of updates over the budget, within bounds on the replay ratio."""
    if not continuous_dims:
        return min(max(60_000 / total_steps, 1 / 16), 1 / 4)
    return min(max((20_000 * continuous_dims - 8000) / total_steps, 1 / 4), 1.0)
