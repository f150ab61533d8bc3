"""The processor time and the memory that loading a table takes, beyond those of a run on a thousand rows. Linux only."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import ONE_THREAD, timed

OBSERVATIONS, ACTIONS = [f"sensor{number}" for number in range(16)], ["valve", "heater"]
PERIOD = 50_000


def write(path, rows):
    """Twenty columns, with a timestamp every ten seconds and a `Bad` reading in every 5,000 rows."""
    values = np.random.default_rng(0).uniform(0, 100, (min(rows, PERIOD), 19))
    lines = [",".join(f"{value:.3f}" for value in row) for row in values]
    lines[2500::5000] = ["Bad," + line.partition(",")[2] for line in lines[2500::5000]]
    with path.with_suffix(".csv").open("w") as file:
        file.write(",".join(["time", *OBSERVATIONS, *ACTIONS, "profit"]) + "\n")
        for start in range(0, rows, PERIOD):
            times = np.datetime64("2020-01-01T00:00:00") + 10 * np.arange(start, min(rows, start + PERIOD))
            file.writelines(f"{time},{line}\n" for time, line in zip(times.astype(str).tolist(), lines, strict=False))
    if path.suffix == ".parquet":
        import duckdb

        duckdb.connect().read_csv(str(path.with_suffix(".csv")), na_values="Bad").to_parquet(str(path))


def measure(rows, suffix):
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child starts out with its parent's peak.
        timed([sys.executable, __file__, "--write", path := f"{folder}/plant.{suffix}", "--rows", str(rows)])
        settings = [f"data.observations=[{','.join(OBSERVATIONS)}]", f"data.actions=[{','.join(ACTIONS)}]"]
        settings += f"agent=iql data.source={path} data.reward=profit data.time=time data.updates=1".split()
        command = [sys.executable, "-m", "rltrain", *settings, "trainer.compile=eager", f"hydra.run.dir={folder}/run"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | ONE_THREAD)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return np.array([usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--write", type=Path, help="only write such a table to this file")
    arguments = parser.parse_args()
    if arguments.write:
        sys.exit(write(arguments.write, arguments.rows[0]))
    # Float32 observations and actions, and 27 bytes for the reward, the flags, the links and the sum tree.
    row_bytes = 4 * len(OBSERVATIONS + ACTIONS) + 27
    base = measure(1000, arguments.format)
    print("1,000 rows, the whole run: {:.1f} s and {:,.0f} MB".format(*base))
    for rows in arguments.rows:
        seconds, megabytes = measure(rows, arguments.format) - base
        print(
            f"{rows:,} rows: {seconds:.1f} s and {megabytes:,.0f} MB more, for a replay of {rows * row_bytes / 1e6:,.0f} MB"
        )
