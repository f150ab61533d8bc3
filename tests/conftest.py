"""Three ways to run the command, the quickest first.

`rltrain` runs it in this process, `fork` in a real process that has imported torch already, and `launch` in a fresh
interpreter.
"""

import contextlib
import functools
import gc
import importlib
import itertools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import shortcuts
import torch
from forks import ForkServer
from support import USER, tiny

from rltrain import cli
from rltrain.system.signals import StopRequest

# Idle BLAS threads spin in every process that the tests start.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
torch.set_num_threads(1)
# Configs and compilers make objects by the million, and the default is to collect after every 700.
gc.set_threshold(50_000)
shortcuts.install()
for _library in ("rltrain.run.assembly", "torch._dynamo"):
    importlib.import_module(_library)
# As the command does, this hides the libraries' objects from the collector, whose passes the guards also make.
gc.freeze()


@dataclass
class Result:
    status: int
    out: str
    err: str
    folder: Path | None = None

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def curves(self):
        """The metrics that a stop must not change."""
        return [{tag: line[tag] for tag in line if not tag.startswith(("time/", "replay/"))} for line in self.metrics]

    @property
    def weights(self):
        assert self.status == 0, self.err
        return self.summary["weights_sha256"]


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("RLTRAIN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "compiled"))


@pytest.fixture(autouse=True)
def _unsampled_spaces():
    """A test that samples from a space of the class `Toy` would leave state that a later test's resume finds."""
    yield
    if toys := sys.modules.get("toys"):
        toys.Toy.action_space._np_random = toys.Toy.observation_space._np_random = None


@pytest.fixture
def rltrain(capfd, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rltrain", *map(str, arguments)])
        capfd.readouterr()
        status = 0
        try:
            cli.main()
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capfd.readouterr())

    return run


@pytest.fixture
def train(rltrain, tmp_path):
    """A tiny run. Each string may hold several overrides."""
    serial = itertools.count()

    def run(*overrides, folder=None):
        path = tmp_path / (folder or f"run{next(serial)}")
        words = [word for text in overrides for word in text.split()]
        result = rltrain(*tiny(words), f"hydra.run.dir={path}")
        result.folder = path
        return result

    return run


@pytest.fixture(scope="session")
def _trained_runs():
    return {}


@pytest.fixture
def trained(train, _trained_runs, tmp_path, tmp_path_factory):
    """Like `train`, but the run is made once for all tests, and each gets a copy.

    So it must not depend on a test's own files or patches.
    """
    serial = itertools.count()

    def copy(*overrides, folder=None):
        words = " ".join(overrides).split()
        if (key := tuple(words)) not in _trained_runs:
            run = train(*words, folder=tmp_path_factory.mktemp("trained") / "run")
            assert run.status == 0, run.err
            _trained_runs[key] = run
        run = _trained_runs[key]
        return replace(run, folder=shutil.copytree(run.folder, tmp_path / (folder or f"copy{next(serial)}")))

    return copy


@pytest.fixture
def _in_this_process(monkeypatch):
    """Saves the seconds that a new process for a baseline, or for a cell of a grid, takes to start."""
    for module in ("evaluate", "grid"):
        monkeypatch.setattr(f"rltrain.run.{module}.in_fresh_process", lambda job, _: job())


@pytest.fixture
def _short_c_checks(monkeypatch):
    """For a test that compares an export to C with its policy by itself."""
    for module in ("c_export", "export_checks"):
        monkeypatch.setattr(importlib.import_module(f"rltrain.policy.{module}"), "CHECKED_STEPS", 12)
    monkeypatch.delenv("CC", raising=False)


@pytest.fixture(scope="session")
def _one_table_of_onnx_operators():
    """torch spends most of a second on the same table in each export."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture
def stopping_after(monkeypatch):
    """Asks the run to stop at the n-th of the points where it looks for a signal."""

    @contextlib.contextmanager
    def context(looks):
        counter = itertools.count()

        def is_set(request):
            if next(counter) == looks:
                request.signal = 15
            return request.signal != 0

        with monkeypatch.context() as patch:
            patch.setattr(StopRequest, "is_set", is_set)
            yield

    return context


@pytest.fixture
def launch():
    started = []

    def start(*arguments, **options):
        environment = os.environ | {"PYTHONPATH": str(USER)}
        command = [sys.executable, "-m", "rltrain", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, env=environment, start_new_session=True, **pipes | options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def _fork_server():
    with contextlib.closing(ForkServer()) as server:
        yield server


@pytest.fixture
def fork(_fork_server):
    """Like `launch`, for one command at a time."""
    yield _fork_server.start
    _fork_server.end_command()


@pytest.fixture
def sweep(rltrain):
    """A sweep of tiny runs, into the folder `sweep`."""

    def run(*overrides):
        return rltrain("-m", *tiny([word for text in overrides for word in text.split()]), "hydra.sweep.dir=sweep")

    return run
