"""Whole commands with Windows' limits: laid over Linux by `not_posix/`, and real on Windows."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import USER, are_gone, field, tiny, wait_for

from rltrain.system.resources import usable_cores

# In one process, which imports torch once.
IN_TURN = """
import json, sys
from rltrain import cli

for words in json.loads(sys.argv[1]):
    sys.argv = ["rltrain", *words]
    try:
        cli.main()
    except SystemExit as stop:
        print("status", stop.code, flush=True)
"""
HANGS = """
import functools, pathlib, numpy, toys
from rltrain import DirectSampler, DirectSamplerCore
from rltrain.sampler.direct import StepsHook

pathlib.Path("armed").touch()
core = DirectSamplerCore.build([functools.partial(toys.Faulty, "hang")], "processes", env_timeout_seconds=0.5)
with core:
    DirectSampler(core, StepsHook(9)).collect(lambda *_: numpy.zeros(1, int))
"""
HOLDS_A_SIMULATOR = """
import time, toys
from rltrain import DirectSamplerCore

core = DirectSamplerCore.build([toys.WithSimulator], "processes")
print(flush=True)
time.sleep(100)
"""


@pytest.fixture
def python():
    path = os.pathsep.join(map(str, [USER / "not_posix", USER]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONWARNDEFAULTENCODING": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    started = []

    def start(*arguments):
        started.append(subprocess.Popen([sys.executable, *arguments], env=environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def test_a_run_stops_resumes_and_is_reported_and_exported(python, train):
    # Large enough that its checkpoint's arrays are mapped.
    settings = ["env.id=toys:Signalling", "network.hidden=[520,520]", "trainer.total_steps=80"]
    Path("armed").touch()
    commands = [
        ["--help"],
        tiny(["agent.gamma=2", "hydra.run.dir=refused"]),
        tiny([*settings, "trainer.checkpoint_every=20", "hydra.run.dir='résultats'"]),
        ["resume", "résultats", "sampler=processes"],
        ["eval", "résultats", "--episodes", "1"],
        ["report", "résultats"],
        ["export", "résultats", "--output", "policy.pt2"],
    ]
    output = python("-c", IN_TURN, json.dumps(commands)).communicate(timeout=200)[0]
    statuses = [int(line.split()[1]) for line in output.splitlines() if line.startswith("status ")]
    assert statuses == [0, 1, 143, 0, 0, 0, 0], output
    assert field("weights_sha256", ".") == {"résultats": train(*settings, folder="other/run").weights}
    assert {path.name for path in Path().iterdir()} == {"résultats", "policy.pt2", "other"}
    assert (len(list(Path().glob("résultats/*/state-*"))), Path("résultats/report.html").exists()) == (2, True)


@pytest.mark.skipif(usable_cores() < 2, reason="joblib would start no worker")
def test_a_search_runs_in_spawned_workers(python):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "agent.lr=0.1,0.2", "seed=0,1"]
    words = tiny(["env.id=toys:Toy", *search, "hydra/launcher=joblib", "hydra.sweep.dir=sweep"])
    process = python("-m", "rltrain", "-m", *words)
    output = process.communicate(timeout=200)[0]
    assert (process.returncode, list(field("status").values())) == (0, ["finished"] * 2), output
    assert "ConfigStore" not in output


def test_a_hang_is_broken_where_it_is(python):
    output = python("-c", HANGS).communicate(timeout=100)[0]
    assert ("env_timeout_seconds" in output, "time.sleep(600)" in output) == (True, True), output


def test_a_kill_takes_workers_and_their_simulators_along(python):
    process = python("-c", HOLDS_A_SIMULATOR)
    assert process.stdout.readline() == "\n"
    simulators = Path("simulators").read_text().split()
    assert not are_gone(simulators)
    process.kill()
    wait_for(lambda: are_gone(simulators), 10)
