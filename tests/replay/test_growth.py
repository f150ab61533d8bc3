import numpy as np
import pytest
from gymnasium import spaces

from rltrain import PerConfig, ReplayBuffer
from rltrain.replay.growth import grown


def transitions(buffer):
    """Every transition that can be drawn, with its priority."""
    batch = buffer.sample(4000)
    leaves = buffer.sampler.leaves[batch.indices.numpy().ravel() % buffer.ring.size]
    columns = (batch.states, batch.actions, batch.rewards, batch.next_states, batch.dones, leaves)
    return set(map(tuple, np.column_stack([np.asarray(column).reshape(4000, -1) for column in columns]).tolist()))


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("steps_before", [4, 11, 12, 13, 47])
@pytest.mark.parametrize("in_lockstep", [True, False])
def test_a_grown_replay_keeps_its_transitions_and_goes_on_as_a_large_one(stack, steps_before, in_lockstep):
    def build(capacity):
        space = spaces.Box(0, 1e4, (stack, 1) if stack > 1 else (1,))
        return ReplayBuffer(space, spaces.Discrete(5), capacity, PerConfig(), num_envs=2, n_step=2, frame_stack=stack)

    def add(buffers, steps):
        for step in steps:
            envs = np.arange(2 if in_lockstep or step % 3 else 1)
            now, start = counts[envs, None], counts[envs, None] // 5 * 5
            frames = np.maximum(now + np.arange(1 - stack, 2), start) + start * 3.0 + 1000 * envs[:, None]
            frames, ends = frames[..., None] if stack > 1 else frames, now[:, 0] % 5 == 4
            columns = frames[:, :-1], now[:, 0] % 5, now[:, 0], frames[:, 1:], ends, ends & False
            for buffer in buffers:
                buffer.add(*columns, env_ids=None if len(envs) == 2 else envs)
            counts[envs] += 1

    small, large, moved, counts = build(24), build(61), build(61), np.zeros(2, np.int64)
    add([small, large], range(steps_before))
    moved.load_state_dict(grown(small.state_dict(), 61))
    assert transitions(moved) == transitions(small)
    add([large, moved], range(steps_before, steps_before + 8))
    assert transitions(small) < transitions(moved) <= transitions(large)
    add([large, moved], range(steps_before + 8, steps_before + 40))
    assert transitions(moved) == transitions(large)
