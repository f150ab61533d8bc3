"""`agent=auto` with no preset on a suite of envs: the final policy's score, as the median of three seeds.

Runs are kept under outputs/suite, so finished ones are reused and stopped ones go on. Delete it after a change.
Usage: suite.py [ROW ...] [--seeds 10,11,12] [--peer | --uniform | --cpu-against COMMIT]
"""

import argparse
import functools
import json
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import real_units
import torch
from against_commit import checkout
from common import processor_seconds, train
from stable_baselines3 import DQN, PPO, SAC

from rltrain import load_policy

RUNS = Path("outputs/suite")
RESAMPLES = 10_000


class Row(NamedTuple):
    env_id: str
    steps: int
    goal: float | None = None
    """With none, the goal is to come within 5% of the env's rule."""
    episodes: int = 100


def own(name, steps, goal=None, episodes=30):
    return Row(f"benchmarks.real_units:{name}", steps, goal, episodes)


ROWS = {
    "cartpole": Row("CartPole-v1", 50_000, 475),
    "cartpole_rescaled": own("rescaled_cartpole", 50_000, 475, 100),
    "acrobot": Row("Acrobot-v1", 100_000, -85),
    "mountaincar": Row("MountainCar-v0", 150_000, -115),
    "lunarlander": Row("LunarLander-v3", 200_000, 220),
    "taxi": Row("Taxi-v4", 100_000, 7),
    "pendulum": Row("Pendulum-v1", 20_000, -165),
    "pendulum_rescaled": own("rescaled_pendulum", 20_000, -165, 100),
    "mountaincar_continuous": Row("MountainCarContinuous-v0", 50_000, 90),
    "lunarlander_continuous": Row("LunarLanderContinuous-v3", 150_000, 220),
    "halfcheetah": Row("HalfCheetah-v5", 100_000, 8000, 10),
    "breakout": Row("MinAtar/Breakout-v1", 1_000_000, 25),
    "thermostat": own("Thermostat", 20_000, -5.8),
    "inventory": own("Inventory", 50_000, -48_600),
    "ten_products": own("TenProducts", 200_000),
    "fuel_depot": own("FuelDepot", 200_000),
    "server_pool": own("ServerPool", 50_000),
    "blender": own("Blender", 20_000),
}


def make_env(row):
    if ":" in row.env_id:
        return getattr(real_units, row.env_id.partition(":")[2])()
    if row.env_id.startswith("MinAtar") and row.env_id not in gym.registry:
        from minatar.gym import register_envs

        register_envs()
    return gym.make(row.env_id)


def score(row, act):
    first = real_units.SCORED_SEEDS[0]
    return real_units.mean_return(make_env(row), act, range(first, first + row.episodes))


def timed_run(row, seed, *overrides, **options):
    """The processor seconds of the whole process, and of any compiler that it starts."""
    env = "minatar" if row.env_id.startswith("MinAtar") else "gym"
    settings = f"env={env} env.id={row.env_id} tuned=none seed={seed} trainer.total_steps={row.steps}"
    evaluation = f"trainer.eval_every={row.steps // 10} trainer.eval_episodes=5"
    return processor_seconds(train, *f"{settings} {evaluation}".split(), *overrides, **options)[1]


def run_auto(row, seed, folder, *overrides):
    seconds = timed_run(row, seed, "agent=auto", *overrides, folder=folder)
    policy = load_policy(folder)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    curve = statistics.mean(line["eval/return"] for line in lines if "eval/return" in line)
    return {
        "score": score(row, lambda observation, info: policy.act(observation, info.get("action_mask"))),
        "curve": curve / getattr(make_env(row), "reward_factor", 1),
        "seconds": seconds,
    }


