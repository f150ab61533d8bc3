"""Expands overrides such as `env.kwargs.mass=1,2,3` into the cells of a grid, in the syntax of a sweep."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from rltrain.utils.errors import SettingError


class Cell(NamedTuple):
    overrides: list[str]
    """All of them, each with one value."""
    varied: dict[str, str]
    """The values of the keys that were given as a sweep."""


def grid_cells(overrides: Sequence[str]) -> list[Cell]:
    """The last key varies fastest. Overrides with no sweep give one cell, in which nothing is varied."""
    if not overrides:
        return [Cell([], {})]
    # Hydra is slow to import.
    from hydra.core.override_parser.overrides_parser import OverridesParser

    from rltrain.config.arguments import HYDRA_ERRORS, check_grid, explain

    try:
        parsed = OverridesParser.create().parse_overrides(list(overrides))
        check_grid(parsed)
        axes = {}
        for text, override in zip(overrides, parsed, strict=True):
            key, typed = override.key_or_group, text.partition("=")[2]
            if not override.is_sweep_override():
                continue
            if not (override.is_discrete_sweep() and (values := list(override.sweep_string_iterator()))):
                raise SettingError(key, f"a grid needs a list of values, as in {key}=1,2,3.")
            if re.fullmatch(r"\d{1,3}(,\d{3})*,000", typed):
                raise SettingError(key, f"commas separate the values of a grid. Write: {key}={typed.replace(',', '_')}")
            if sum(other.key_or_group == key for other in parsed) > 1:
                raise SettingError(key, "is given twice.")
            axes[key] = list(dict.fromkeys(values))
    except HYDRA_ERRORS as error:
        raise explain(error, list(overrides)) from None
    cells = []
    for combination in itertools.product(*axes.values()):
        varied = dict(zip(axes, combination, strict=True))
        own = [
            f"{override.get_key_element()}={varied[override.key_or_group]}" if override.key_or_group in varied else text
            for text, override in zip(overrides, parsed, strict=True)
        ]
        cells.append(Cell(own, varied))
    return cells
