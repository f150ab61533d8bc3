"""W&B's real client, offline and against a stand-in on loopback. MLflow has `test_mlflow_server.py`."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import Pipe
from pathlib import Path
from unittest import mock

import pytest

from rltrain import NoLogger
from rltrain.logs.tracker_process import Delivery


@pytest.fixture
def stand_in(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), WandbStandIn)
    server.is_up = False
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    variables = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": "a" * 40}
    with mock.patch.dict(os.environ, variables, HOME=str(tmp_path), WANDB_ERROR_REPORTING="false"):
        yield server
    server.shutdown()


def test_several_loggers_get_the_config_the_status_and_one_run_across_a_resume(train, stand_in):
    words = "logger=[tensorboard,wandb] logger.wandb.mode=offline env.id=toys:Signalling trainer.total_steps=40"
    Path("armed").touch()
    assert train(words, "trainer.compile=eager", folder="run").status == 143
    assert "Resuming from step 2." in train(words, "trainer.compile=eager", folder="run").out
    files = sorted(Path("run/wandb").glob("offline-run-*/run-*.wandb"))
    assert {file.name for file in files} == {f"run-{Path('run/wandb.id').read_text()}.wandb"}
    logged = b"".join(file.read_bytes() for file in files)
    for text in ("agent.lr", "eval/return", json.dumps("interrupted"), json.dumps("finished")):
        assert text.encode() in logged
    # Neither the command line nor a logger's arguments, which may hold a password.
    assert not any(b"logger.wandb" in file.read_bytes() for file in Path("run/wandb").rglob("*") if file.is_file())
    assert len(list(Path("run").glob("events.out.*"))) == 2


def test_a_logger_is_told_of_a_failure(train, monkeypatch):
    statuses = []
    monkeypatch.setattr(NoLogger, "log_status", statuses.append, raising=False)
    train("logger=none agent.lr=1e30 trainer.compile=eager")
    assert statuses == ["failed"]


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
def test_wandb_keeps_on_disk_what_its_server_does_not_take(is_up_at_first, stand_in, tmp_path, monkeypatch):
    stand_in.is_up, (ours, theirs) = is_up_at_first, Pipe()
    monkeypatch.setattr("rltrain.logs.wandb_client._FINISH_SECONDS", 0.5)
    ours.send(json.dumps(["rows", (1, {"info/cost $": 1.0, "info/cost €": 2.0}, 0)]))
    ours.send(json.dumps(["status", "finished"]))
    Delivery("wandb", tmp_path, {"project": "p", "mode": "online"}, theirs).run()
    reports = dict(iter(lambda: ours.poll() and ours.recv(), False))
    assert "complete" in reports
    (kept,) = Path(reports["problem"].partition("wandb sync ")[2].strip("'\"")).glob("*.wandb")
    assert all(tag.encode() in kept.read_bytes() for tag in ("cost $", "cost €"))