def run_peer(row, seed, folder):
    """Stable-Baselines3's DQN, SAC or PPO, whichever is the first to take the actions. None of them reads masks."""
    env, started = make_env(row), time.process_time()
    kinds = {gym.spaces.Discrete: DQN, gym.spaces.Box: SAC, gym.spaces.MultiDiscrete: PPO}
    algorithm, first = kinds[type(env.action_space)], int(getattr(env.action_space, "start", np.zeros(1)).min())
    if first:
        env = gym.wrappers.TransformAction(env, lambda action: action + first, gym.spaces.Discrete(env.action_space.n))
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    model = algorithm(policy, env, seed=seed, device="cpu").learn(row.steps)
    seconds = time.process_time() - started

    def act(observation, _):
        action = model.predict(observation, deterministic=True)[0] + first
        return action if action.ndim else int(action)

    return {"score": score(row, act), "seconds": seconds}


RUNNERS = {"auto": run_auto, "uniform": lambda *where: run_auto(*where, "buffer=uniform"), "peer": run_peer}


def results(runner, name, seeds):
    """Each measure, with a value for each seed."""
    found = []
    for seed in seeds:
        folder = RUNS / runner / name / f"seed-{seed}"
        if not (file := folder / "result.json").exists():
            result = RUNNERS[runner](ROWS[name], seed, folder)
            folder.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(result))
        found.append(json.loads(file.read_text()))
    return {measure: np.array([result[measure] for result in found]) for measure in found[0]}


def shown(value):
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def scores(runner, name, seeds):
    row = ROWS[name]
    if runner == "peer" and isinstance(make_env(row).action_space, gym.spaces.Dict):
        return "no agent takes these actions"
    goal = 1.05 * real_units.baselines(make_env(row))[1] if row.goal is None else row.goal
    found = results(runner, name, seeds)
    median = np.median(found["score"])
    return (
        f"{shown(median)} of {', '.join(map(shown, found['score']))}; {'meets' if median >= goal else 'misses'} "
        f"{shown(goal)}; {np.median(found['seconds']):.0f} s"
    )


def against_uniform(name, seeds):
    """Means over seeds, and a 95% bootstrap interval of their difference."""
    both, random, parts = [results(runner, name, seeds) for runner in ("auto", "uniform")], np.random.default_rng(0), []
    for measure in ("score", "curve"):
        ours, uniform = (found[measure] for found in both)
        means = [random.choice(values, (RESAMPLES, len(seeds))).mean(1) for values in (ours, uniform)]
        low, high = map(shown, np.percentile(means[0] - means[1], [2.5, 97.5]))
        parts.append(f"{measure} {shown(ours.mean())} against {shown(uniform.mean())}, a gain of {low} to {high}")
    return "; ".join(parts)


def cpu_ratio(earlier, name, seeds):
    """Both run afresh, in turns. Run it twice, since the first time may pay for compiling."""
    row = ROWS[name]
    agent = {gym.spaces.Discrete: "dqn", gym.spaces.Box: "sac"}.get(type(make_env(row).action_space))
    if not agent:
        return "neither DQN nor SAC takes these actions"
    pairs = [(timed_run(row, seed, "agent=auto"), timed_run(row, seed, f"agent={agent}", **earlier)) for seed in seeds]
    now, then = np.median(pairs, axis=0)
    return f"{now / then:.2f} times the processor time of {agent}: {now:.0f} s against {then:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--seeds", default="10,11,12", help="tune on others")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--peer", action="store_true", help="score Stable-Baselines3's defaults")
    modes.add_argument("--uniform", action="store_true", help="compare with buffer=uniform")
    modes.add_argument("--cpu-against", metavar="COMMIT", help="compare processor time with its DQN or SAC")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no such rows: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    with checkout(arguments.cpu_against or "HEAD") as earlier:
        measure = functools.partial(scores, "peer" if arguments.peer else "auto")
        if arguments.uniform:
            measure = against_uniform
        elif arguments.cpu_against:
            measure = functools.partial(cpu_ratio, earlier)
        for name in arguments.rows or ROWS:
            print(f"{name}: {measure(name, [int(seed) for seed in arguments.seeds.split(',')])}", flush=True)


if __name__ == "__main__":
    main()
