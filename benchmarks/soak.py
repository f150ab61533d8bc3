"""Kills a run 50 times at random moments, and checks that it ends with an unbroken run's weights."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import train

KILLS = 50
OVERRIDES = [
    "trainer.total_steps=15000",
    "trainer.stop_at_return=null",
    "trainer.eval_every=5000",
    "trainer.log_every=50",
]


def main():
    mid_save = 0
    with tempfile.TemporaryDirectory() as scratch:
        checkpoints = Path(scratch) / "checkpoints"
        for kill in range(KILLS):
            mode = ("inline", "threads", "processes")[kill % 3]
            newest = max(checkpoints.glob("state-*.npz"), default=None)
            command = [sys.executable, "-m", "rltrain", *OVERRIDES, f"sampler={mode}", "trainer.checkpoint_every=10"]
            process = subprocess.Popen([*command, f'hydra.run.dir="{scratch}"'], stdout=subprocess.DEVNULL)
            # A new checkpoint shows that this attempt has resumed and is training.
            while max(checkpoints.glob("state-*.npz"), default=None) == newest:
                if process.poll() is not None:
                    sys.exit(f"After {kill} kills the run exited by itself, with status {process.returncode}.")
                time.sleep(0.01)
            time.sleep(random.uniform(0, 0.5))
            process.kill()
            process.wait()
            mid_save += any(checkpoints.glob("*.partial"))
        resumed = train(*OVERRIDES, folder=scratch)
    is_exact = resumed["resume_exact"] and resumed["weights_sha256"] == train(*OVERRIDES)["weights_sha256"]
    print(f"Resumed after {KILLS} of {KILLS} kills, {mid_save} of them in mid-save. Same weights: {is_exact}")
    sys.exit(not is_exact)


if __name__ == "__main__":
    main()
