"""The process that feeds an experiment tracker. It keeps what the tracker has not taken, and tries again."""

import importlib
import json
import os
import signal
import time
from pathlib import Path
from typing import Any

from rltrain.logs.loggers import read_curves
from rltrain.system.files import write_text
from rltrain.system.processes import Connection, inherited
from rltrain.system.signals import stop_signals

_ROWS_PER_CALL = 20
_PAUSE_SECONDS, _LONGEST_PAUSE = 1.0, 10
# A single failure may be a dropped connection, which is worth no warning.
_FAILURES_TO_WARN = 2
_TRIES_AFTER_THE_END = 4


class Delivery:
    """Takes the run's messages from `connection`, and answers with a kind and a text for the user."""

    def __init__(self, name: str, run_dir: Path, arguments: dict[str, Any], connection: Connection) -> None:
        module = importlib.import_module(f"rltrain.logs.{name}_client")
        self._id_file = run_dir / f"{name}.id"
        run_id = self._id_file.read_text("utf-8").strip() if self._id_file.exists() else ""
        self._client = module.Client(run_dir, run_id, lambda *said: connection.send(said), **arguments)
        self._connection, self._curves = connection, run_dir / "metrics.jsonl"
        self._backlog: dict[str, list[Any]] = {"settings": [], "rows": [], "status": []}
        self._is_connected = False
        self._last_held: int | None = None
        """The last step that the tracker had when it was connected, until the rows since then are in the backlog."""

    def run(self) -> None:
        """Returns once the run has ended, and the tracker has all of it or was given up."""
        failures, tries_left = 0, _TRIES_AFTER_THE_END
        self._connection.send(("loaded", ""))
        while tries_left:
            self._receive(min(failures, _LONGEST_PAUSE) * _PAUSE_SECONDS)
            try:
                self._send_backlog()
            except Exception as error:
                failures, tries_left = failures + 1, tries_left - len(self._backlog["status"])
                if failures == _FAILURES_TO_WARN:
                    self._connection.send(("problem", f"failed, and will be tried again: {_brief(error)}"))
                continue
            if failures >= _FAILURES_TO_WARN:
                self._connection.send(("note", "has caught up."))
            if self._backlog["status"]:
                return self._connection.send(("complete", ""))
            failures = 0
            self._connection.poll(None)

    def _receive(self, seconds: float) -> None:
        """Takes messages for this long, or once the run has ended, pauses only briefly."""
        if self._backlog["status"]:
            time.sleep(_PAUSE_SECONDS)
        until = time.monotonic() + seconds
        while not self._backlog["status"] and self._connection.poll(max(0, until - time.monotonic())):
            kind, content = json.loads(self._connection.recv())
            self._backlog[kind].append(content)

    def _send_backlog(self) -> None:
        settings, rows, status = self._backlog.values()
        if not self._is_connected:
            self._last_held = self._client.connect(has_ended=bool(status))
            write_text(self._id_file, self._client.run_id)
            self._is_connected = True
        while settings:
            self._client.send_settings(settings[0])
            del settings[0]
        if rows and self._last_held is not None:
            # An earlier start of this run may have logged rows that it could not send.
            missing = (row for _, row in read_curves(self._curves) if self._last_held < row["step"] < rows[0][0])
            rows[:0] = [(row.pop("step"), row, time.time()) for row in missing]
            self._last_held = None
        while rows:
            self._client.send_rows(rows[:_ROWS_PER_CALL])
            del rows[:_ROWS_PER_CALL]
        if status:
            self._client.finish(*status)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def main() -> None:
    # A scheduler signals every process of a job, and this one must still send the status.
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
    # The clients print each retry, with the server's full address.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    # MLflow's own retries take minutes, and may create a run twice.
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    quiet = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "30", "MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    os.environ.update(quiet | os.environ)
    connection, _ = inherited()
    name, folder, arguments = json.loads(connection.recv())
    try:
        Delivery(name, Path(folder), arguments, connection).run()
    except Exception as error:
        connection.send(("problem", f"is off for this run: {_brief(error)}"))


if __name__ == "__main__":
    main()
