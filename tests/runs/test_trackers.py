"""The real clients, in a network namespace with no way out."""

import contextlib
import json
import sqlite3
import sys
from pathlib import Path

import pytest
from islands import Island
from support import USER, tiny

PROGRAM = """
import sys
from pathlib import Path
sys.path.append({user!r})
import rltrain

def train(folder, *words):
    try:
        rltrain.train(*{words}, *words, run_dir=folder)
    except (SystemExit, rltrain.RltrainError):
        pass

Path("armed").touch()
train("run", "env.id=toys:Signalling")
train("run", "env.id=toys:Signalling")
train("failing", "env.id=toys:Fragile", "+env.kwargs.way=raise")
"""


def test_several_loggers_get_the_config_the_status_and_one_run_across_a_resume(monkeypatch):
    try:
        island = Island()
    except OSError as error:
        pytest.skip(str(error))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    words = [
        "logger=[tensorboard,mlflow,wandb]",
        "logger.mlflow.tracking_uri=sqlite:///store.db",
        "logger.wandb.mode=offline",
    ]
    with contextlib.closing(island):
        process = island.start(
            sys.executable, "-c", PROGRAM.format(user=str(USER), words=tiny([*words, "trainer.compile=eager"]))
        )
        said = process.communicate(timeout=300)[0]
    assert (process.returncode, "Resuming from step 2." in said) == (0, True), said
    with contextlib.closing(sqlite3.connect("store.db")) as store:
        assert sorted(store.execute("select name, status from runs")) == [("failing", "FAILED"), ("run", "FINISHED")]
        mine = "and run_uuid = (select run_uuid from runs where name = 'run')"
        assert list(store.execute(f"select value from params where key = 'agent.lr' {mine}")) == [("0.0005",)]
        steps = store.execute(f"select step from metrics where key = 'train/updates' {mine} order by step")
        assert [step for (step,) in steps] == list(range(40, 241, 40))
    files = sorted(Path("run/wandb").glob("offline-run-*/run-*.wandb"))
    assert {file.name for file in files} == {f"run-{Path('run/wandb.id').read_text()}.wandb"}
    logged = b"".join(file.read_bytes() for file in files)
    for text in ("agent.lr", "eval/return", json.dumps("interrupted"), json.dumps("finished")):
        assert text.encode() in logged
    assert len(list(Path("run").glob("events.out.*"))) == 2
