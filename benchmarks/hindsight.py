"""The final policy's success over 100 episodes: `auto` as it is, with no hindsight, and Stable-Baselines3's HER.

Usage: hindsight.py [TASK ...] [--variants auto,off,peer] [--seeds 0,1,2] [--set OVERRIDE]
"""

import argparse
import statistics
import tempfile
import time

import goal_envs
from common import processor_seconds, train

from rltrain import load_policy

TASKS = {"bits": ("BitFlipping", 50_000), "maze": ("point_maze", 100_000), "parking": ("parking", 20_000)}
EPISODES = 100


def success_rate(env, act):
    """An episode succeeds if it is at its goal when it ends."""
    successes = 0
    for seed in range(1000, 1000 + EPISODES):
        (observation, info), is_over = env.reset(seed=seed), False
        while not is_over:
            observation, _, terminated, truncated, info = env.step(act(observation))
            is_over = terminated or truncated
        successes += bool(info.get("is_success", info.get("success")))
    return successes / EPISODES


def ours(name, steps, seed, overrides):
    settings = f"env.id=benchmarks.goal_envs:{name} trainer.total_steps={steps} seed={seed} trainer.eval_episodes=0"
    with tempfile.TemporaryDirectory() as folder:
        _, seconds = processor_seconds(train, *settings.split(), *overrides, folder=folder)
        return success_rate(getattr(goal_envs, name)(), load_policy(folder).act), seconds


def peer(name, steps, seed):
    """DQN or SAC, with their defaults but for the warm-up, which HER needs to be longer than an episode."""
    import torch
    from stable_baselines3 import DQN, SAC, HerReplayBuffer

    torch.set_num_threads(1)
    make, started = getattr(goal_envs, name), time.process_time()
    algorithm = DQN if name == "BitFlipping" else SAC
    model = algorithm("MultiInputPolicy", make(), replay_buffer_class=HerReplayBuffer, learning_starts=1000, seed=seed)
    model.learn(steps)
    seconds = time.process_time() - started
    return success_rate(make(), lambda observation: model.predict(observation, deterministic=True)[0]), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--variants", default="auto,off,peer")
    parser.add_argument("--seeds", default="0,1,2", help="tune on 100 and up")
    parser.add_argument("--set", action="append", default=[], metavar="OVERRIDE")
    arguments = parser.parse_args()
    for task in arguments.tasks or TASKS:
        for variant in arguments.variants.split(","):
            overrides = [*arguments.set, *(["buffer.hindsight=0"] if variant == "off" else [])]
            runs = [(*TASKS[task], int(seed)) for seed in arguments.seeds.split(",")]
            rates, seconds = zip(
                *(peer(*run) if variant == "peer" else ours(*run, overrides) for run in runs), strict=True
            )
            each = ", ".join(f"{rate:.0%}" for rate in rates)
            print(
                f"{task}, {variant}: {statistics.median(rates):.0%} of {each}; {statistics.median(seconds):.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
