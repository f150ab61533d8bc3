"""Learning from data that is recorded here. Data and runs are kept under outputs/offline; delete it after a change.

Usage: offline.py pendulum | halfcheetah | d3rlpy | inventory | loading [--seeds 0,1,2] [OVERRIDE ...]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from common import evaluate, processor_seconds, timed, train

RUNS = Path("outputs/offline")
UPDATES = 20_000
RULE = "benchmarks.real_units:base_stock"
BUDGETS = (10_000, 15_000, 20_000, 30_000, 45_000, 60_000)


class Logged(gym.Wrapper):
    """Saves every step with D4RL's keys."""

    KEYS = ("observations", "actions", "next_observations", "rewards", "terminals", "timeouts")

    def __init__(self, env, path):
        super().__init__(env)
        self._path, self._rows = path, []

    def reset(self, **options):
        self._last, info = super().reset(**options)
        return self._last, info

    def step(self, action):
        result = super().step(action)
        self._rows.append((self._last, action, *result[:4]))
        self._last = result[0]
        return result

    def close(self):
        np.savez(self._path, **dict(zip(self.KEYS, map(np.array, zip(*self._rows, strict=True)), strict=True)))


def recorded(name, env, episodes, baseline, seed):
    if not (folder := RUNS / f"{name}-{seed}").exists():
        train(
            env, "trainer.total_steps=1", "trainer.eval_episodes=0", f"seed={seed}", folder=RUNS / f"env-{name}-{seed}"
        )
        options = f"--episodes {episodes} --baseline {baseline} --output {folder}"
        timed([sys.executable, "-m", "rltrain", "record", RUNS / f"env-{name}-{seed}", *options.split()])
    return folder


def half_trained_replay(seed):
    """The first 50,000 steps of a 100,000-step run of `auto`."""
    if not (file := RUNS / f"halfcheetah-{seed}.npz").exists():
        RUNS.mkdir(parents=True, exist_ok=True)
        wrapper = f"env.wrappers=[{{_target_:benchmarks.offline.Logged,path:{file}}}]"
        budget = "trainer.total_steps=50_000 trainer.schedule_steps=100_000 trainer.eval_episodes=0"
        train("env.id=HalfCheetah-v5", f"seed={seed}", wrapper, *budget.split(), PYTHONPATH="benchmarks")
    return file


def scores(settings, seeds, episodes):
    """Each seed's final score, and the median processor time of the whole process."""
    found, seconds = [], []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            common = f"data.updates={UPDATES} trainer.eval_every=null trainer.eval_episodes=1 seed={seed}"
            seconds.append(processor_seconds(train, *common.split(), *settings, folder=folder)[1])
            found.append(evaluate(folder, episodes)["return_mean"])
    return shown(found, seconds)


def shown(found, seconds):
    return f"{statistics.median(found):,.1f} of {', '.join(f'{s:,.1f}' for s in found)}; {statistics.median(seconds):.0f} s"


def pendulum(seeds, overrides):
    data = recorded("pendulum", "env=pendulum", 500, "random", seeds[0] // 100)
    print("iql:", scores(["agent=iql", "env=pendulum", f"data.source={data}", *overrides], seeds, 100))


def halfcheetah(seeds, overrides):
    file = half_trained_replay(seeds[0] // 100)
    print(f"the data: {np.load(file)['rewards'].reshape(-1, 1000).sum(axis=1).mean():,.1f}")
    for agent in ("iql",) if overrides else ("bc", "iql"):
        print(
            f"{agent}:",
            scores([f"agent={agent}", "env.id=HalfCheetah-v5", f"data.source={file}", *overrides], seeds, 10),
        )


def d3rlpy(seeds, _):
    """With the settings of its own script for D4RL's locomotion, less its cosine schedule."""
    import d3rlpy
    import torch
    from real_units import mean_return

    torch.set_num_threads(1)
    saved = np.load(half_trained_replay(seeds[0] // 100))
    columns = [saved[key].astype(np.float32) for key in ("observations", "actions", "rewards", "terminals", "timeouts")]
    found, seconds = [], []
    for seed in seeds:
        d3rlpy.seed(seed)
        started, scaler = time.process_time(), d3rlpy.preprocessing.ReturnBasedRewardScaler(multiplier=1000.0)
        model = d3rlpy.algos.IQLConfig(weight_temp=3.0, max_weight=100.0, expectile=0.7, reward_scaler=scaler).create()
        quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
        model.fit(d3rlpy.dataset.MDPDataset(*columns), n_steps=UPDATES, n_steps_per_epoch=UPDATES, **quiet)
        seconds.append(time.process_time() - started)
        found.append(mean_return(gym.make("HalfCheetah-v5"), lambda x, _, m=model: m.predict(x[None])[0], range(10)))
    print("d3rlpy:", shown(found, seconds))


def inventory(seeds, overrides):
    """The smallest budget at which the median seed's final policy passes the rule, on the same 200 episodes."""
    env = "env.id=benchmarks.real_units:Inventory"
    data = recorded("inventory", env, 20, RULE, seeds[0] // 100)
    for name, settings in (("with", [f"data.source={data}", *overrides]), ("without", []))[: 1 if overrides else 2]:
        for budget in BUDGETS:
            gains = []
            for seed in seeds:
                with tempfile.TemporaryDirectory() as folder:
                    train(
                        env,
                        f"seed={seed}",
                        f"trainer.total_steps={budget}",
                        "trainer.eval_every=null",
                        *settings,
                        folder=folder,
                    )
                    gains.append(evaluate(folder, 200, "--baseline", RULE)["difference"]["mean"])
            print(f"{name} data, {budget:,} steps: {', '.join(f'{gain:+,.0f}' for gain in gains)}", flush=True)
            if statistics.median(gains) > 0:
                break


def loading(*_):
    """A million transitions of 17 observations and 6 actions in float64, less a thousand. Linux only."""
    measured = []
    for rows in (1000, 1_001_000):
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, since a child starts out with its parent's peak.
            timed([sys.executable, "-c", _WRITE, f"{folder}/data.npz", str(rows)])
            settings = f"agent=iql data.source={folder}/data.npz data.updates=1 hydra.run.dir={folder}/run"
            process = subprocess.Popen([sys.executable, "-m", "rltrain", *settings.split()], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0 and json.loads(Path(folder, "run/summary.json").read_text())["updates"] == 1
            measured.append(np.array([usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6]))
    print("{:.1f} s and {:.0f} MB".format(*measured[1] - measured[0]))


_WRITE = """
import sys, numpy as np
rows, random = int(sys.argv[2]), np.random.default_rng(0)
states = random.normal(size=(rows + 1, 17))
np.savez(sys.argv[1], observations=states[:-1], next_observations=states[1:], actions=random.uniform(-1, 1, (rows, 6)),
         rewards=states[1:, 0], terminals=np.zeros(rows), timeouts=np.arange(rows) % 1000 == 999)
"""

if __name__ == "__main__":
    parts = {part.__name__: part for part in (pendulum, halfcheetah, d3rlpy, inventory, loading)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("overrides", nargs="*", default=[], help="for IQL, or for the runs with data")
    parser.add_argument("--seeds", default="0,1,2", help="each hundred has data of its own; tune on 100 and up")
    arguments = parser.parse_intermixed_args()
    parts[arguments.part]([int(seed) for seed in arguments.seeds.split(",")], arguments.overrides)
