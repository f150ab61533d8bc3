"""Resident memory for each stored transition, beside cpprb; and what a checkpoint of it costs. Linux only."""

import os
import tempfile
import time
from pathlib import Path

import cpprb
import numpy as np
from gymnasium import spaces

from rltrain import PerConfig, ReplayBuffer
from rltrain.replay.buffer import load_kernels
from rltrain.storage.archive import write_archive


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def steps(space, stack, num_envs, episode, count):
    """Episodes end at a time limit, each env at a different moment."""
    random = np.random.default_rng(0)
    frame = (num_envs, *space.shape[stack > 1 :])

    def stacked(frames):
        return np.repeat(frames[:, None], stack, axis=1) if stack > 1 else frames

    states = stacked(random.integers(255, size=frame, dtype=np.uint8).astype(space.dtype))
    for step in range(count // num_envs):
        new = random.integers(255, size=frame, dtype=np.uint8).astype(space.dtype)
        next_states = np.concatenate([states[:, 1:], new[:, None]], axis=1) if stack > 1 else new
        ends = (step + np.arange(num_envs)) % episode == 0
        yield states, next_states, ends
        states = next_states.copy()
        states[ends] = stacked(new[ends] + 1)


def measure(name, space, actions, capacity, stack, num_envs, episode):
    zeros, chosen = np.zeros(num_envs), np.zeros((num_envs, *actions.shape), actions.dtype)
    before = resident_bytes()
    buffer = ReplayBuffer(space, actions, capacity, PerConfig(), num_envs=num_envs, n_step=3, frame_stack=stack)
    for states, next_states, ends in steps(space, stack, num_envs, episode, 2 * capacity):
        buffer.add(states, chosen, zeros, next_states, zeros, ends)
    ours = (resident_bytes() - before) / capacity

    before = resident_bytes()
    fields = {
        "obs": {"shape": space.shape, "dtype": space.dtype},
        "act": {"shape": actions.shape or 1},
        "rew": {},
        "done": {},
    }
    peer = cpprb.PrioritizedReplayBuffer(capacity, fields | {"next_obs": fields["obs"]})
    for states, next_states, ends in steps(space, stack, num_envs, episode, capacity):
        peer.add(obs=states, act=chosen, rew=zeros, next_obs=next_states, done=ends)
    theirs = (resident_bytes() - before) / capacity

    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        write_archive(Path(scratch) / "state.npz", buffer.state_views())
        seconds = time.perf_counter() - started
    print(
        f"{name}: {ours:.0f} bytes a transition, {theirs / ours:.1f}x less than cpprb's {theirs:.0f}; saved in {seconds:.2f} s"
    )
    return buffer, peer


def main():
    load_kernels()
    # Both stay alive, so that the second cannot reuse the first one's pages.
    return (
        measure("1M of 17 + 6 floats", spaces.Box(0, 255, (17,)), spaces.Box(-1, 1, (6,)), 1_000_000, 1, 100, 200),
        measure("48k of 4x84x84", spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6), 48_000, 4, 16, 100),
    )


if __name__ == "__main__":
    main()
