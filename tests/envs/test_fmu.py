"""The manual's recipe, on a real FMU. It runs in a process of its own, since it loads native code."""

import csv
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from manual import blocks
from support import USER, tiny

SECTION = "A simulator in an FMU"


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64") or sys.platform == "darwin", reason="no binary")
def test_the_recipe_trains_and_its_trace_follows_the_models_equation(fork):
    build = [sys.executable, "-m", "pythonfmu", "build", "-f", USER / "heater_model.py", "-d", "heater.fmu"]
    subprocess.run(build, check=True)
    Path("heater.py").write_text(blocks("envs.md", "python", SECTION)[0])
    training, grid = (line.split("#")[0].split()[1:] for line in blocks("envs.md", "sh", SECTION)[0].splitlines())
    brief = ["agent=sac", "trainer.total_steps=44", "trainer.compile=eager", "trainer.eval_envs=1"]
    for command in (tiny([*training, *brief]), [*grid, "--episodes", "2", "--trace", "steps.csv"]):
        process = fork(*command)
        output = process.communicate()[0]
        assert (process.returncode, "Warning" in output) == (0, False), output
    with Path("steps.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    names = ("env.kwargs.capacity", "seed", "observation_temperature", "action_0")
    episodes = np.array([[row[name] for name in names] for row in rows], np.float64).reshape(4, 120, 4)
    assert episodes[:, 0, 0].tolist() == [5e4, 5e4, 1e5, 1e5]
    for capacity, seed, temperature, power in episodes.transpose(0, 2, 1):
        outside = np.random.default_rng(int(seed[0])).uniform(-5, 15)
        expected = temperature + 60 * (power - 50 * (temperature - outside)) / capacity
        assert temperature == pytest.approx([15, *expected[:-1]], abs=1e-4)
