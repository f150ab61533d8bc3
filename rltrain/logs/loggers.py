"""Where scalars go. A logger needs only `log`; its other methods are optional."""

import contextlib
import json
import struct
import textwrap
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
        from rltrain.logs import events

        # TensorBoard reads files in the order of their names, which a serial number keeps where clocks differ.
        serials = [path.suffix[1:] for path in run_dir.glob("events.out.tfevents.rltrain.*")]
        serial = 1 + max((int(serial) for serial in serials if serial.isdigit()), default=0)
        self._file = events.EventFile(run_dir / f"events.out.tfevents.rltrain.{serial:06d}")
        # This makes TensorBoard forget steps from here on. It ignores the first such mark, so every file has one.
        self._file.write(start_step, session_log={"status": "START"})

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._write(step, *({"tag": tag, "simple_value": value} for tag, value in scalars.items()))

    def log_text(self, step: int, tag: str, text: str) -> None:
        from rltrain.logs.events import text_value

        # Indented, so that Markdown shows it as it is.
        self._write(step, text_value(tag, textwrap.indent(text, "    ")))

    def log_gif(self, step: int, tag: str, gif: bytes) -> None:
        width, height = struct.unpack_from("<HH", gif, 6)
        image = {"width": width, "height": height, "colorspace": 3, "encoded_image_string": gif}
        self._write(step, {"tag": tag, "image": image})

    def log_settings(self, settings: dict[str, Any]) -> None:
        """One row of the HParams tab. With no experiment declared, TensorBoard takes its metrics from the curves."""
        from rltrain.logs.events import hparams_value

        plain = {key: v if isinstance(v, int | float | str) else json.dumps(v) for key, v in settings.items()}
        self._write(0, hparams_value(plain))

    def close(self) -> None:
        self._file.close()

    def _write(self, step: int, *values: dict[str, Any]) -> None:
        self._file.write(step, summary={"value": values})
