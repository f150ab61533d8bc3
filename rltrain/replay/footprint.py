"""Refuses a replay that cannot fit, before hours of training fill it."""

from rltrain.replay.kernels import STEP
from rltrain.specs.spaces import Space, space_bytes
from rltrain.system.resources import memory_limit
from rltrain.utils.errors import SettingError

_TREE_BYTES = 10


def bytes_per_row(observation_space: Space, action_space: Space, frame_stack: int, mask_size: int = 0) -> int:
    return (
        space_bytes(observation_space) // frame_stack
        + space_bytes(action_space)
        + mask_size // 8
        + STEP.itemsize
        + _TREE_BYTES
    )


def check_fits(observation_space: Space, action_space: Space, rows: int, frame_stack: int, mask_size: int = 0) -> None:
    row_bytes, limit = bytes_per_row(observation_space, action_space, frame_stack, mask_size), memory_limit()
    if rows * row_bytes > limit:
        raise SettingError(
            "capacity",
            f"this replay needs {rows * row_bytes / 1e9:,.1f} GB of memory, and the machine has {limit / 1e9:.1f} GB. "
            f"Lower it to {float(f'{0.7 * limit / row_bytes:.1g}'):.0f} or less.",
        )
    if rows > 2**30:
        raise SettingError("capacity", f"must be below {2**30:,}, since frames are linked by 32-bit addresses.")
