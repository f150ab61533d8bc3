"""This checkout beside an earlier commit: whether each agent reaches the same weights, and each loop's speed.

Usage: against_commit.py COMMIT [weights] [speed]
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import train
from loop_speed import SHARED, WORKLOADS

ROUNDS = 5
SHORT = "tuned=none trainer.total_steps=2000 trainer.stop_at_return=null network.hidden=[32,32] trainer.batch_size=50"
AGENTS = {"cartpole": ("dqn", "rainbow", "iqn", "ppo"), "pendulum": ("sac", "td3", "crossq", "ppo")}


def weights(earlier):
    for env, agents in AGENTS.items():
        for agent in agents:
            overrides = [*SHORT.split(), f"env={env}", f"agent={agent}"]
            now, then = (train(*overrides, **place)["weights_sha256"] for place in ({}, earlier))
            print(f"{agent} on {env}: {'the same' if now == then else 'other'} weights", flush=True)


def speed(earlier):
    for name, (steps, overrides, _) in WORKLOADS.items():
        overrides = [*SHARED.split(), *overrides.split(), f"trainer.total_steps={steps}"]
        compiler = {"CXX": "no-such-compiler"} if name.endswith("no-compiler") else {}
        # In turns, so that a slow minute hits both alike.
        rounds = [
            [train(*overrides, **compiler, **place)["train_seconds"] for place in ({}, earlier)] for _ in range(ROUNDS)
        ]
        now, then = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: {then / now:.2f} times as fast", flush=True)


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
            {"weights": weights, "speed": speed}[part](earlier)


if __name__ == "__main__":
    main()
