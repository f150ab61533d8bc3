"""A real MLflow server on loopback, which the tests make fail."""

import json
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from pathlib import Path
from unittest import mock

import pytest
from support import wait_for

from rltrain.logs import tracker_process, trackers
from rltrain.logs.tracker_process import Delivery


class Server:
    """`fault` is None, "503", "hang", or the end of a path whose next answer is lost after the work is done."""

    def __init__(self, folder):
        from mlflow import MlflowClient
        from mlflow.server import app, handlers
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            def log(self, *_):
                pass

        uri = f"sqlite:///{folder / 'store.db'}"
        # As a run's first start does with a new file.
        Delivery("mlflow", folder, {"tracking_uri": uri, "experiment": ""}, None)
        handlers._get_tracking_store(uri, folder.as_uri())
        self.app, self.store = app, MlflowClient(uri)
        self.fault, self.refused, self.closed = None, 0, threading.Event()
        self.http = make_server("127.0.0.1", 0, self.answer, threaded=True, request_handler=Quiet)
        self.uri = f"http://127.0.0.1:{self.http.port}"
        threading.Thread(target=self.http.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, request, respond):
        if self.fault == "hang":
            self.closed.wait()
        elif self.fault and request["PATH_INFO"].endswith(self.fault):
            self.fault = None
            self.app(request, lambda *_: None)
        elif self.fault != "503":
            return self.app(request, respond)
        self.refused += 1
        respond("503 Service Unavailable", [])
        return []

    def runs(self, experiment):
        return self.store.search_runs([self.store.get_experiment_by_name(experiment).experiment_id])

    def steps(self, run):
        return sorted(point.step for point in self.store.get_metric_history(run.info.run_id, "train/updates"))


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    with mock.patch.dict(os.environ, MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_HTTP_REQUEST_MAX_RETRIES="0"):
        server = Server(tmp_path_factory.mktemp("mlflow"))
        yield server
        server.closed.set()
        server.http.shutdown()


@pytest.fixture
def server(_server, monkeypatch):
    monkeypatch.setattr(tracker_process, "_PAUSE_SECONDS", 0.005)
    _server.fault, _server.refused = None, 0
    return _server


class Start:
    """One start of the run in `folder`, with the tracker's process as a thread. The experiment has the folder's name."""

    def __init__(self, server, folder):
        self.folder, (self.connection, self.theirs) = folder, Pipe()
        delivery = Delivery("mlflow", folder, {"tracking_uri": server.uri, "experiment": folder.name}, self.theirs)
        self.thread = threading.Thread(target=delivery.run, daemon=True)
        self.thread.start()

    def send(self, *message):
        self.connection.send(json.dumps(message))

    def log(self, *steps, **scalars):
        for step in steps:
            row = scalars | {"train/updates": step}
            with (self.folder / "metrics.jsonl").open("a") as file:
                print(json.dumps({"step": step} | row), file=file)
            self.send("rows", (step, row, step))

    def end(self, status="finished"):
        """Whether the tracker has all of the run. `reports` then has the kinds of what the user was told."""
        self.send("status", status)
        self.thread.join(60)
        said = list(iter(lambda: self.connection.poll() and self.connection.recv(), False))
        self.reports = [kind for kind, text in said if text]
        return ("complete", "") in said


def test_an_outage_costs_one_warning_and_no_point(server, tmp_path):
    start = Start(server, tmp_path)
    start.log(1, 2)
    wait_for(lambda: (tmp_path / "mlflow.id").exists() and server.steps(*server.runs(tmp_path.name)) == [1, 2])
    server.fault = "503"
    start.log(*range(3, 50))
    wait_for(lambda: server.refused > 5)
    server.fault = None
    assert (start.end(), start.reports) == (True, ["problem", "note"])
    (run,) = server.runs(tmp_path.name)
    assert (run.info.status, server.steps(run)) == ("FINISHED", list(range(1, 50)))


def test_a_resume_outlasts_503s_and_sends_what_the_last_start_could_not(server, tmp_path):
    first = Start(server, tmp_path)
    first.log(1)
    assert first.end("interrupted")
    server.fault = "503"
    second = Start(server, tmp_path)
    second.log(2, 3)
    assert not second.end("interrupted")
    third = Start(server, tmp_path)
    third.log(4)
    wait_for(lambda: server.refused > 8)
    server.fault = None
    assert third.end()
    (run,) = server.runs(tmp_path.name)
    assert (run.info.status, server.steps(run)) == ("FINISHED", [1, 2, 3, 4])


