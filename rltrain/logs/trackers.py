"""Loggers for experiment trackers. Each keeps its run's id in the run's folder, and goes on with it after a resume."""

import contextlib
import re
import secrets
import time
from pathlib import Path
from typing import Any, Literal

from rltrain.system.files import write_text

# MLflow refuses other signs in a name, and longer values.
_MLFLOW_FORBIDS, _MLFLOW_LONGEST = re.compile(r"[^\w\-. /]"), 6000


def _goes_on(run_dir: Path, id_file: Path) -> bool:
    """A folder with no checkpoint starts over, perhaps with other settings."""
    return id_file.exists() and any(run_dir.glob("checkpoints/state-*.npz"))


class MlflowLogger:
    extra = "mlflow"

    def __init__(self, run_dir: Path, tracking_uri: str | None, experiment: str) -> None:
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException

        self._client, file = MlflowClient(tracking_uri), run_dir / "mlflow.id"
        self._id, self._last_step = file.read_text("utf-8").strip() if _goes_on(run_dir, file) else "", 0
        # The run may be in another store than the one that is named now.
        with contextlib.suppress(MlflowException):
            if self._id:
                self._client.update_run(self._id, status="RUNNING")
                history = self._client.get_metric_history(self._id, "train/updates")
                self._last_step = max((point.step for point in history), default=0)
                return
        # Another job of a sweep may be creating it too.
        with contextlib.suppress(MlflowException):
            if self._client.get_experiment_by_name(experiment) is None:
                self._client.create_experiment(experiment)
        found: Any = self._client.get_experiment_by_name(experiment)
        self._id = self._client.create_run(found.experiment_id, run_name=run_dir.name).info.run_id
        write_text(file, self._id)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        from mlflow.entities import Metric

        # After a kill, steps since the checkpoint come again, and MLflow cannot forget the first.
        if step > self._last_step:
            now = int(1000 * time.time())
            self._client.log_batch(
                self._id, [Metric(_MLFLOW_FORBIDS.sub("_", tag), v, now, step) for tag, v in scalars.items()]
            )

    def log_settings(self, settings: dict[str, Any]) -> None:
        from mlflow.entities import Param

        params = [Param(_MLFLOW_FORBIDS.sub("_", key), str(value)[:_MLFLOW_LONGEST]) for key, value in settings.items()]
        # A parameter cannot be changed once it is logged.
        logged = self._client.get_run(self._id).data.params
        self._client.log_batch(self._id, params=[param for param in params if param.key not in logged])

    def log_status(self, status: str) -> None:
        self._client.set_terminated(self._id, {"finished": "FINISHED", "failed": "FAILED"}.get(status, "KILLED"))


class WandbLogger:
    extra = "wandb"

    def __init__(
        self,
        run_dir: Path,
        project: str,
        entity: str | None,
        mode: Literal["online", "offline"] | None,
    ) -> None:
        import wandb

        file = run_dir / "wandb.id"
        if not _goes_on(run_dir, file):
            write_text(file, secrets.token_hex(8))
        # It would otherwise take over the terminal, and a sweep's jobs would share one run.
        settings = wandb.Settings(console="off", quiet=True, reinit="create_new")
        self._run = wandb.init(
            id=file.read_text("utf-8").strip(), resume="allow", name=run_dir.name, dir=run_dir,
            project=project, entity=entity, mode=mode, settings=settings,
        )  # fmt: skip
        # Its own step may never go back, as ours does after a kill.
        self._run.define_metric("*", step_metric="env_steps")

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log(scalars | {"env_steps": step})

    def log_settings(self, settings: dict[str, Any]) -> None:
        self._run.config.update(settings, allow_val_change=True)

    def log_status(self, status: str) -> None:
        self._run.summary["status"] = status
        self._run.finish(exit_code={"finished": 0, "failed": 1}.get(status, 255))
