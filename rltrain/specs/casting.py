"""Whether an observation survives the cast to its space's dtype. NumPy truncates and wraps around in silence."""

from typing import Any

import numpy as np

from rltrain.utils.trees import Array


def cast_problem(value: Array, dtype: np.dtype[Any]) -> str | None:
    """What the cast would lose, as the end of a sentence that begins with the observation's name. Floats may round."""
    if value.dtype == dtype:
        return None
    if value.dtype.kind == "O":
        # A row of a table with mixed column types holds Python numbers.
        value = np.array(value.tolist())
    if value.dtype.kind not in "biuf":
        return f"holds values that are not real numbers, but its space has dtype {dtype}."
    if np.can_cast(value.dtype, dtype):
        return None
    if value.dtype.kind == "f" and dtype.kind != "f" and (value != value.round()).any():
        return f"holds fractions or NaN, but its space has dtype {dtype}."
    with np.errstate(all="ignore"):
        cast = value.astype(dtype)
    lost = value[np.isinf(cast) & np.isfinite(value) if dtype.kind == "f" else cast != value]
    return f"holds {lost[0]}, which its space's dtype {dtype} cannot." if lost.size else None
