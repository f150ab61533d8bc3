"""Whole sweeps, beside the basic launcher, with the compile cache warm; and a report of a thousand runs.

Usage: sweep_speed.py [joblib] [report]
"""

import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from common import timed, train

ROUNDS = 3
CARTPOLE = [
    "tuned=none",
    "network.hidden=[64,64]",
    "trainer.batch_size=32",
    "sampler.num_envs=8",
    "trainer.updates_per_step=0.25",
    "trainer.stop_at_return=null",
    "trainer.eval_every=null",
    "trainer.eval_episodes=1",
    "trainer.compile=true",
]


def sweep_seconds(launcher, jobs, steps):
    with tempfile.TemporaryDirectory() as folder:
        grid = [f"seed=range({jobs})", f"trainer.total_steps={steps}", f"hydra.sweep.dir={folder}"]
        return timed([sys.executable, "-m", "rltrain", "-m", f"hydra/launcher={launcher}", *CARTPOLE, *grid])[1]


def compare(launcher, jobs, steps):
    for name in (launcher, "basic"):
        sweep_seconds(name, jobs, 1100)
    rounds = [[sweep_seconds(name, jobs, steps) for name in (launcher, "basic")] for _ in range(ROUNDS)]
    ours, basic = map(statistics.median, zip(*rounds, strict=True))
    ratios = ", ".join(f"{b / a:.2f}" for a, b in rounds)
    print(
        f"{launcher}, {jobs} jobs of {steps:,} steps: {basic / ours:.2f}x (rounds: {ratios}); {ours:.0f} against {basic:.0f} s"
    )


def report():
    """Copies of one real run of 100 logged steps, as 50 learning rates with 20 seeds."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        train(*CARTPOLE, "trainer.total_steps=100000", "trainer.eval_every=5000", "agent.lr=0.001", folder=run)
        config, summary = (run / "config.yaml").read_text(), json.loads((run / "summary.json").read_text())
        for number in range(1000):
            (copy := Path(scratch, "sweep", str(number))).mkdir(parents=True)
            shutil.copy(run / "metrics.jsonl", copy)
            changed = config.replace("seed: 0", f"seed: {number % 20}").replace(
                "lr: 0.001", f"lr: {1 + number // 20}.0e-4"
            )
            (copy / "config.yaml").write_text(changed)
            (copy / "summary.json").write_text(json.dumps(summary | {"eval_return": number * 37 % 500}))
        out, seconds = timed([sys.executable, "-m", "rltrain", "report", f"{scratch}/sweep", "--json"])
    groups = json.loads(out)["groups"]
    print(f"report of {sum(group['n'] for group in groups)} runs in {len(groups)} groups: {seconds:.1f} s")


WORKLOADS = {
    "joblib": lambda: compare("joblib", 4, 150_000),
    "report": report,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        WORKLOADS[name]()
