"""Updates and whole loops on a GPU, beside Stable-Baselines3 on the same one.

`--device cpu --shrink 200` tries this script out where there is no GPU.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import gymnasium as gym
import torch
from common import train
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.logger import Logger

ONLY_TRAINING = "trainer.eval_every=null trainer.eval_episodes=1 trainer.eval_max_steps=10 trainer.checkpoint_every=1e9"
CHEETAH = "env=mujoco agent=sac tuned=none"
PONG = (
    "env=atari agent=dqn sampler.num_envs=64 buffer.n_step=3 agent.dueling=true agent.lr=3e-4 trainer.batch_size=256 "
    "agent.target_every_updates=250 trainer.updates_per_step=0.0625 trainer.tf32=true trainer.eval_every=100000 "
    "trainer.eval_envs=10 trainer.stop_at_return=18"
)


def updates_a_second(overrides, warm_up, steps):
    """Over half of `steps`, from the middle of the run."""
    lengths = f"trainer.learning_starts={warm_up} trainer.total_steps={warm_up + steps} trainer.log_every={steps // 8}"
    with tempfile.TemporaryDirectory() as folder:
        train(*f"{overrides} {lengths} {ONLY_TRAINING} {PLACE}".split(), folder=folder)
        curve = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    first, last = curve[-6], curve[-2]
    return (last["train/updates"] - first["train/updates"]) / (last["time/train_seconds"] - first["time/train_seconds"])


def peer_rate(work, count):
    def seconds(count):
        started = time.perf_counter()
        work(count)
        torch.get_device_module(options.device).synchronize()
        return time.perf_counter() - started

    seconds(count // 10 + 1)
    return count / seconds(count)


def peer_sac():
    return SAC("MlpPolicy", gym.make("HalfCheetah-v5"), learning_starts=sized(5000), device=options.device).learn(
        sized(5000)
    )


def sac_update():
    ours = updates_a_second(f"{CHEETAH} buffer=per trainer.updates_per_step=50", sized(5000), sized(2000))
    model = peer_sac()
    return ours, peer_rate(lambda count: model.train(count, 256), sized(3000))


def sac_loop():
    model = peer_sac()
    theirs = peer_rate(lambda count: model.learn(count, reset_num_timesteps=False), sized(3000))
    return updates_a_second(CHEETAH, sized(5000), sized(40_000)), theirs


def nature_update(batch):
    frames = sized(1_000_000)
    settings = f"buffer.capacity={frames} trainer.batch_size={batch} agent.double=false trainer.updates_per_step=4"
    ours = updates_a_second(f"env=atari agent=dqn {settings}", frames, max(64, sized(6400)))
    # Playing a million steps in one env would take half an hour, and an update's cost depends on shapes alone.
    env = gym.Env()
    env.observation_space, env.action_space = gym.spaces.Box(0, 255, (4, 84, 84), "uint8"), gym.spaces.Discrete(6)
    once_only = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    model = DQN("CnnPolicy", env, buffer_size=frames, device=options.device, **once_only)
    model.set_logger(Logger(None, []))
    model.replay_buffer.observations[:], model.replay_buffer.full = 87, True
    return ours, peer_rate(lambda count: model.train(count, batch), sized(2000))


def pong():
    sizes = {"trainer.total_steps": 2_000_000, "trainer.learning_starts": 20_000, "trainer.eval_max_steps": 27_000}
    run = train(*PONG.split(), *PLACE.split(), *(f"{key}={sized(size)}" for key, size in sizes.items()))
    print(f"pong: {run['eval_return']:.1f} after {run['env_steps']:,} steps and {run['wall_seconds']:.0f} s in all")


def sized(count):
    return max(8, count // options.shrink)


WORKLOADS = {
    "sac-update": sac_update,
    "sac-loop": sac_loop,
    "nature-32": lambda: nature_update(32),
    "nature-256": lambda: nature_update(256),
    "pong": pong,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(unknown)}. Choose from {', '.join(WORKLOADS)}.")
    # Both as in rltrain.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_num_threads(1)
    PLACE = f"device={options.device} trainer.compile={options.shrink == 1}"
    print(
        "CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device), f"with {os.cpu_count()} cores"
    )
    failures = 0
    for name in options.workloads:
        try:
            if rates := WORKLOADS[name]():
                print(
                    f"{name}: {rates[0] / rates[1]:.1f}x; {rates[0]:.0f} against {rates[1]:.0f} updates/s", flush=True
                )
        except (Exception, SystemExit):
            # Time on a GPU is scarce, so the others still get their turn.
            traceback.print_exc()
            failures += 1
    sys.exit(bool(failures))
