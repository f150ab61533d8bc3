"""The value that `agent=auto` gives each config key that is set to `auto`, from the spaces and the step budget."""

from typing import Any

from rltrain.specs.spaces import EnvSpec, space_bytes

KEYS = (
    *("agent.shrink", "agent.hold_steps", "agent.explore_start", "agent.explore_middle", "agent.imitation"),
    *("agent.gamma", "agent.lr", "agent.pessimistic_fraction", "agent.actor_every_updates"),
    *("network.hidden", "network.activation", "network.layer_norm"),
    *("buffer.capacity", "buffer.n_step", "buffer.hindsight"),
    *("buffer.per.alpha", "buffer.per.relative_floor", "agent.novelty"),
    *("trainer.learning_starts", "trainer.updates_per_step"),
)
_MOST_REPLAY_BYTES = 4 * 10**9
# In continuous action dimensions. From the first on they interact, and from the second on the task is like locomotion.
_COUPLED_DIMS, _LOCOMOTION_DIMS = 3, 6


def settings_for(spec: EnvSpec, total_steps: int, has_data: bool = False) -> dict[str, Any]:
    dims = spec.actions.layout.continuous_dims
    settings = {
        "agent.gamma": 0.99,
        "agent.lr": 2e-3,
        "agent.shrink": 0.3 / max(dims, 1),
        "agent.pessimistic_fraction": 0.0,
        "agent.actor_every_updates": 2,
        # Long action repeats destabilise locomotion, so they shorten as dimensions grow.
        "agent.hold_steps": max(32 // max(dims, 1) ** 2, 1),
        "agent.explore_start": 1.0,
        "agent.explore_middle": 0.05,
        "agent.imitation": 0.0,
        # Logs, hindsight and self-play each find rewards in their own way.
        "agent.novelty": 0.0 if has_data or spec.has_goals or spec.is_game else 0.1,
        "network.hidden": [128, 128],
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
    if dims >= _COUPLED_DIMS:
        # Interactions between dimensions need a larger network, and updates with less noise.
        settings |= {"network.hidden": [128, 128, 128], "agent.lr": 1e-3}
        settings["agent.pessimistic_fraction"] = 0.25
    if dims >= _LOCOMOTION_DIMS and not has_data:
        # A regularised learner keeps the first gait that it finds. With fewer dimensions, these settings diverge late.
        settings |= {"network.layer_norm": False, "network.activation": "silu", "agent.shrink": 0.01}
        settings |= {"agent.lr": 2e-3, "agent.actor_every_updates": 1}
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


def n_step(spec: EnvSpec) -> int:
    """Exploratory actions bias an n-step return, so n is 1 wherever most steps have one."""
    layout = spec.actions.layout
    if spec.is_game or len(layout.discrete_sizes) > 1 or layout.continuous_dims >= _COUPLED_DIMS:
        return 1
    return 3 if layout.continuous_dims == 2 else 2


def updates_per_step(total_steps: int, continuous_dims: int) -> float:
    """Spreads a fixed number of updates over the budget, within bounds on the replay ratio."""
    if not continuous_dims:
        return min(max(60_000 / total_steps, 1 / 16), 1 / 4)
    updates = continuous_dims * (20_000 if continuous_dims >= _COUPLED_DIMS else 10_000)
    return min(max(updates / total_steps, 1 / 4), 1.0)
