"""The real clients, with no server but on loopback."""

import contextlib
import json
import os
import sqlite3
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
from islands import Island
from support import USER, tiny

from rltrain.logs import tracker_clients
from rltrain.logs.tracker_process import Delivery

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
        program = PROGRAM.format(user=str(USER), words=tiny([*words, "trainer.compile=eager"]))
        process = island.start(sys.executable, "-c", program, "on-the-command-line")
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
    for secret in (b"store.db", b"on-the-command-line"):
        assert not [file for file in Path("run/wandb").rglob("*") if file.is_file() and secret in file.read_bytes()]
    assert len(list(Path("run").glob("events.out.*"))) == 2


class WandbStandIn(BaseHTTPRequestHandler):
    """Answers enough to open a run, and takes none of its data."""

    def do_GET(self):
        self.answer(404 if self.server.is_up else 503)

    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"]))
        name = (json.loads(request).get("variables") or {}).get("name") if self.path == "/graphql" else None
        run = {"id": "1", "name": name, "project": {"name": "project", "entity": {"name": "team"}}}
        data = {"upsertBucket": {"bucket": run}} if b"upsertBucket" in request else {"viewer": {"entity": "team"}}
        is_upload = self.path != "/graphql" or b"createRunFiles" in request
        self.answer(503 if is_upload else 200, json.dumps({"data": data}).encode())

    def answer(self, status, body=b""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("is_up_at_first", [False, True])
def test_wandb_keeps_on_disk_what_its_server_does_not_take(is_up_at_first, tmp_path, monkeypatch):
    server, reports = ThreadingHTTPServer(("127.0.0.1", 0), WandbStandIn), []
    server.is_up = is_up_at_first
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(tracker_clients, "_WANDB_FINISH_SECONDS", 0.5)
    variables = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": "a" * 40}
    with mock.patch.dict(os.environ, variables, HOME=str(tmp_path), WANDB_ERROR_REPORTING="false"):
        client = tracker_clients.Wandb(tmp_path, lambda *said: reports.append(said), project="p", mode="online")
        delivery = Delivery(client, tmp_path, lambda *said: reports.append(said))
        delivery.receive("scalars", (1, {"info/cost $": 1.0, "info/cost €": 2.0}))
        delivery.receive("status", "finished")
        assert delivery.run(), reports
    server.shutdown()
    (warning,) = [text for kind, text in reports if kind == "problem"]
    (kept,) = Path(warning.partition("wandb sync ")[2].strip("'\"")).glob("*.wandb")
    assert all(tag.encode() in kept.read_bytes() for tag in ("cost $", "cost €"))
