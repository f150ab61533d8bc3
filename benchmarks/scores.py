"""The final policy's score over 100 episodes, with no early stop. Finished runs are kept and reused.

Usage: scores.py SEEDS "OVERRIDES" ...    such as: scores.py 0,1,2 "env=acrobot agent=dqn"
"""

import json
import re
import statistics
import sys
from pathlib import Path

from common import evaluate, train


def main():
    seeds, *settings = sys.argv[1:]
    for overrides in settings:
        scores, seconds, areas = [], [], []
        for seed in seeds.split(","):
            folder = Path("outputs/scores", re.sub(r"\W+", "_", overrides), seed)
            run = train("trainer.stop_at_return=null", *overrides.split(), f"seed={seed}", folder=folder)
            scores.append(evaluate(folder, 100)["return_mean"])
            seconds.append(run["train_seconds"])
            lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
            areas.append(statistics.mean(line["eval/return"] for line in lines if "eval/return" in line))
        print(
            f"{overrides}: median {statistics.median(scores):.1f} of {[round(score, 1) for score in scores]}; "
            f"mean of the curve {statistics.median(areas):.1f}; {statistics.median(seconds):.0f} s of training",
            flush=True,
        )


if __name__ == "__main__":
    main()
