"""A run's folder: its lock, config and summary."""

import fcntl
import json
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from rltrain.errors import RltrainError
from rltrain.runs.checkpoints import Checkpoints
from rltrain.runs.files import write_text

_PACKAGES = ("rltrain", "torch", "gymnasium", "numpy", "numba", "hydra-core")


class RunFolder:
    """As a context manager it holds the folder's lock, which the kernel frees however the process ends."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config_file = self.path / "config.yaml"
        self.summary_file = self.path / "summary.json"
        self.log_file = self.path / "train.log"
        self.lock_file = self.path / ".lock"
        self.checkpoints = Checkpoints(self.path)

    def __enter__(self) -> Self:
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = self.lock_file.open("a")
        try:
            # Unlike flock, this lock is not inherited by a simulator that an env forks.
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            self._lock.close()
            raise RltrainError(
                f"Another process is writing to {self.path}. Wait for it, or choose another hydra.run.dir."
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    @classmethod
    def of_run(cls, path: str | Path) -> Self:
        folder = cls(path)
        if not folder.config_file.is_file():
            raise RltrainError(f"{path} is not a run's folder: it has no config.yaml.")
        return folder

    def summary(self) -> dict[str, Any]:
        """Empty if there is none, or none that can be read: a checkpoint holds all that it says."""
        try:
            return dict(json.loads(self.summary_file.read_bytes()))
        except (FileNotFoundError, ValueError):
            return {}

    def write_summary(self, status: str, afresh: bool = False, **fields: Any) -> None:
        """Fields that are not given keep their values, unless the run starts `afresh`."""
        counters = {"env_steps": 0, "updates": 0, "train_seconds": 0.0, "resume_exact": True}
        blank = counters | dict.fromkeys(("eval_return", "best_eval_return", "weights_sha256", "checkpoint_step"))
        if not hasattr(self, "_versions"):
            self._versions = {name: metadata.version(name) for name in _PACKAGES}
        summary = (
            {"status": status} | blank | ({} if afresh else self.summary()) | {"status": status, "error": None} | fields
        )
        write_text(self.summary_file, json.dumps(summary | {"versions": self._versions}, indent=2) + "\n")

    def remove_if_unused(self) -> None:
        """Leaves nothing behind of a run that was refused."""
        if list(self.path.iterdir()) == [self.lock_file]:
            self.lock_file.unlink()
            if self.path.resolve() != Path.cwd():
                self.path.rmdir()