@pytest.mark.parametrize("call", ["experiments/create", "runs/create", "runs/log-batch"])
def test_a_call_whose_answer_is_lost_counts_once(call, server, tmp_path):
    server.fault = call
    start = Start(server, tmp_path)
    start.log(1, 2)
    assert (start.end(), start.reports, server.refused) == (True, [], 1)
    (run,) = server.runs(tmp_path.name)
    assert server.steps(run) == [1, 2]


def test_a_run_that_the_store_lacks_begins_anew_with_its_whole_curve(server, tmp_path):
    Path("mlflow.id").write_text("0" * 32)
    Path("metrics.jsonl").write_text('{"step": 1, "train/updates": 1}\n')
    start = Start(server, tmp_path)
    start.log(2)
    assert start.end("failed")
    (run,) = server.runs(tmp_path.name)
    assert (run.info.status, server.steps(run)) == ("FAILED", [1, 2])


def test_odd_names_and_long_values_arrive_and_stay_apart(server, tmp_path):
    keys = ["cost $", "cost €", "cost _", "flow in m3/", "flow in m3", "a//b", "../a", "k" * 300, "k" * 301]
    start = Start(server, tmp_path)
    start.send("settings", {key: "v" * 7000 + key for key in keys} | {"nul": "\0\ud800"})
    start.log(1, **{key: index for index, key in enumerate(keys)})
    assert (start.end(), start.reports) == (True, [])
    data = server.runs(tmp_path.name)[0].data
    by_original = {data.tags.get(name, name): value for name, value in data.metrics.items()}
    assert by_original == {key: index for index, key in enumerate(keys)} | {"train/updates": 1}
    assert len(set(data.params.values())) == len(keys) + 1


def test_any_name_becomes_one_that_mlflow_takes_and_is_the_same_at_each_start(server):
    from mlflow.utils.validation import _validate_metric_name

    from rltrain.logs.mlflow_client import mlflow_name

    rng = random.Random(0)
    names = {"".join(rng.choices("a_./ $€:\n\\é", k=rng.randrange(7))) for _ in range(3000)}
    for name in names:
        _validate_metric_name(mlflow_name(name))
    assert len(set(map(mlflow_name, names))) == len(names)
    assert [mlflow_name(name) for name in ("info/m3 in.h", "info/cost $")] == ["info/m3 in.h", "info/cost _-45e0724e"]


def test_a_server_that_hangs_delays_neither_a_save_nor_the_exit_for_good(server, train, monkeypatch):
    monkeypatch.setattr(trackers, "_SERVER_SECONDS", 0.2)
    server.fault = "hang"
    Path("armed").touch()
    run = train(f"env.id=toys:Signalling trainer.compile=eager logger=mlflow logger.tracking_uri={server.uri}")
    assert (run.status, run.summary["status"]) == (128 + signal.SIGTERM, "interrupted")
    assert run.err.count("Warning: MLflow") == 1


def test_a_password_in_the_address_reaches_neither_the_store_nor_a_message(server, train, monkeypatch):
    uri = server.uri.replace("//", "//me:hunter2@")
    server.fault = "503"
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: wait_for(lambda: server.refused >= 2) and setattr(server, "fault", None))
        # Otherwise the tracker's process would inherit the setting that it has to make itself.
        monkeypatch.delenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES")
        run = train(f"logger=mlflow logger.tracking_uri={uri} logger.experiment=password trainer.compile=eager")
    (tracked,) = server.runs("password")
    assert (run.status, tracked.data.params["agent.lr"], server.steps(tracked)[-1]) == (0, "0.0005", 240)
    assert "503" in run.err
    assert "hunter2" not in f"{tracked}{run.out}{run.err}{(run.folder / 'train.log').read_text()}"


def test_of_two_jobs_that_create_one_sqlite_file_at_once_the_first_to_finish_wins(server, tmp_path, monkeypatch):
    store, jobs = tmp_path / "new.db", iter(["slow", "quick"])

    def start():
        Delivery("mlflow", tmp_path, {"tracking_uri": f"sqlite:///{store}", "experiment": ""}, None)

    def create(uri):
        """The second job starts while the first has half written its store."""
        (file := Path(uri.removeprefix("sqlite:///"))).write_text("half")
        assert not store.exists()
        if (job := next(jobs)) == "slow":
            start()
        file.write_text(job)
        return mock.Mock()

    monkeypatch.setattr("mlflow.MlflowClient", create)
    start()
    assert store.read_text() == "quick"
