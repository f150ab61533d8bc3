"""What the benchmarks share: running rltrain as a user does, on one thread."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def on_one_core():
    """For this process and its children, since XLA starts threads whatever it is told. Linux only."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def timed(command, **environment):
    """A whole process's standard output and seconds."""
    started = time.perf_counter()
    result = subprocess.run(command, env=os.environ | ONE_THREAD | environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stdout}{result.stderr}")
    return result.stdout, time.perf_counter() - started


def train(*overrides, folder=None, **environment):
    """The run's summary, plus the whole process's `wall_seconds`."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(folder or scratch)
        command = [sys.executable, "-m", "rltrain", f'hydra.run.dir="{folder}"', *overrides]
        _, seconds = timed(command, **environment)
        return json.loads((folder / "summary.json").read_text()) | {"wall_seconds": seconds}


def processor_seconds(function, *arguments, **options):
    """What the function returns, and the time of the processes that it ran, any compiler's included."""
    before, result, after = os.times(), function(*arguments, **options), os.times()
    return result, after.children_user + after.children_system - before.children_user - before.children_system


def evaluate(folder, episodes, *options):
    command = [sys.executable, "-m", "rltrain", "eval", str(folder), "--episodes", str(episodes), "--json", *options]
    return json.loads(timed(command)[0])


def cold_caches(folder):
    """Environment variables that point every cache at an empty folder."""
    # Earlier commits compile with Inductor.
    return {name: f"{folder}/{name}" for name in ("RLTRAIN_CACHE_DIR", "NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
