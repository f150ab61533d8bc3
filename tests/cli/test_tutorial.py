"""What a newcomer does first: install the wheel, and follow the tutorial as it is printed."""

import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from manual import ROOT, blocks
from support import field, linux_only, summaries


def install_wheel(site):
    sources = (ROOT / name for name in ("rltrain", "conf", "pyproject.toml", "README.md"))
    subprocess.run(["cp", "-r", *sources, "."], check=True)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "."], check=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall(site)
    wanted = [
        *(file for kind in ("py", "cpp", "h") for file in Path().glob(f"rltrain/**/*.{kind}")),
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


def test_the_tutorial(rltrain):
    first, evaluate, export, sweep, report = (
        shlex.split(block.replace("\\\n", ""))[1:] for block in blocks("tutorial.md", "sh")
    )
    maze, use = blocks("tutorial.md", "python")
    Path("maze.py").write_text(maze)

    assert "Training Auto" in rltrain(*first).out
    assert summaries(".")["first"]["eval_return"] == pytest.approx(0.8, abs=0.1)
    assert "maze:towards_the_goal scores 0.8" in rltrain(*evaluate).out
    assert rltrain(*export).status == 0
    without_rltrain = f"import sys; sys.modules['rltrain'] = sys.modules['torch'] = sys.modules['maze'] = None\n{use}"
    assert subprocess.check_output([sys.executable, "-c", without_rltrain], text=True) == "[2]\n"
    # The first run has shown that it learns, and the launchers have tests of their own.
    brief = [word.replace("total_steps=4000", "total_steps=40") for word in sweep if word != "hydra/launcher=joblib"]
    assert rltrain(*brief, "trainer.eval_episodes=1", "trainer.compile=eager").status == 0
    assert list(field("status", "alphas").values()) == ["finished"] * 4
    assert "Too few seeds" in rltrain(*report).out
    assert "buffer.per.alpha=0.6" in Path("alphas/report.html").read_text()
