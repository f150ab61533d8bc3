"""This checkout beside an earlier commit: whether each agent reaches the same weights, and each loop's speed.

Usage: against_commit.py COMMIT [weights] [speed] [second_core] [cold] [a workload of loop_speed.py ...]
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import cold_caches, train
from loop_speed import WORKLOADS

ROUNDS = 3
SHORT = "tuned=none trainer.total_steps=2000 trainer.stop_at_return=null network.hidden=[32,32] trainer.batch_size=50"
AGENTS = {"cartpole": ("dqn", "rainbow", "iqn", "ppo"), "pendulum": ("sac", "td3", "crossq", "ppo")}


def weights(earlier):
    for env, agents in AGENTS.items():
        for agent in agents:
            overrides = [*SHORT.split(), f"env={env}", f"agent={agent}"]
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
                {"weights": weights, "speed": speed, "second_core": second_core, "cold": cold}[part](earlier)


if __name__ == "__main__":
    main()
