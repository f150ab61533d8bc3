"""TensorBoard's event files. Its own writer imports a stand-in for TensorFlow, which slows every start."""

import struct
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2
from tensorboard.plugins.hparams import plugin_data_pb2


class EventFile:
    """Nothing is buffered, so a kill loses no event."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self.write(0, file_version="brain.Event:2")

    def write(self, step: int, **content: Any) -> None:
        """`content` has the fields of an `Event`. Each is framed as a TFRecord."""
        event = event_pb2.Event(wall_time=time.time(), step=step, **content).SerializeToString()
        self._file.write(_with_checksum(struct.pack("<Q", len(event))) + _with_checksum(event))
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def text_value(tag: str, text: str) -> dict[str, Any]:
    tensor = {"dtype": "DT_STRING", "tensor_shape": {}, "string_val": [text.encode()]}
    return {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}


def hparams_value(settings: dict[str, bool | float | str]) -> dict[str, Any]:
    """With no group name, the row is named after the run's folder."""
    data = plugin_data_pb2.HParamsPluginData(session_start_info={"start_time_secs": time.time()})
    for name, value in settings.items():
        kind = "bool" if isinstance(value, bool) else "string" if isinstance(value, str) else "number"
        setattr(data.session_start_info.hparams[name], f"{kind}_value", value)
    return {
        "tag": "_hparams_/session_start_info",
        "tensor": {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 0}]}},
        "metadata": {"plugin_data": {"plugin_name": "hparams", "content": data.SerializeToString()}},
    }


def _remainder(byte: int) -> int:
    for _ in range(8):
        byte = byte >> 1 ^ 0x82F63B78 * (byte & 1)
    return byte


_REMAINDERS = list(map(_remainder, range(256)))


def _with_checksum(data: bytes) -> bytes:
    """A TFRecord's checksum is CRC-32C, rotated and offset."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _REMAINDERS[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
