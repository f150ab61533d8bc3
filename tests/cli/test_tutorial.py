"""The tutorial, as it is printed, from the wheel and in an empty folder."""

import shlex
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import USER, are_gone, blocks, field, linux_only, summaries, wait_for


def install_wheel(site):
    sources = (USER.parents[1] / name for name in ("rltrain", "conf", "pyproject.toml", "README.md"))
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


def descendants(pid):
    children = [child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]
    return children + [further for child in children for further in descendants(child)]


@linux_only
def test_the_tutorial(tmp_path, monkeypatch):
    install_wheel(tmp_path / "site")
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    program = f"import rltrain.cli, rltrain.conf; assert {str(tmp_path)!r} in rltrain.conf.__file__; rltrain.cli.main()"
    first, evaluate, export, sweep, report = (
        [sys.executable, "-c", program, *shlex.split(block.replace("\\\n", ""))[1:]]
        for block in blocks("tutorial.md", "sh")
    )
    maze, use = blocks("tutorial.md", "python")
    Path("maze.py").write_text(maze)

    assert "Training Auto" in subprocess.check_output(first, text=True)
    assert summaries(".")["first"]["eval_return"] == pytest.approx(0.8, abs=0.1)
    assert "maze:towards_the_goal scores 0.8" in subprocess.check_output(evaluate, text=True)
    with subprocess.Popen(sweep, start_new_session=True) as process:
        wait_for(lambda: any(summary["updates"] for summary in summaries("alphas").values()))
        group = descendants(process.pid)
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: are_gone(group))
    assert "Resuming from step" in subprocess.check_output(sweep, text=True)
    assert [score > 0.5 for score in field("eval_return", "alphas").values()] == [True] * 4
    assert "Too few seeds" in subprocess.check_output(report, text=True)
    assert "buffer.per.alpha=0.6" in Path("alphas/report.html").read_text()
    subprocess.run(export, check=True)
    without_rltrain = f"import sys; sys.modules['rltrain'] = sys.modules['torch'] = sys.modules['maze'] = None\n{use}"
    assert subprocess.check_output([sys.executable, "-c", without_rltrain], text=True) == "[2]\n"
