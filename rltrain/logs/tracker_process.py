"""The process that feeds an experiment tracker. It keeps what the tracker has not taken, and tries again."""

import contextlib
import json
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rltrain.logs.tracker_clients import CLIENTS, Client, Report, Row
from rltrain.system.processes import inherited
from rltrain.system.signals import stop_signals

_ROWS_PER_CALL = 20
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 10.0
# A single failure may be a dropped connection, which is worth no warning.
_FAILURES_TO_WARN = 2
_TRIES_AFTER_THE_END = 4


class Delivery:
    """One thread calls `receive`, and another `run`."""

    def __init__(self, client: Client, run_dir: Path, report: Report) -> None:
        self._client, self._curves, self._report = client, run_dir / "metrics.jsonl", report
        self._rows: deque[Row] = deque()
        self._settings: deque[dict[str, Any]] = deque()
        self._status = ""
        self._has_news, self._has_ended = threading.Event(), threading.Event()
        self._is_connected = False
        self._missing_after: int | None = None

    def receive(self, kind: str, content: Any) -> None:
        if kind == "scalars":
            step, scalars = content
            self._rows.append(Row(step, scalars, time.time()))
        elif kind == "settings":
            self._settings.append(content)
        else:
            self._status = content
            self._has_ended.set()
        self._has_news.set()

    def run(self) -> bool:
        """Returns once the run has ended, and says whether the tracker has all of it."""
        failures, tries_left = 0, _TRIES_AFTER_THE_END
        while tries_left:
            self._has_news.clear()
            is_last = self._has_ended.is_set()
            try:
                self._send_backlog(is_last)
            except Exception as error:
                failures += 1
                if failures == _FAILURES_TO_WARN:
                    self._report("problem", f"{self._client.title} failed, and will be tried again: {_brief(error)}")
                tries_left -= is_last
                time.sleep(_PAUSE_SECONDS if tries_left else 0)
                self._has_ended.wait(min((failures - 1) * _PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS))
                continue
            if failures >= _FAILURES_TO_WARN:
                self._report("note", f"{self._client.title} has caught up.")
            if is_last:
                return True
            failures = 0
            self._has_news.wait()
        return False

    def _send_backlog(self, is_last: bool) -> None:
        if not self._is_connected:
            self._missing_after = self._client.connect(self._has_ended.is_set)
            self._is_connected = True
        while self._settings:
            self._client.send_settings(self._settings[0])
            self._settings.popleft()
        if self._rows and self._missing_after is not None:
            # What an earlier start of this run logged, and could not send.
            missing = range(self._missing_after + 1, self._rows[0].step)
            self._rows.extendleft(reversed([row for row in _read_rows(self._curves) if row.step in missing]))
            self._missing_after = None
        while count := min(len(self._rows), _ROWS_PER_CALL):
            self._client.send_rows([self._rows[index] for index in range(count)])
            for _ in range(count):
                self._rows.popleft()
        if is_last:
            self._client.finish(self._status)


def _read_rows(curves: Path) -> Iterator[Row]:
    # The last line may be half written.
    with contextlib.suppress(OSError, ValueError), curves.open("rb") as lines:
        for scalars in map(json.loads, lines):
            yield Row(scalars.pop("step"), scalars, time.time())


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _relay(receive: Callable[[], str], delivery: Delivery) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            delivery.receive(*json.loads(receive()))


def main() -> None:
    # A scheduler signals every process of a job, and this one must still send the status.
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
    # The clients print each retry, with the server's full address.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    connection, _ = inherited()

    def report(kind: str, text: str) -> None:
        connection.send((kind, text))

    name, folder, arguments = json.loads(connection.recv())
    try:
        client = CLIENTS[name](Path(folder), report, **arguments)
    except Exception as error:
        report("problem", f"{CLIENTS[name].title} is off for this run: {_brief(error)}")
        return
    report("loaded", "")
    delivery = Delivery(client, Path(folder), report)
    threading.Thread(target=_relay, args=(connection.recv, delivery), daemon=True).start()
    if delivery.run():
        report("complete", "")


if __name__ == "__main__":
    main()
