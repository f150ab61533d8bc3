"""The calls to MLflow. Only the tracker's own process imports this, and there they may block, raise, and be repeated."""

import contextlib
import hashlib
import os
import re
import secrets
import tempfile
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag

# MLflow treats a name as a relative path, which must be in its normal form and valid on Windows.
_FORBIDDEN = re.compile(r"[^\w\-. /]|^[./]|[./ ](?=/|$)")
_LONGEST_NAME, _LONGEST_VALUE = 250, 6000


def mlflow_name(name: str) -> str:
    """Replaces what MLflow would refuse, and then appends a hash of the original, so that two names stay distinct."""
    renamed = _FORBIDDEN.sub("_", name)
    return name if name and renamed == name[:_LONGEST_NAME] else _hashed(renamed, name, _LONGEST_NAME)


def _mlflow_value(value: Any) -> str:
    text = str(value).encode(errors="backslashreplace").decode().replace("\0", r"\0")
    return text if len(text) <= _LONGEST_VALUE else _hashed(text, text, _LONGEST_VALUE)


def _hashed(text: str, original: str, longest: int) -> str:
    suffix = "-" + hashlib.sha256(original.encode(errors="backslashreplace")).hexdigest()[:8]
    return text[: longest - len(suffix)] + suffix


class Client:
    def __init__(self, run_dir: Path, run_id: str, _report: object, tracking_uri: str | None, experiment: str) -> None:
        self._uri, self._experiment = tracking_uri or mlflow.get_tracking_uri(), experiment
        self._name, self.run_id, self._token, self._last_step = run_dir.name, run_id, "", 0
        if self._uri.startswith("sqlite:///"):
            _create_sqlite_store(Path(self._uri.removeprefix("sqlite:///").partition("?")[0]).absolute())

    def connect(self, has_ended: bool) -> int:
        """Opens the tracker's run, and returns the last step that it holds."""
        self._api = mlflow.MlflowClient(self._uri)
        if self.run_id and self._run_exists():
            self._api.update_run(self.run_id, status="RUNNING")
            history = self._api.get_metric_history(self.run_id, "train/updates")
            self._last_step = max((point.step for point in history), default=0)
        else:
            self.run_id = self._create_run()
        return self._last_step

    def send_settings(self, settings: dict[str, Any]) -> None:
        params = [Param(mlflow_name(key), _mlflow_value(value)) for key, value in settings.items()]
        # A parameter cannot be changed once it is logged.
        logged = self._api.get_run(self.run_id).data.params
        self._api.log_batch(self.run_id, params=[param for param in params if param.key not in logged])

    def send_rows(self, rows: list[Any]) -> None:
        # After a kill, the steps since the checkpoint are logged again. MLflow cannot replace points, so they are skipped.
        points = [
            (step, time, *pair) for step, scalars, time in rows if step > self._last_step for pair in scalars.items()
        ]
        # A point that is sent twice with the same time is stored once.
        metrics = [Metric(mlflow_name(tag), value, int(1000 * time), step) for step, time, tag, value in points]
        renamed = {tag for _, _, tag, _ in points if mlflow_name(tag) != tag}
        self._api.log_batch(
            self.run_id, metrics, tags=[RunTag(mlflow_name(tag), _mlflow_value(tag)) for tag in renamed]
        )

    def finish(self, status: str) -> None:
        self._api.set_terminated(self.run_id, {"finished": "FINISHED", "failed": "FAILED"}.get(status, "KILLED"))

    def _run_exists(self) -> bool:
        """It may have been deleted, or be in another store. A failure to answer says neither, and is raised."""
        try:
            return bool(self._api.get_run(self.run_id).info.lifecycle_stage == "active")
        except mlflow.exceptions.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _create_run(self) -> str:
        found = self._api.get_experiment_by_name(self._experiment)
        # If another job of a sweep creates it first, this raises, and the next try finds it.
        experiment = found.experiment_id if found else self._api.create_experiment(self._experiment)
        # An earlier try may have created the run, and lost the answer.
        runs = self._token and self._api.search_runs([experiment], f"tags.rltrain_token = '{self._token}'")
        self._token = self._token or secrets.token_hex(8)
        tags = {"rltrain_token": self._token}
        return str((runs[0] if runs else self._api.create_run(experiment, tags=tags, run_name=self._name)).info.run_id)


def _create_sqlite_store(file: Path) -> None:
    """Builds a new store in a temporary folder, since MLflow leaves a broken one if two jobs create it at once, or one is killed."""
    if file.exists() or file.name == ":memory:":
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent, ignore_cleanup_errors=True) as folder:
        built = Path(folder, file.name)
        mlflow.MlflowClient(f"sqlite:///{built}").search_experiments()
        # The first job's store wins, since a link replaces nothing.
        with contextlib.suppress(OSError):
            os.link(built, file)
        # Some file systems have no links.
        if not file.exists():
            built.rename(file)
