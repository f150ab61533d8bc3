"""The calls to W&B, in the tracker's own process. Once a run is open, W&B itself keeps what its server has not taken."""

import os
import secrets
import ssl
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb

from rltrain.system import shell

# The first is shorter than the run waits for this process, so that W&B has time to save its data.
_FINISH_SECONDS, _PROBE_SECONDS = 20.0, 4.0


class Client:
    def __init__(self, run_dir: Path, run_id: str, report: Callable[[str, str], None], **arguments: Any) -> None:
        self._report, self._is_new, self.run_id = report, not run_id, run_id or secrets.token_hex(8)
        settings = wandb.Settings(
            console="off", finish_timeout=_FINISH_SECONDS, finish_timeout_raises=True, x_stats_pid=os.getppid()
        )
        self._arguments: dict[str, Any] = arguments | {"id": self.run_id, "name": run_dir.name, "dir": run_dir}
        self._arguments["settings"] = settings

    def connect(self, has_ended: bool) -> int | None:
        """Opens the tracker's run. Returns the last step that it holds, which is known only for a new one."""
        try:
            defaults = wandb.setup().settings
            if (self._arguments["mode"] or defaults.mode) == "online":
                _probe(defaults.base_url)
            self._run = wandb.init(resume="allow", **self._arguments)
        except Exception as error:
            # A failed `init` leaves the run's id in use.
            wandb.teardown()
            # With no valid login, another try would never succeed.
            if not (has_ended or isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError)):
                raise
            offline: dict[str, Any] = self._arguments | {"mode": "offline"}
            self._run = wandb.init(resume="allow", **offline)
            cause = (str(error) or type(error).__name__).splitlines()[0].rstrip(".")
            self._report_unsent(f"logs offline, after this error: {cause}", self._run.dir)
        # W&B's own step may never go back, and ours does after a kill.
        self._run.define_metric("*", step_metric="env_steps")
        if self._run.url:
            self._report("note", f"shows this run at {self._run.url}")
        return 0 if self._is_new else None

    def send_settings(self, settings: dict[str, Any]) -> None:
        self._run.config.update(settings, allow_val_change=True)

    def send_rows(self, rows: list[Any]) -> None:
        for step, scalars, _ in rows:
            self._run.log(scalars | {"env_steps": step})

    def finish(self, status: str) -> None:
        self._run.summary["status"], files = status, self._run.dir
        try:
            self._run.finish(exit_code={"finished": 0, "failed": 1}.get(status, 255))
        except Exception:
            self._report_unsent("could not send all of this run", files)
        wandb.teardown()

    def _report_unsent(self, problem: str, files: str) -> None:
        self._report("problem", f"{problem}. To upload it: wandb sync {shell.join([str(Path(files).parent)])}")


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
