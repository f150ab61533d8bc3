"""A run's newest steps, read from where they are stored anyway. Diagnosing them thus costs nothing during training."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rltrain.replay.kernels import TERMINATED
from rltrain.replay.ring import Ring
from rltrain.specs.spaces import EnvSpec, space_bytes
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.trees import Array, leaves

_MOST_STEPS, _MOST_BYTES = 100_000, 1 << 24


@dataclass(frozen=True)
class Steps:
    """Each array has a row for each step, oldest first."""

    observations: list[Array]
    """One array for each leaf of the observation."""
    actions: Array
    """[steps, dimensions], on the agent's scale."""
    rewards: Array
    terminated: Array

    def __len__(self) -> int:
        return len(self.rewards)


def recent_steps(spec: EnvSpec, buffer: Any, last_round: TrajectoryBlock) -> Steps:
    """From the replay of the run's own steps. An on-policy agent, or a user's buffer with no ring, has only the last round."""
    most = min(_MOST_STEPS, _MOST_BYTES // max(space_bytes(spec.observation_space), 1))
    ring = getattr(getattr(buffer, "online", buffer), "ring", None)
    width = len(spec.actions.layout.discrete_sizes) + spec.actions.layout.continuous_dims
    if isinstance(ring, Ring):
        slots = np.sort(np.concatenate(ring.newest_indices(most // ring.num_envs))) % ring.size
        frames = [column.sample(slots) for column in ring.frames.columns[: len(leaves(last_round.states))]]
        scalars, actions = ring.steps[slots], ring.actions.sample(slots)
        return Steps(frames, actions.reshape(-1, width), scalars["reward"], scalars["flags"] & TERMINATED > 0)
    kept = tuple(axis[-most:] for axis in np.nonzero(~last_round.dropped[: last_round.length]))
    frames, actions = [leaf[kept] for leaf in leaves(last_round.states)], last_round.actions[kept]
    return Steps(frames, actions.reshape(-1, width), last_round.rewards[kept], last_round.terminated[kept])
