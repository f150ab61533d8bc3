"""Updates and whole loops on a GPU, beside Stable-Baselines3 on the same one.

`--device cpu --shrink 20` tries this script out where there is no GPU.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import ale_py
import gymnasium as gym
import torch
from common import train
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

ONLY_TRAINING = "tuned=none trainer.eval_every=null trainer.eval_episodes=0 trainer.checkpoint_every=1e9"
CHEETAH = "env=mujoco agent=sac"
PONG = "env=atari agent=rainbow buffer.capacity=100000 trainer.batch_size=32 trainer.updates_per_step=0.25"
PONG_ENVS, WARM_UP = 8, 2000


def updates_a_second(overrides, steps):
    """Over half of `steps`, from the middle of the run."""
    lengths = f"trainer.learning_starts={WARM_UP} trainer.total_steps={WARM_UP + steps} trainer.log_every={steps // 8}"
    words = f"{overrides} {lengths} {ONLY_TRAINING} device={options.device}".split()
    with tempfile.TemporaryDirectory() as folder:
        train(*words, *options.overrides, folder=folder)
        curve = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    first, last = curve[-6], curve[-2]
    return (last["train/updates"] - first["train/updates"]) / (last["time/train_seconds"] - first["time/train_seconds"])


def peer_rate(work, count):
    def seconds(count):
        started = time.perf_counter()
        work(count)
        torch.get_device_module(options.device).synchronize()
        return time.perf_counter() - started

    seconds(count // 10)
    return count / seconds(count)


def peer_loop(model, steps):
    return peer_rate(lambda count: model.learn(count, reset_num_timesteps=False), steps)


def peer_sac():
    return SAC("MlpPolicy", gym.make("HalfCheetah-v5"), learning_starts=WARM_UP, device=options.device).learn(WARM_UP)


def sac_update():
    ours = updates_a_second(f"{CHEETAH} buffer=per trainer.updates_per_step=50", sized(400))
    model = peer_sac()
    return ours, peer_rate(lambda count: model.train(count, 256), sized(1000))


def sac_loop():
    return updates_a_second(CHEETAH, sized(16_000)), peer_loop(peer_sac(), sized(1000))


def rainbow_loop():
    """Stable-Baselines3 has no Rainbow. Its DQN does less work, with the same convolutions, batch and replay ratio."""
    ours = updates_a_second(f"{PONG} sampler.num_envs={PONG_ENVS}", sized(32_000))
    gym.register_envs(ale_py)
    envs = VecFrameStack(make_atari_env("PongNoFrameskip-v4", PONG_ENVS), 4)
    schedule = {"learning_starts": WARM_UP, "train_freq": 1, "gradient_steps": PONG_ENVS // 4}
    # With no random actions, the network acts at every step, as Rainbow's does.
    greedy = {"exploration_initial_eps": 0, "exploration_final_eps": 0}
    model = DQN("CnnPolicy", envs, buffer_size=100_000, device=options.device, **schedule, **greedy).learn(WARM_UP)
    return ours, peer_loop(model, sized(4000)) / 4


def sized(count):
    return count // options.shrink


WORKLOADS = {"sac-update": sac_update, "sac-loop": sac_loop, "rainbow-loop": rainbow_loop}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1)
    parser.add_argument("--overrides", nargs="*", default=[], help="for rltrain's runs")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(unknown)}. Choose from {', '.join(WORKLOADS)}.")
    # Both as in rltrain.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_num_threads(1)
    place = "CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"{place} with {os.cpu_count()} cores, torch {torch.__version__}")
    for name in options.workloads:
        ours, theirs = WORKLOADS[name]()
        print(f"{name}: {ours / theirs:.1f}x; {ours:.0f} against {theirs:.0f} updates/s", flush=True)
