"""What callers hand to a buffer, as checked NumPy arrays."""

from typing import Any

import numpy as np
import torch

from rltrain.utils.trees import Array


def as_column(name: str, values: Any, dtype: Any, count: int) -> Array:
    column: Array = np.ascontiguousarray(values, dtype)
    if column.size != count:
        raise ValueError(f"{name} must have one value for each of the {count} envs, not shape {column.shape}.")
    return column if column.ndim == 1 else column.reshape(-1)


def as_flat(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)
    array: Array = np.asarray(values)
    return array if array.ndim == 1 else array.reshape(-1)


def checked_envs(env_ids: Any, num_envs: int) -> Array:
    envs = as_flat(env_ids)
    valid = not envs.size or (envs.dtype.kind in "iu" and envs.min() >= 0 and envs.max() < num_envs)
    if not valid or len(set(envs.tolist())) != len(envs):
        raise ValueError(f"env_ids must be different whole numbers from 0 to {num_envs - 1}, not {envs}.")
    return envs.astype(np.int64)
