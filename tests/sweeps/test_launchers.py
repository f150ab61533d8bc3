"""Hydra's joblib and submitit launchers, on real processes, and the settings of Ray's."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from support import are_gone, field, linux_only, tiny, wait_for

from rltrain.config import CONF
from rltrain.sweeps.launchers import launcher_for
from rltrain.utils.errors import SettingError

FRAGILE = ["env.id=toys:Fragile", "trainer.compile=eager", "hydra.sweep.dir=sweep"]


def held(count):
    wait_for(lambda: len(list(Path().glob("held-*"))) == count)
    return [int(file.name.removeprefix("held-")) for file in Path().glob("held-*")]


def test_joblib_stops_cleanly_and_survives_a_dead_worker(fork, trained):
    Path("hold").touch()
    grid = ["+env.kwargs.way=sound,fine,crash", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    process = fork("-m", *tiny([*FRAGILE, *grid]))
    workers = held(2)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert (process.returncode, "Traceback" in output, output.count("Saving, then stopping")) == (130, False, 1)
    assert field("status") == {"way-fine": "interrupted", "way-sound": "interrupted"}
    wait_for(lambda: are_gone(workers))

    Path("hold").unlink()
    process = fork("resume", "sweep")
    assert "[way-crash] Its process died" in process.communicate(timeout=90)[0]
    assert (process.returncode, list(field("status").values())) == (1, ["failed", "finished", "finished"])
    assert field("weights_sha256")["way-sound"] == trained(*FRAGILE[:2]).weights


def test_a_preempted_job_saves_requeues_and_resumes(fork, trained):
    Path("hold").touch()
    process = fork("-m", *tiny([*FRAGILE, "hydra/launcher=submitit_local"]))
    (job,) = held(1)
    # As Slurm does it.
    os.kill(job, signal.SIGTERM)
    wait_for(lambda: "Resuming" in Path("sweep/job/train.log").read_text())
    Path(f"held-{job}").unlink()
    assert held(1) == [job]
    os.kill(job, signal.SIGUSR2)
    wait_for(lambda: are_gone([job]))
    Path("hold").unlink()
    assert process.wait(90) == 0
    assert Path("sweep/job/train.log").read_text().count("Stopped at step") == 2
    assert field("weights_sha256")["job"] == trained(*FRAGILE[:2]).weights


@linux_only
def test_the_slurm_config_is_one_that_submitit_takes(sweep, monkeypatch):
    # A stand-in for the cluster's own command, which keeps the script and refuses it.
    Path("sbatch").write_text('#!/bin/sh\ncp "$1" script\nexit 1\n')
    Path("srun").touch()
    for command in ("sbatch", "srun"):
        Path(command).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    result = sweep("hydra/launcher=submitit_slurm hydra.launcher.partition=short seed=0,1")
    assert (result.status, "The launcher failed" in result.err) == (1, True)
    wanted = ("--partition=short", "--signal=USR2@120", "--array=0-1", "--time=240")
    assert [option for option in wanted if option not in Path("script").read_text()] == []


def test_the_ray_launchers_settings_are_checked_and_may_come_from_the_environment(monkeypatch):
    """Building it starts no Ray."""

    def build(**changes):
        settings = yaml.safe_load((CONF / "hydra/launcher/ray.yaml").read_text())
        settings |= {"address": "${oc.env:HEAD}"} | changes
        return launcher_for(SimpleNamespace(launcher=settings), None, None)

    monkeypatch.setenv("HEAD", "127.0.0.1:1")
    assert (build().address, build(max_retries=1e1).max_retries) == ("127.0.0.1:1", 10)
    with pytest.raises(SettingError, match=r"hydra\.launcher\.num_cpus: must be"):
        build(num_cpus=-1)
    with pytest.raises(SettingError, match="Did you mean num_cpus"):
        build(num_cpu=1)
