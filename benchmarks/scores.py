"""The final policy's score over 100 episodes (10 on MuJoCo), with no early stop.

Each setting is a sweep under outputs/scores, so finished runs are reused and stopped ones go on.
Usage: scores.py SEEDS "OVERRIDES" ...    such as: scores.py 0,1,2 "env=acrobot agent=dqn"
"""

import json
import re
import statistics
import sys
from pathlib import Path

from common import evaluate, timed


def main():
    seeds, *settings = sys.argv[1:]
    for overrides in settings:
        sweep = Path("outputs/scores", re.sub(r"\W+", "_", overrides))
        grid = ["trainer.stop_at_return=null", *overrides.split(), f"seed={seeds}", f"hydra.sweep.dir={sweep}"]
        timed([sys.executable, "-m", "rltrain", "-m", *grid])
        names = {job["config"]["seed"]: job["name"] for job in json.loads((sweep / "sweep.json").read_text())["jobs"]}
        scores, seconds, areas = [], [], []
        for folder in (sweep / names[int(seed)] for seed in seeds.split(",")):
            scores.append(evaluate(folder, 10 if "env=mujoco" in overrides else 100)["return_mean"])
            seconds.append(json.loads((folder / "summary.json").read_text())["train_seconds"])
            lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
            areas.append(statistics.mean(line["eval/return"] for line in lines if "eval/return" in line))
        print(
            f"{overrides}: median {statistics.median(scores):.1f} of {[round(score, 1) for score in scores]}; "
            f"mean of the curve {statistics.median(areas):.1f}; {statistics.median(seconds):.0f} s of training",
            flush=True,
        )


if __name__ == "__main__":
    main()
