"""The `checkpoints/` folder: the last two full states, and the best policy."""

import copy
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rltrain.storage.archive import DamagedArchiveError, read_archive, write_archive
from rltrain.system.files import remove_unless_open
from rltrain.utils.errors import CheckpointError

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"
        self.best = self.folder / "best.npz"
        self._last_whole: Path | None = None

    def states(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob("state-" + "[0-9]" * 8 + ".npz"))

    def load_latest(self, parts: Sequence[str] | None = None) -> dict[str, Any]:
        """The newest state that is whole."""
        damage = []
        for path in reversed(self.states()):
            try:
                state = read_archive(path, parts)
            except DamagedArchiveError as error:
                damage.append(str(error))
                continue
            if damage:
                log.warning("%s Falling back on the checkpoint before it, %s.", " ".join(damage), path.name)
            self._last_whole = path
            return state
        if damage:
            raise CheckpointError(f"{' '.join(damage)} No whole checkpoint is left to fall back on.")
        raise CheckpointError(f"There is no checkpoint in {self.folder}.")

    def save_state(self, state: dict[str, Any]) -> None:
        older = self.states()
        serial = int(older[-1].stem.removeprefix("state-")) + 1 if older else 1
        path = self.folder / f"state-{serial:08d}.npz"
        self._write(path, state)
        for stale in older:
            if stale != self._last_whole:
                remove_unless_open(stale)
        self._last_whole = path

    def save_best(self, policy: dict[str, Any]) -> None:
        self._write(self.best, {"policy": policy})

    def set_best_aside(self) -> Path:
        names = (self.folder / f"best-earlier-{serial}.npz" for serial in itertools.count(1))
        return self.best.rename(next(name for name in names if not name.exists()))

    def best_policy(self) -> dict[str, Any] | None:
        """`best.npz` is written as soon as it is earned, so it may be newer than the last full state."""
        if not self.best.exists():
            return None
        try:
            # Large arrays are maps of the file, which on Windows would keep it from being replaced.
            return copy.deepcopy(dict(read_archive(self.best)["policy"]))
        except DamagedArchiveError as error:
            log.warning("%s The next evaluation will replace it.", error)
            return None

    def _write(self, path: Path, parts: dict[str, Any]) -> None:
        try:
            self.folder.mkdir(exist_ok=True)
            write_archive(path, parts)
        except OSError as error:
            kept = f"{self._last_whole.name} is still whole" if self._last_whole else "There is no earlier one"
            raise CheckpointError(
                f"The checkpoint {path} could not be written: {error.strerror}. {kept}. Make room, then resume."
            ) from error
