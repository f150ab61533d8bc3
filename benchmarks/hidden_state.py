"""Tasks that need a memory: the final policy's mean return over 100 episodes, for each seed.

Runs are kept under outputs/hidden_state, so finished ones are reused. `peer` is sb3-contrib's RecurrentPPO.
Usage: hidden_state.py [TASK ...] [--agents auto,ppo] [--variants gru,none,stack,peer] [--seeds 0,1,2] [--steps N]
       hidden_state.py --speed
"""

import argparse
import statistics
import time
from pathlib import Path

import gymnasium as gym
from common import evaluate, train
from real_units import pendulum_without_velocity

RUNS = Path("outputs/hidden_state")
EPISODES = 100
# The env, and the steps of auto and of PPO.
TASKS = {
    "repeat_first": ("popgym:popgym-RepeatFirstEasy-v0", 300_000, 2_000_000),
    "position_only": ("popgym:popgym-PositionOnlyCartPoleEasy-v0", 200_000, 1_000_000),
    "repeat_previous": ("popgym:popgym-RepeatPreviousEasy-v0", 300_000, 2_000_000),
    "pendulum": ("benchmarks.real_units:pendulum_without_velocity", 50_000, 500_000),
}
VARIANTS = {"gru": "network.memory=gru", "none": "network.memory=null", "stack": "env.frame_stack=4"}


def run(task, agent, variant, seed, steps):
    folder = RUNS / f"{task}-{agent}-{variant}-{steps}" / f"seed-{seed}"
    settings = f"env=gym env.id={TASKS[task][0]} agent={agent} seed={seed} trainer.total_steps={steps}"
    summary = train(*settings.split(), VARIANTS[variant], "trainer.eval_every=null", folder=folder)
    return evaluate(folder, EPISODES)["return_mean"], summary["train_seconds"]


def run_peer(task, seed, steps):
    """With the sizes and the updates of rltrain's PPO, but an LSTM, which is all that it has."""
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    make = pendulum_without_velocity if task == "pendulum" else lambda: gym.make(TASKS[task][0])
    sizes = {"net_arch": [64, 64], "lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
    model = RecurrentPPO(
        "MlpLstmPolicy",
        make_vec_env(make, 8),
        n_steps=125,
        batch_size=125,
        policy_kwargs=sizes,
        seed=seed,
        device="cpu",
    )
    started = time.perf_counter()
    model.learn(steps)
    seconds = time.perf_counter() - started
    return evaluate_policy(model, make_vec_env(make, 8), EPISODES)[0], seconds


def speed(steps=10_000):
    settings = f"env=gym env.id={TASKS['repeat_previous'][0]} agent=ppo network.memory=gru trainer.total_steps={steps}"
    rates = []
    for seed in range(3):
        ours = train(*settings.split(), "trainer.compile=true", "trainer.eval_episodes=0")["train_seconds"]
        rates.append((steps / ours, steps / run_peer("repeat_previous", seed, steps)[1]))
    ours, theirs = map(statistics.median, zip(*rates, strict=True))
    print(f"{ours / theirs:.1f}x: {ours:,.0f} against {theirs:,.0f} steps/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--agents", default="auto,ppo")
    parser.add_argument("--variants", default="gru,none,stack,peer")
    parser.add_argument("--seeds", default="0,1,2", help="tune on 100 and up")
    parser.add_argument("--steps", type=int, help="in place of each task's own")
    parser.add_argument("--speed", action="store_true", help="time PPO's whole loop beside the peer's")
    arguments = parser.parse_args()
    if arguments.speed:
        return speed()
    seeds = [int(seed) for seed in arguments.seeds.split(",")]
    for task in arguments.tasks or TASKS:
        for agent in arguments.agents.split(","):
            steps = arguments.steps or TASKS[task][1 if agent == "auto" else 2]
            for variant in arguments.variants.split(","):
                found = [
                    run_peer(task, seed, steps) if variant == "peer" else run(task, agent, variant, seed, steps)
                    for seed in seeds
                ]
                scores, seconds = zip(*found, strict=True)
                each = ", ".join(f"{score:.3f}" for score in scores)
                print(
                    f"{task}, {agent}, {variant}, {steps:,} steps: {statistics.median(scores):.3f} of {each}; "
                    f"{statistics.median(seconds):.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
