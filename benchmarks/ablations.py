"""`agent=auto` without each of its parts in turn, on the row of `suite.py` that the part is there for.

Usage: ablations.py [PART ...] [--seeds 10,11,12]
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from unittest import mock

import torch
from suite import NO_EVALUATION, print_header, print_row, score_policy, shown
from suite_rows import ROWS

import rltrain
from rltrain.agents import auto
from rltrain.learning import relevance, rules, value_scale
from rltrain.networks import conditioning, magnified, outliers, rows
from rltrain.utils.schedules import Piecewise

patch = mock.patch.object
NOTHING = contextlib.nullcontext()

# For each part: the row, and the patch and the overrides that remove it.
PARTS = {
    "value_scale": ("spill", patch(value_scale, "_LEAST_SPREAD", 1.0), ()),
    "components": ("bad_readings", patch(magnified, "_MOST_MEASUREMENTS", 0), ()),
    "settling": ("tank", patch(auto.Auto, "scales_values", False), ()),
    "temperature": ("big_pump", patch(auto, "_LEAST_ENTROPY", auto._MOST_ENTROPY), ()),
    "magnified_actions": ("big_pump", patch(magnified.ActionRange, "magnified", lambda _, actions: 0 * actions), ()),
    "overshoot": ("multi_echelon", patch(auto, "_OVERSHOOT", 1.0), ()),
    "fences": ("bad_readings", patch(outliers, "_WIDTHS", 1e30), ()),
    "pruning": ("cluttered_tank", patch(relevance, "_STRENGTH", 0.0), ()),
    "short_horizon": ("blender", patch(auto, "_LEAST_LONG_SHARE", Piecewise((0, 1), (1, 1))), ()),
    "slow_returns": ("four_tank", NOTHING, ("buffer.n_step=1",)),
    "state_temperatures": ("ant", patch(rules, "_LOG_RELATIVE_TEMPERATURES", (0.0, 0.0)), ()),
    "late_pay": ("warehouse", NOTHING, ("agent.gamma=0.99",)),
    "wide_noise": ("warehouse", patch(auto, "_WIDE_NOISE", Piecewise((0, 0), (1, 0))), ()),
    "history": ("long_pipe", NOTHING, ("network.history=null",)),
    "rows": ("queue", patch(rows, "_FEWEST_ROWS", 10**9), ()),
    "conditioning": ("machining", patch(conditioning, "_MOST_DIMS", 0), ()),
    "novelty": ("forklift", NOTHING, ("agent.novelty=0",)),
}


def score_without(part, seed):
    name, removal, overrides = PARTS[part]
    words, quiet = ["agent=auto", *ROWS[name].overrides, *NO_EVALUATION, f"seed={seed}", *overrides], io.StringIO()
    with removal, tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
            policy = rltrain.train(*words, run_dir=folder).policy
        return score_policy(ROWS[name], policy)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--seeds", default="10,11,12")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such parts: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    print_header("Without", "Row", "Median", "Each seed")
    for part in options.parts or PARTS:
        scores = [score_without(part, int(seed)) for seed in options.seeds.split(",")]
        print_row(f"`{part}`", f"`{PARTS[part][0]}`", shown(statistics.median(scores)), ", ".join(map(shown, scores)))


if __name__ == "__main__":
    main()
