"""Sample plus priority update on a million transitions, beside cpprb and Tianshou."""

import time

import cpprb
import numpy as np
import torch
from gymnasium import spaces
from tianshou.data import Batch, PrioritizedReplayBuffer

from rltrain import PerConfig, ReplayBuffer

OBSERVATIONS, ACTIONS, EPISODE = 17, 6, 1000
ROUNDS, CALLS = 15, 300


def transitions(count):
    random = np.random.default_rng(0)
    path = random.standard_normal((count + 1, OBSERVATIONS), np.float32)
    ends = np.arange(count) % EPISODE == EPISODE - 1
    finals = np.where(ends[:, None], -path[1:], path[1:])
    actions = random.standard_normal((count, ACTIONS), np.float32)
    return path[:-1], actions, random.standard_normal(count, np.float32), finals, ends


def filled_rltrain(states, actions, rewards, next_states, ends):
    boxes = (spaces.Box(-np.inf, np.inf, (size,)) for size in (OBSERVATIONS, ACTIONS))
    buffer = ReplayBuffer(*boxes, capacity=len(states), per=PerConfig())
    never = np.zeros(1, bool)
    for start in range(len(states)):
        row = slice(start, start + 1)
        buffer.add(states[row], actions[row], rewards[row], next_states[row], never, ends[row])
    return buffer


def rltrain_steps(*data):
    buffer = filled_rltrain(*data)
    batches = {}

    def in_place(errors):
        batch = batches[len(errors)] = buffer.sample(len(errors), out=batches.get(len(errors)))
        buffer.update_priorities(batch.indices, errors)

    return in_place, lambda errors: buffer.update_priorities(buffer.sample(len(errors)).indices, errors)


def cpprb_step(states, actions, rewards, next_states, ends):
    fields = {"obs": {"shape": OBSERVATIONS}, "act": {"shape": ACTIONS}, "rew": {}, "done": {}}
    buffer = cpprb.PrioritizedReplayBuffer(len(states), fields | {"next_obs": fields["obs"]}, alpha=0.6)
    buffer.add(obs=states, act=actions, rew=rewards, next_obs=next_states, done=ends)
    return lambda errors: buffer.update_priorities(buffer.sample(len(errors), beta=0.4)["indexes"], errors)


def tianshou_step(states, actions, rewards, next_states, ends):
    buffer = PrioritizedReplayBuffer(len(states), alpha=0.6, beta=0.4)
    # Filled in one piece, since a million calls to `add` take minutes.
    buffer.set_batch(
        Batch(obs=states, act=actions, rew=rewards, terminated=ends, truncated=ends, done=ends, obs_next=next_states)
    )
    buffer._size = len(states)
    buffer.init_weight(np.arange(len(states)))
    return lambda errors: buffer.update_weight(buffer.sample(len(errors))[1], errors)


def microseconds(steps, batch_size):
    """The median round of each. The rounds take turns, so that a slow minute hits all alike."""
    errors = np.abs(np.random.default_rng(1).standard_normal((CALLS, batch_size), np.float32))
    rounds = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            start = time.perf_counter()
            for row in errors:
                step(row)
            rounds[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: np.median(times) for name, times in rounds.items()}


def main():
    torch.set_num_threads(1)
    data = transitions(1_000_000)
    in_place, new_batch = rltrain_steps(*data)
    steps = {
        "rltrain": in_place,
        "rltrain, new batch": new_batch,
        "rltrain, 100k": rltrain_steps(*transitions(100_000))[0],
        "cpprb": cpprb_step(*data),
        "Tianshou": tianshou_step(*data),
    }
    for batch_size in (32, 256):
        times = microseconds(steps, batch_size)
        peer = min(times["cpprb"], times["Tianshou"])
        print(f"batch {batch_size}: {peer / times['rltrain']:.1f}x the faster peer")
        print("   " + "; ".join(f"{name} {time:.0f} us" for name, time in times.items()))


if __name__ == "__main__":
    main()
