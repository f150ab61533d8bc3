"""The calls to MLflow and W&B. They run in the tracker's own process, where they may block, raise, and be repeated."""

import contextlib
import hashlib
import importlib
import os
import re
import secrets
import ssl
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from rltrain.system import shell
from rltrain.system.files import write_text

Report: TypeAlias = Callable[[str, str], None]
"""Takes "problem" or "note", and a message for the user."""

# MLflow treats a name as a relative path, which must be in its normal form and valid on Windows.
_MLFLOW_FORBIDS = re.compile(r"[^\w\-. /]|^[./]|[./ ](?=/|$)")
_MLFLOW_LONGEST_NAME, _MLFLOW_LONGEST_VALUE = 250, 6000
# Shorter than the run waits for this process, so that W&B has time to save its data.
_WANDB_FINISH_SECONDS, _PROBE_SECONDS = 20.0, 4.0


class Row(NamedTuple):
    step: int
    scalars: dict[str, float]
    time: float
    """MLflow stores a point that is sent twice only once, provided that its time is the same."""


def mlflow_name(name: str) -> str:
    """Replaces what MLflow would refuse, and then appends a hash of the original, so that two names stay distinct."""
    renamed = _MLFLOW_FORBIDS.sub("_", name)
    return name if name and renamed == name[:_MLFLOW_LONGEST_NAME] else _hashed(renamed, name, _MLFLOW_LONGEST_NAME)


def _mlflow_value(value: Any) -> str:
    text = str(value).encode(errors="backslashreplace").decode().replace("\0", r"\0")
    return text if len(text) <= _MLFLOW_LONGEST_VALUE else _hashed(text, text, _MLFLOW_LONGEST_VALUE)


def _hashed(text: str, original: str, longest: int) -> str:
    suffix = "-" + hashlib.sha256(original.encode(errors="backslashreplace")).hexdigest()[:8]
    return text[: longest - len(suffix)] + suffix


class Mlflow:
    title = "MLflow"

    def __init__(self, run_dir: Path, report: Report, **arguments: Any) -> None:
        # MLflow's own retries take minutes, and may create a run twice.
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow = mlflow = importlib.import_module("mlflow")
        self._uri, self._experiment = arguments["tracking_uri"] or mlflow.get_tracking_uri(), arguments["experiment"]
        self._name, self._id_file = run_dir.name, run_dir / "mlflow.id"
        self._id = self._id_file.read_text("utf-8").strip() if self._id_file.exists() else ""
        self._token, self._last_step = "", 0
        self._tagged: set[str] = set()
        if self._uri.startswith("sqlite:///"):
            _create_sqlite_store(Path(self._uri.removeprefix("sqlite:///").partition("?")[0]).absolute())

    def connect(self, has_ended: Callable[[], bool]) -> int:
        """Opens the tracker's run, and returns the last step that it holds."""
        self._api = self._mlflow.MlflowClient(self._uri)
        if self._id and self._run_exists():
            self._api.update_run(self._id, status="RUNNING")
            history = self._api.get_metric_history(self._id, "train/updates")
            self._last_step = max((point.step for point in history), default=0)
        else:
            self._id = self._create_run()
            write_text(self._id_file, self._id)
        return self._last_step

    def send_settings(self, settings: dict[str, Any]) -> None:
        params = [
            self._mlflow.entities.Param(mlflow_name(key), _mlflow_value(value)) for key, value in settings.items()
        ]
        # A parameter cannot be changed once it is logged.
        logged = self._api.get_run(self._id).data.params
        self._api.log_batch(self._id, params=[param for param in params if param.key not in logged])

    def send_rows(self, rows: list[Row]) -> None:
        metric, run_tag = self._mlflow.entities.Metric, self._mlflow.entities.RunTag
        # After a kill, steps since the checkpoint come again, and MLflow cannot forget the first.
        points = [(row, tag) for row in rows if row.step > self._last_step for tag in row.scalars]
        metrics = [metric(mlflow_name(tag), row.scalars[tag], int(1000 * row.time), row.step) for row, tag in points]
        renamed = {tag for _, tag in points if mlflow_name(tag) != tag} - self._tagged
        self._api.log_batch(self._id, metrics, tags=[run_tag(mlflow_name(tag), _mlflow_value(tag)) for tag in renamed])
        self._tagged |= renamed

    def finish(self, status: str) -> None:
        self._api.set_terminated(self._id, {"finished": "FINISHED", "failed": "FAILED"}.get(status, "KILLED"))

    def _run_exists(self) -> bool:
        """It may have been deleted, or be in another store. A failure to answer says neither, and is raised."""
        try:
            return bool(self._api.get_run(self._id).info.lifecycle_stage == "active")
        except self._mlflow.exceptions.MlflowException as error:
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
    from mlflow import MlflowClient

    if file.exists() or file.name == ":memory:":
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent, ignore_cleanup_errors=True) as folder:
        built = Path(folder, file.name)
        MlflowClient(f"sqlite:///{built}").search_experiments()
        # The first job's store wins, since a link replaces nothing.
        with contextlib.suppress(OSError):
            os.link(built, file)
        # Some file systems have no links.
        if not file.exists():
            built.rename(file)


