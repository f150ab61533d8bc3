"""Whole training loops beside Stable-Baselines3, at equal settings and with the same updates at the same cadence.

Usage: loop_speed.py [--cold] [WORKLOAD ...]
"""

import statistics
import sys
import tempfile
import time

import gymnasium as gym
import torch
from common import cold_caches, train
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

ROUNDS = 3
SHARED = "tuned=none trainer.stop_at_return=null trainer.eval_every=null trainer.eval_episodes=1"


def dqn(width, batch, steps, compile):
    overrides = (
        f"network.hidden=[{width},{width}] trainer.batch_size={batch} trainer.updates_per_step=1 agent.double=false "
        f"trainer.learning_starts=100 agent.exploration_fraction=0.1 agent.final_lr_fraction=1 trainer.compile={compile}"
    )
    settings = {"learning_rate": 5e-4, "learning_starts": 100, "train_freq": 1, "target_update_interval": 250}
    layers = {"net_arch": [width, width]}
    return steps, overrides, lambda: DQN("MlpPolicy", "CartPole-v1", batch_size=batch, policy_kwargs=layers, **settings)


def sac():
    overrides = "env=pendulum agent=sac trainer.learning_starts=100 trainer.compile=true"
    return 1500, overrides, lambda: SAC("MlpPolicy", gym.make("Pendulum-v1"), learning_starts=100)


def ppo():
    overrides = (
        "agent=ppo sampler.steps_per_collect=32 trainer.batch_size=256 buffer.epochs=20 network.hidden=[64,64] "
        "network.activation=tanh normalizer.observations=false normalizer.rewards=false agent.final_lr_fraction=1 "
        "trainer.compile=true"
    )
    return (
        20_480,
        overrides,
        lambda: PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), n_steps=32, batch_size=256, n_epochs=20),
    )


WORKLOADS = {
    "dqn-64": dqn(64, 32, 5000, "true"),
    "dqn-256": dqn(256, 64, 4000, "true"),
    "dqn-64-no-compiler": dqn(64, 32, 5000, "auto"),
    "sac": sac(),
    "ppo": ppo(),
}


def peer_seconds(build, steps):
    model = build()
    started = time.perf_counter()
    model.learn(steps)
    return time.perf_counter() - started


def main():
    torch.set_num_threads(1)
    for name in [word for word in sys.argv[1:] if word != "--cold"] or WORKLOADS:
        steps, overrides, build = WORKLOADS[name]
        overrides = [*SHARED.split(), *overrides.split(), f"trainer.total_steps={steps}"]
        environment = {"CXX": "no-such-compiler"} if name.endswith("no-compiler") else {}
        with tempfile.TemporaryDirectory() as scratch:
            if "--cold" in sys.argv:
                environment |= cold_caches(scratch)
            first = train(*overrides, **environment)
            peer_seconds(build, 300)
            # In turns, so that a slow minute hits both alike.
            rounds = [(train(*overrides, **environment), peer_seconds(build, steps)) for _ in range(ROUNDS)]
        ours = statistics.median(run["train_seconds"] for run, _ in rounds)
        theirs = statistics.median(seconds for _, seconds in rounds)
        ratios = ", ".join(f"{seconds / run['train_seconds']:.1f}" for run, seconds in rounds)
        start_ups = [run["wall_seconds"] - run["train_seconds"] for run in (first, rounds[-1][0])]
        print(
            f"{name}: {theirs / ours:.1f}x (rounds: {ratios}); {steps / ours:.0f} against {steps / theirs:.0f} steps/s; "
            f"start-up {start_ups[0]:.0f} s in the first run, then {start_ups[1]:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
