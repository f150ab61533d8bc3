"""`agent=auto` with its default priorities against `buffer=uniform`, on rare events, noise and dense rewards.

Usage: priorities.py [TASK ...] [--seeds 10,11,12]
"""

import argparse
import contextlib
import io
import json
import tempfile
from typing import NamedTuple

import numpy as np

import rltrain

RESAMPLES = 10_000
ARMS = {"prioritized": (), "uniform": ("buffer=uniform",)}


class Task(NamedTuple):
    env_id: str
    eval_kwargs: str
    """Evaluation makes rare events common and takes out the noise, so that a few steps give a precise score."""
    budget: int
    """What `auto` derives its settings and schedules from."""
    most_steps: int
    eval_every: int
    goal: float | None = None
    """With one, the measure is the steps to reach it. Otherwise the measures are the final and the mean score."""


TASKS = {
    "bearings": Task("benchmarks.rare_events:Bearings", "rate=0.5 length=40", 1_000_000, 80_000, 2000, goal=-2.5),
    "alarms": Task("benchmarks.rare_events:Alarms", "rate=1.0 length=20", 1_000_000, 60_000, 2000, goal=-2),
    "tenders": Task("benchmarks.rare_events:Tenders", "pays_the_mean=true", 15_000, 15_000, 3000),
    "cartpole": Task("CartPole-v1", "", 50_000, 50_000, 2000, goal=475),
}


def measures(task, seed, *overrides):
    words = [
        *f"env=gym env.id={task.env_id} tuned=none logger=none seed={seed}".split(),
        *(f"+env.eval_kwargs.{setting}" for setting in task.eval_kwargs.split()),
        *f"trainer.schedule_steps={task.budget} trainer.total_steps={task.most_steps}".split(),
        *f"trainer.eval_every={task.eval_every} trainer.eval_episodes=5".split(),
        f"trainer.stop_at_return={json.dumps(task.goal)}",
    ]
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        run = rltrain.train(*words, *overrides, run_dir=folder)
        lines = map(json.loads, (run.dir / "metrics.jsonl").read_text().splitlines())
        scores = [line["eval/return"] for line in lines if "eval/return" in line]
    if task.goal is None:
        return {"final score": scores[-1], "mean score": np.mean(scores)}
    return {"steps": run.summary["env_steps"]}


def compare(task, seeds):
    """Medians over seeds, and a 95% bootstrap interval of their ratio. Runs that miss the goal count as `most_steps`."""
    runs = {arm: [measures(task, seed, *overrides) for seed in seeds] for arm, overrides in ARMS.items()}
    resamples = np.random.default_rng(0).integers(len(seeds), size=(RESAMPLES, len(seeds)))
    for measure in runs["uniform"][0]:
        values = {arm: np.array([run[measure] for run in runs[arm]]) for arm in ARMS}
        for arm, own in values.items():
            yield f"{measure}, {arm}: {np.median(own):.5g} of {', '.join(f'{value:.5g}' for value in own)}"
        ours, uniform = values.values()
        low, high = np.percentile(np.median(ours[resamples], 1) / np.median(uniform[resamples], 1), [2.5, 97.5])
        yield f"{measure}, ratio: {np.median(ours) / np.median(uniform):.3f} ({low:.3f} to {high:.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", default=",".join(map(str, range(10, 20))), help="tune on others")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"no such tasks: {', '.join(sorted(unknown))}")
    for name in arguments.tasks or TASKS:
        for line in compare(TASKS[name], [int(seed) for seed in arguments.seeds.split(",")]):
            print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