class Wandb:
    """Once its run is open, W&B itself keeps on disk what the server has not taken, and tries again."""

    title = "W&B"

    def __init__(self, run_dir: Path, report: Report, **arguments: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = importlib.import_module("wandb")
        self._report, self._arguments = report, arguments | {"name": run_dir.name, "dir": run_dir}
        self._id_file = run_dir / "wandb.id"
        self._is_new = not self._id_file.exists()
        self._id = secrets.token_hex(8) if self._is_new else self._id_file.read_text("utf-8").strip()
        self._settings = self._wandb.Settings(
            console="off", finish_timeout=_WANDB_FINISH_SECONDS, finish_timeout_raises=True, x_stats_pid=os.getppid()
        )

    def connect(self, has_ended: Callable[[], bool]) -> int | None:
        """Opens the tracker's run. Returns the last step that it holds, which is known only for a new one."""
        wandb = self._wandb
        try:
            defaults = wandb.setup().settings
            if (self._arguments["mode"] or defaults.mode) == "online":
                _probe(defaults.base_url)
            self._open(self._arguments)
        except Exception as error:
            # A failed `init` leaves the run's id in use.
            wandb.teardown()
            # With no valid login it would never succeed.
            if not (has_ended() or isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError)):
                raise
            self._open(self._arguments | {"mode": "offline"})
            self._report_unsent(f"W&B logs offline, after this error: {str(error).splitlines()[0].rstrip('.')}")
        write_text(self._id_file, self._id)
        if self._run.url:
            self._report("note", f"W&B: {self._run.url}")
        return 0 if self._is_new else None

    def send_settings(self, settings: dict[str, Any]) -> None:
        self._run.config.update(settings, allow_val_change=True)

    def send_rows(self, rows: list[Row]) -> None:
        for row in rows:
            self._run.log(row.scalars | {"env_steps": row.step})

    def finish(self, status: str) -> None:
        self._run.summary["status"] = status
        try:
            self._run.finish(exit_code={"finished": 0, "failed": 1}.get(status, 255))
        except Exception:
            self._report_unsent("W&B's server did not take all of this run")
        self._wandb.teardown()

    def _open(self, arguments: dict[str, Any]) -> None:
        self._run = self._wandb.init(id=self._id, resume="allow", settings=self._settings, **arguments)
        self._folder = Path(self._run.dir).parent
        # W&B's own step may never go back, and ours does after a kill.
        self._run.define_metric("*", step_metric="env_steps")

    def _report_unsent(self, problem: str) -> None:
        self._report("problem", f"{problem}. To upload it: wandb sync {shell.join([str(self._folder)])}")


def _probe(url: str) -> None:
    """Raises if the server is down or silent, which `wandb.init` would take minutes to conclude."""
    try:
        urllib.request.urlopen(url, timeout=_PROBE_SECONDS).close()
    except urllib.error.HTTPError as error:
        if error.code in (502, 503, 504):
            raise
    except urllib.error.URLError as error:
        # W&B may trust certificates that Python does not.
        if not isinstance(error.reason, ssl.SSLError):
            raise


Client: TypeAlias = Mlflow | Wandb
CLIENTS: dict[str, type[Client]] = {"mlflow": Mlflow, "wandb": Wandb}
