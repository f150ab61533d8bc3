"""Kills runs of `auto` at random moments, and checks that each ends with an unbroken run's weights.

The runs have a limit and a history, and an env that is slow enough to be stepped during updates. Each new start has
another sampler, and most may use a second thread. The unbroken run has one thread.

Usage: soak.py [MINUTES]
"""

import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import train

SETTINGS = """env=gym env.id=benchmarks.envs.busy:BusyFurnace +env.kwargs.iterations=3000 +limits.too_hot.per_step=0.02
network.history=[2,1] trainer.overlap=true trainer.total_steps=8000 trainer.eval_every=2000 trainer.log_every=50
trainer.verdict_steps=1000"""


def start_and_kill(overrides, folder, attempt):
    """Returns whether the run was still going."""
    checkpoints, mode = Path(folder) / "checkpoints", ("inline", "threads", "processes")[attempt % 3]
    newest = max(checkpoints.glob("state-*.npz"), default=None)
    command = [sys.executable, "-m", "rltrain", *overrides, f"sampler={mode}", "trainer.checkpoint_every=100"]
    environment = os.environ | {"OMP_NUM_THREADS": "1" if attempt % 4 == 3 else "2"}
    process = subprocess.Popen([*command, f'hydra.run.dir="{folder}"'], stdout=subprocess.DEVNULL, env=environment)
    # A new checkpoint shows that this attempt has resumed and is training.
    while max(checkpoints.glob("state-*.npz"), default=None) == newest and process.poll() is None:
        time.sleep(0.01)
    time.sleep(random.uniform(0, 0.5))
    if status := process.poll():
        sys.exit(f"The run exited by itself, with status {status}.")
    process.kill()
    return process.wait() != 0


def main():
    end = time.monotonic() + 60 * float(sys.argv[1] if sys.argv[1:] else 30)
    attempts, kills, mid_save = itertools.count(), 0, 0
    for seed in itertools.count():
        overrides = [*SETTINGS.split(), f"seed={seed}"]
        with tempfile.TemporaryDirectory() as folder:
            while start_and_kill(overrides, folder, next(attempts)):
                kills += 1
                mid_save += any(Path(folder, "checkpoints").glob("*.partial"))
                if time.monotonic() > end:
                    break
            resumed = train(*overrides, folder=folder)
        is_exact = resumed["resume_exact"] and resumed["weights_sha256"] == train(*overrides)["weights_sha256"]
        print(f"Run {seed + 1}: {kills} kills so far, {mid_save} in mid-save. Same weights: {is_exact}", flush=True)
        if not is_exact or time.monotonic() > end:
            sys.exit(not is_exact)


if __name__ == "__main__":
    main()
