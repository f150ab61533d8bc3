"""This checkout beside an earlier commit: whether each agent reaches the same weights, and each loop's speed.

Usage: against_commit.py COMMIT [weights] [speed] [auto] [cheetah] [minatar] [overlap] [second_core] [cold]
       [a workload of loop_speed.py ...]
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

from common import cold_caches, train
from loop_speed import SHARED, WORKLOADS

ROUNDS = 3
SHORT = "tuned=none trainer.total_steps=2000 trainer.stop_at_return=null network.hidden=[32,32] trainer.batch_size=50"
AGENTS = {"cartpole": ("dqn", "rainbow", "iqn", "ppo"), "pendulum": ("sac", "td3", "crossq", "ppo")}
AUTO = f"{SHARED} agent=auto trainer.learning_starts=500"
# The present defaults, which an earlier commit may not have.
PENDULUM, CARTPOLE = "network.hidden=[64,64,64] buffer.n_step=1", "network.hidden=[128,128] buffer.n_step=2"


def weights(earlier):
    for env, agents in AGENTS.items():
        for agent in agents:
            overrides = [*SHORT.split(), f"env={env}", f"agent={agent}", "trainer.overlap=false"]
            now, then = (train(*overrides, **place)["weights_sha256"] for place in ({}, earlier))
            print(f"{agent} on {env}: {'the same' if now == then else 'other'} weights", flush=True)


def speed(earlier, names=WORKLOADS, **environment):
    for name in names:
        # In turns, so that a slow minute hits both alike.
        rounds = [
            [WORKLOADS[name].seconds_a_step(**environment | place) for place in ({}, earlier)] for _ in range(ROUNDS)
        ]
        now, then = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: {then / now:.2f} times as fast; {1 / now:,.0f} against {1 / then:,.0f} steps/s", flush=True)


def compare_updates(name, overrides, earlier, **environment):
    def seconds_an_update(place):
        summary = train(*overrides.split(), **environment | place)
        return summary["train_seconds"] / summary["updates"]

    rounds = [[seconds_an_update(place) for place in ({}, earlier)] for _ in range(ROUNDS)]
    now, then = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{name}: {then / now:.2f} times as fast; {now * 1e6:,.0f} against {then * 1e6:,.0f} us an update", flush=True
    )


def auto(earlier):
    """At the rate of updates that a default run has."""
    for env, sizes in (("pendulum", PENDULUM), ("cartpole", CARTPOLE)):
        settings = f"{AUTO} env={env} {sizes} trainer.total_steps=50000 trainer.updates_per_step=0.25"
        compare_updates(f"auto on {env}", settings, earlier)


def cheetah(earlier):
    sizes = "network.hidden=[128,128,128] agent.actor_every_updates=2 trainer.updates_per_step=1"
    settings = f"{AUTO} env=mujoco env.id=HalfCheetah-v5 {sizes} trainer.total_steps=3500 trainer.compile=true"
    compare_updates("auto on HalfCheetah", settings, earlier)


def minatar(earlier):
    """Rainbow has its preset. Both agents update once in 16 steps, as they do in a run of a million."""
    settings = "env=minatar trainer.total_steps=25000 trainer.learning_starts=500 trainer.updates_per_step=0.0625"
    for agent in ("rainbow", "auto"):
        shared = SHARED.replace("tuned=none", "trainer.compile=true")
        compare_updates(f"{agent} on Breakout", f"{shared} {settings} agent={agent}", earlier)


def overlap(earlier):
    """By the clock, on two cores, with an env whose step takes as long as an update.

    The two rates are those that `auto` gives budgets of 10,000 and of 100,000 steps.
    """
    sys.path.append(str(Path(__file__).parent.parent))
    from benchmarks.envs.busy import compute

    busy = f"{AUTO} {PENDULUM} env=gym env.id=benchmarks.envs.busy:BusyPendulum env.max_episode_steps=200"
    busy += " trainer.compile=true trainer.total_steps=10000"
    with tempfile.TemporaryDirectory() as folder:
        train(*busy.split(), "+env.kwargs.iterations=0", "trainer.updates_per_step=1", folder=folder)
        lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    seconds = statistics.median(line["time/share_update"] / line["time/steps_per_second"] for line in lines)
    iterations = round(1000 * seconds / statistics.median(timeit.repeat(lambda: compute(1000), number=1, repeat=999)))
    for rate in (1, 0.25):
        settings = f"{busy} +env.kwargs.iterations={iterations} trainer.updates_per_step={rate}"
        compare_updates(f"steps of {seconds * 1e6:.0f} us, {rate} updates each", settings, earlier, OMP_NUM_THREADS="2")


def second_core(earlier):
    """By the clock, with nothing that holds a run to one thread."""
    speed(earlier, ["sac-256"], OMP_NUM_THREADS="2")


def cold(earlier):
    """The wait for a first compile: how much longer a run takes to start with empty caches."""
    waits = []
    for place in ({}, earlier):
        with tempfile.TemporaryDirectory() as scratch:
            runs = [WORKLOADS["dqn-64"].run(**place | cold_caches(scratch)) for _ in range(2)]
        first, second = (run["wall_seconds"] - run["train_seconds"] for run in runs)
        waits.append(first - second)
    print(f"{waits[0] / waits[1]:.2f} of the wait: {waits[0]:.1f} against {waits[1]:.1f} s", flush=True)


@contextlib.contextmanager
def checkout(commit):
    """Environment variables under which `python -m rltrain` runs that commit."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit, "rltrain", "conf"], check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        Path(folder, "conf").rename(Path(folder, "rltrain/conf"))
        # With no safe path, `python -m` would find this checkout first.
        yield {"PYTHONPATH": folder, "PYTHONSAFEPATH": "1"}


def main():
    commit, *parts = sys.argv[1:]
    with checkout(commit) as earlier:
        for part in parts or ("weights", "speed"):
            if part in WORKLOADS:
                speed(earlier, [part])
            else:
                {f.__name__: f for f in (weights, speed, auto, cheetah, minatar, overlap, second_core, cold)}[part](
                    earlier
                )


if __name__ == "__main__":
    main()
