import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

LOSS = """
import logging
import torch
from scale import SCALE

class Net(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], SCALE)
        logging.getLogger(__name__).info("built my net")
"""
MINE = "network._target_=research.Net network.hidden=null trainer.compile=eager trainer.total_steps=48"


@pytest.fixture(autouse=True)
def _users_files():
    Path("research.py").write_text(LOSS)
    Path("scale.py").write_text("SCALE = 4\n")
    yield
    forget_them()


def forget_them():
    for name in ("research", "scale"):
        sys.modules.pop(name, None)


def edit():
    Path("scale.py").write_text("SCALE = 2 + 2\n")
    forget_them()


def test_a_run_records_how_it_was_made_and_a_resume_notices_an_edit(train):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in ("init -q", "add scale.py", "commit -qm first"):
        subprocess.run([*git, *words.split()], check=True)
    run = train(MINE, "+tag=x", folder="run")
    assert "built my net" in (run.folder / "train.log").read_text()
    made = run.summary["provenance"]
    assert made["commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert "network._target_=research.Net" in made["command"]
    assert made["files"] == {
        name: hashlib.sha256(Path(name).read_bytes()).hexdigest() for name in ("research.py", "scale.py")
    }
    edit()
    resumed = train(MINE.replace("=48", "=50"), folder="run")
    assert ("scale.py has changed" in resumed.err, resumed.summary["resume_exact"]) == (True, False)
    assert resumed.summary["provenance"]["resumes"][0]["commit"].endswith("-dirty")


def test_old_and_new_code_are_not_pooled(sweep, rltrain):
    sweep(MINE, "seed=0")
    edit()
    assert "scale.py has changed since 1 of the jobs finished" in sweep(MINE, "seed=0,1").err
    report = json.loads(rltrain("report", "sweep", "--json").out)
    assert [(group["n"], "code" in group["params"]) for group in report["groups"]] == [(1, True), (1, True)]
    assert "your own code" in "".join(report["notes"])


def test_a_typed_file_wins_over_a_preset(rltrain):
    Path("configs/network").mkdir(parents=True)
    Path("configs/network/wide.yaml").write_text("hidden: [512]")
    config = yaml.safe_load(rltrain("-cd", "configs", "env=acrobot", "network=wide", "--cfg", "job").out)
    assert (config["network"]["hidden"], config["agent"]["lr"]) == ([512], 2e-3)


def test_no_job_is_dropped_in_silence(sweep):
    assert (
        "1 of the jobs have the same settings as another"
        in sweep("trainer.batch_size=16,16.0 trainer.total_steps=2 trainer.compile=eager").err
    )


def test_deleting_a_key_is_told_to_use_null(rltrain):
    assert "write trainer.stop_at_return=null" in rltrain("~trainer.stop_at_return").err
