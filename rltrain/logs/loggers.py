"""Where scalars go. A logger needs only `log`; its other methods are optional."""

import contextlib
import json
import struct
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from rltrain.system.files import replacing, sync


class Logger(Protocol):
    def log(self, step: int, scalars: dict[str, float]) -> None: ...


class NoLogger:
    def log(self, step: int, scalars: dict[str, float]) -> None:
        pass


class JsonLinesLogger:
    """`metrics.jsonl`, which every run writes. It first drops what was logged from `start_step` on."""

    def __init__(self, run_dir: Path, start_step: int) -> None:
        path = run_dir / "metrics.jsonl"
        kept = [line for line, row in read_curves(path) if row["step"] < start_step]
        with replacing(path) as file:
            file.writelines(line + b"\n" for line in kept)
        self._file = path.open("ab", buffering=0)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._file.write(json.dumps({"step": step} | scalars).encode() + b"\n")

    def sync(self) -> None:
        sync(self._file)

    def close(self) -> None:
        self._file.close()


def read_curves(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Each line of a `metrics.jsonl` with its scalars, less those that a kill has cut short."""
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, TypeError):
            if "step" in (row := json.loads(line)):
                yield line, row


class TensorBoardLogger:
    """Writes events itself: torch's writer takes a second to import, and buffers what a kill then loses."""

    def __init__(self, run_dir: Path, start_step: int) -> None:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        # TensorBoard reads files in the order of their names, which a serial number keeps where clocks differ.
        serials = [path.suffix[1:] for path in run_dir.glob("events.out.tfevents.rltrain.*")]
        serial = 1 + max((int(serial) for serial in serials if serial.isdigit()), default=0)
        self._writer = RecordWriter((run_dir / f"events.out.tfevents.rltrain.{serial:06d}").open("wb"))
        self._write(0, file_version="brain.Event:2")
        # This makes TensorBoard forget steps from here on. It ignores the first such mark, so every file has one.
        self._write(start_step, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def log(self, step: int, scalars: dict[str, float]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._write(step, summary=self._summary(value=values))

    def log_text(self, step: int, tag: str, text: str) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        # Indented, so that Markdown shows it as it is.
        self._write(step, summary=text_pb(tag, textwrap.indent(text, "    ")))

    def log_gif(self, step: int, tag: str, gif: bytes) -> None:
        width, height = struct.unpack_from("<HH", gif, 6)
        image = {"width": width, "height": height, "colorspace": 3, "encoded_image_string": gif}
        self._write(step, summary=self._summary(value=[{"tag": tag, "image": image}]))

    def log_settings(self, settings: dict[str, Any]) -> None:
        """One row of the HParams tab. With no experiment declared, TensorBoard takes its metrics from the curves."""
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        plain = {key: v if isinstance(v, int | float | str) else json.dumps(v) for key, v in settings.items()}
        # With no id, the row is named after the run's folder.
        self._write(0, summary=hparams_pb(plain, trial_id=""))

    def close(self) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), step=step, **content).SerializeToString())
        self._writer.flush()
