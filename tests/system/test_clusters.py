"""Login nodes, shared file systems and cgroups."""

import errno
import math
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support import composed, field, linux_only

from rltrain.storage.folder import RunFolder
from rltrain.storage.manifest import Job, Manifest
from rltrain.sweeps import launchers
from rltrain.sweeps.worker import Worker
from rltrain.system import resources

pytestmark = linux_only

HOLDS_THE_LOCK = """
import fcntl, os, sys, time
from pathlib import Path
from rltrain.system.files import ProcessLock

def refuse(*_):
    raise OSError(int(sys.argv[1]), "no locks")

if sys.argv[1:]:
    fcntl.lockf = refuse
lock = ProcessLock(Path("run/.lock"))
is_held = lock.try_acquire()
# As a simulator would in native code, with none of Python's hooks.
if __import__("ctypes").PyDLL(None).fork() == 0:
    os.read(0, 1)
    os._exit(0)
print(is_held, flush=True)
time.sleep(100)
"""


def refusing(number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    return refuse


@pytest.mark.parametrize("refusal", [None, errno.ENOSYS, errno.ENOLCK])
def test_a_second_writer_is_refused_until_the_first_is_killed(train, monkeypatch, refusal):
    Path("run").mkdir()
    if refusal:
        monkeypatch.setattr("fcntl.lockf", refusing(refusal))
        Path("run/.lock-the-node-that-failed").write_text("1\nthe-node-that-failed\n")
    command = [sys.executable, "-c", HOLDS_THE_LOCK, *([str(refusal)] if refusal else [])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        try:
            assert first.stdout.readline() == b"True\n"
            assert "Another process is writing" in train(folder="run").err
        finally:
            first.kill()
        first.wait()
        run = train("trainer.total_steps=2 trainer.compile=eager", folder="run")
    assert (run.status, run.err.count("has no locks")) == (0, int(bool(refusal)))
    assert not RunFolder("run").is_in_use()


@pytest.mark.parametrize(
    ("is_refused", "number", "status"),
    [(stat.S_ISDIR, errno.EACCES, 0), (stat.S_ISREG, errno.EINVAL, 0), (stat.S_ISREG, errno.EIO, 1)],
)
def test_only_a_sync_that_loses_data_fails_a_run(train, monkeypatch, is_refused, number, status):
    monkeypatch.setattr(os, "fsync", lambda file: is_refused(os.fstat(file).st_mode) and refusing(number)())
    assert train("trainer.total_steps=2 trainer.compile=eager").status == status


def test_kernels_run_with_nowhere_to_cache_them():
    # Files where the folders would go, since permissions do not stop root.
    Path("__pycache__").touch()
    Path("home").touch()
    Path("mine.py").write_text("from rltrain.replay.compiling import kernel\n@kernel\ndef twice(x): return 2 * x\n")
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    command = [sys.executable, "-c", "import mine; print(mine.twice(21))"]
    assert subprocess.check_output(command, env=environment | {"HOME": str(Path("home").absolute())}) == b"42\n"


CGROUPS = {
    "Slurm, v2": (
        "0::/slurm/job_7/step_0/task_0",
        {"slurm/job_7/memory.max": 5000, "slurm/job_7/step_0/memory.max": "max", "slurm/job_8/memory.max": 1},
    ),
    "Slurm, v1": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/",
        {
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": 9000,
            "memory/slurm/job_7/memory.limit_in_bytes": 5000,
            "memory/other/memory.limit_in_bytes": 1,
            "memory/memory.limit_in_bytes": 2**63 - 4096,
        },
    ),
    "a container, v2": ("0::/", {"memory.max": 5000}),
    "a container, v1": ("4:memory:/docker/not-mounted", {"memory/memory.limit_in_bytes": 5000}),
}


@pytest.fixture
def cgroup(monkeypatch, tmp_path):
    def enter(own, limits):
        for name, content in {"own": own, **limits}.items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(f"{content}\n")
        monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "cgroup/own")
        monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path / "cgroup")

    return enter


@pytest.mark.parametrize("name", CGROUPS)
def test_the_tightest_limit_above_the_process_counts(cgroup, name):
    cgroup(*CGROUPS[name])
    assert resources.memory_limit() == 5000


@pytest.mark.parametrize(
    ("need", "refusal"), [("device=cuda:99", "cuda:99 is not there"), ("buffer.capacity=1e7", "this replay needs")]
)
def test_a_login_node_submits_what_it_could_not_run_itself(sweep, cgroup, monkeypatch, need, refusal):
    cgroup("0::/user", {"user/memory.max": 10**8})
    # A stand-in for the cluster's own command, which notes the call and refuses it.
    Path("sbatch").write_text("#!/bin/sh\ntouch submitted\nexit 1\n")
    Path("srun").touch()
    for command in ("sbatch", "srun"):
        Path(command).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    here = sweep(need, "seed=0,1").err
    assert (refusal in here, "No job was started" in here) == (True, True)
    sweep(need, "seed=0,1 hydra/launcher=submitit_slurm")
    assert Path("submitted").exists()


def test_an_env_that_needs_another_machine_is_left_to_its_jobs(sweep, monkeypatch):
    Path("on_gpu.py").write_text("def make():\n    raise RuntimeError('no GPU here')\n")
    assert "No job was started" in sweep("env.id=on_gpu:make").err
    assert "No job was started" in sweep("env.id=on_gpu:typo hydra/launcher=submitit_local").err
    monkeypatch.setattr(
        launchers._HydraLauncher, "train", lambda _, manifest, jobs: Worker(manifest.folder).train("job")
    )
    assert "Each job will check itself" in sweep("env.id=on_gpu:make hydra/launcher=submitit_local").err
    assert "no GPU here" in field("error")["job"]


def test_a_job_checks_its_own_device():
    job = Job(composed("device=cuda:99").to_dict(), ["rltrain"], name="job")
    Path("sweep").mkdir()
    (manifest := Manifest(Path("sweep").absolute())).jobs["job"] = job
    manifest.save()
    assert math.isnan(Worker(manifest.folder).train("job"))
    assert field("error")["job"].startswith("device: cuda:99 is not there")
