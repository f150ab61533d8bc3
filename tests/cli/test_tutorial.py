"""What a newcomer does first: install the wheel, and follow the tutorial as it is printed."""

import json
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from manual import ROOT, blocks
from support import linux_only

from rltrain import load_policy


def install_wheel(site):
    sources = (ROOT / name for name in ("rltrain", "conf", "pyproject.toml", "README.md"))
    subprocess.run(["cp", "-r", *sources, "."], check=True)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "."], check=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall(site)
    wanted = [
        *(file for file in Path().glob("rltrain/**/*.*") if "__pycache__" not in file.parts),
        *(Path("rltrain") / path for path in Path().glob("conf/**/*.yaml")),
    ]
    assert [path for path in wanted if not (site / path).exists()] == []
    assert not (site / "conf").exists()


@linux_only
def test_the_wheel_holds_the_code_and_the_configs(tmp_path, monkeypatch):
    install_wheel(tmp_path / "site")
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    program = f"import rltrain.cli, rltrain.conf; assert {str(tmp_path)!r} in rltrain.conf.__file__; rltrain.cli.main()"
    assert "CartPole-v1" in subprocess.check_output([sys.executable, "-c", program, "--cfg", "job"], text=True)


@linux_only
@pytest.mark.usefixtures("_in_this_process")
def test_the_tutorial(rltrain):
    *commands, build_and_run = blocks("tutorial.md", "sh")
    train, compare, grid, export = (shlex.split(command)[1:] for command in commands)
    for name, code in zip(("heater.py", "pid.py"), blocks("tutorial.md", "python"), strict=True):
        Path(name).write_text(code, "utf-8")
    Path("main.c").write_text(blocks("tutorial.md", "c")[0])

    train[train.index("trainer.total_steps=auto")] = "trainer.total_steps=120"
    brief = "learning_starts=100", "updates_per_step=0.25", "eval_episodes=2", "verdict_steps=120", "compile=eager"
    trained = rltrain(*train, *(f"trainer.{setting}" for setting in brief))
    assert "The limit of 0.02 per step on too_hot is" in trained.out + trained.err and trained.status == 0

    # The PID's score is the one that the tutorial shows, within the noise of a few episodes.
    score = re.compile(r"pid:PID scores (-\d+\.\d)")
    compared, shown = rltrain(*compare, "--episodes", 20).out, "".join(blocks("tutorial.md", "text"))
    assert float(score.search(compared)[1]) == pytest.approx(float(score.search(shown)[1]), abs=5)
    assert "The limit on too_hot" in Path("evidence.html").read_text("utf-8")

    grid[grid.index("--episodes") + 1] = "2"
    cells = json.loads(rltrain(*grid, "--json").out)
    assert len({cell["baseline"]["return_mean"] for cell in cells}) == 3

    assert "checked them against the policy" in rltrain(*export).out
    printed = subprocess.check_output(["sh", "-ec", build_and_run], text=True)
    actor = load_policy("first").start()
    expected = [actor({"water": 50.0, "element": 69.0, "flow": flow})[0] for flow in (2.0, 3.0)]
    np.testing.assert_allclose([float(line.split()[0]) for line in printed.splitlines()], [*expected, 0], atol=0.06)
