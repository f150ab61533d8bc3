"""Moves a saved replay into a larger ring, for a run that is extended."""

from typing import Any

import numpy as np

from rltrain.utils.trees import Array


def grown(state: dict[str, Any], capacity: int) -> dict[str, Any]:
    """The state of a `ReplayBuffer` of that `capacity`, with the same transitions and priorities.

    Each env's steps are numbered anew from 0, since a ring that is not yet full holds every index below its head.
    """
    layout, frames, heads = state["layout"], state["frames"], np.asarray(state["heads"])
    num_envs, spare_rows = layout["num_envs"], layout["num_envs"] * layout["frame_stack"]
    capacity -= capacity % num_envs
    old_size, size = layout["capacity"] + spare_rows, capacity + spare_rows
    dropped = np.maximum(heads // num_envs + 1 - old_size // num_envs, 0) * num_envs
    heads = heads - dropped
    indices = np.arange(heads.max() + num_envs)
    envs = indices % num_envs
    slots = np.minimum((indices + dropped[envs]) % old_size, len(state["steps"]) - 1)
    # The row at a head holds only the frame that the newest step led to.
    has_step, has_frame = indices < heads[envs], indices <= heads[envs]
    addresses = np.concatenate([np.zeros(old_size, np.int32), size + np.arange(len(frames["pool"][0]), dtype=np.int32)])
    addresses[slots[has_frame]] = indices[has_frame]

    def moved(column: Array) -> Array:
        return np.asarray(column[slots])

    steps = moved(state["steps"])
    steps["index"], steps["next_frame"] = indices, addresses[steps["next_frame"]]
    steps[~has_step] = 0
    in_ring, in_pool = frames["previous"]
    previous = [addresses[moved(in_ring)] * has_frame, addresses[in_pool]] if len(in_ring) else [in_ring, in_pool]
    return state | {
        "layout": layout | {"capacity": capacity},
        "steps": steps,
        "heads": heads,
        "actions": moved(state["actions"]),
        "leaves": moved(state["leaves"]) * has_step,
        "frames": frames | {"ring": list(map(moved, frames["ring"])), "previous": previous},
        "extras": {name: [example, moved(rows)] for name, (example, rows) in state["extras"].items()},
    }
