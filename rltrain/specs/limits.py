"""A limit on a number in `info`, and how that number is found there."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rltrain.specs.info import Info, InfoTotals, as_number
from rltrain.utils.errors import SettingError, suggest
from rltrain.utils.redaction import redacted
from rltrain.utils.settings import check

COSTS = "costs"
"""The column with each step's value of each limited key, which is NaN where the step lacks it."""
IS_GREEDY = "is_greedy"
"""The column that says whether a training step was taken with no exploration."""
OFFSETS = "multiplier_offsets"
"""An entry of a policy's state, and of `batch.extras`: where in its range each limit's Lagrange multiplier lies."""

_KINDS: dict[str, Literal["step", "episode"]] = {"per_step": "step", "per_episode": "episode"}
# Costs are stored as float32.
_LARGEST, _MOST_KEYS_SHOWN = 3e38, 30


@dataclass(frozen=True)
class Limit:
    key: str
    """Both `a.b` and `a/b` name `info["a"]["b"]`, or a key that is spelled either way."""
    per: Literal["step", "episode"]
    bound: float
    event_size: float = 0.0
    """The most that training gives reason to expect one event to add to an episode.

    An evaluation may be too short to show such an event.
    """
    may_be_absent: bool = False
    """Whether some training steps lacked the key. If none did, an evaluation without it has measured nothing."""

    @property
    def setting(self) -> str:
        return f"limits.{self.key}.per_{self.per}"

    def matches(self, name: str) -> bool:
        return _dotted(name) == _dotted(self.key)

    def read(self, info: Info) -> float | str:
        """Its value in `info`, NaN if there is none, or else what is wrong with it."""
        value = info[self.key] if self.key in info else _find(info, _dotted(self.key))
        if value is None:
            return math.nan
        if (number := as_number(value)) is not None and abs(number) <= _LARGEST:
            return number
        (totals := InfoTotals()).add_info("", info)
        others = listed([name for name in totals if not self.matches(name)])
        return f"info[{self.key!r}] must be one finite number, not {redacted(reprlib.repr(value))}. {others}"


def listed(keys: Sequence[str]) -> str:
    shown = ", ".join(keys[:_MOST_KEYS_SHOWN]) + ", ..." * (len(keys) > _MOST_KEYS_SHOWN)
    return f"These numbers were seen in info: {shown}." if keys else "No other number was seen in info."


def limits_in(section: Any, path: tuple[str, ...] = ()) -> list[Limit]:
    """The limits of a config's `limits` section, sorted by key. One that is null is left out."""
    key = ".".join(("limits", *path))
    if section is None:
        return []
    if not isinstance(section, Mapping) or (not path and section.keys() & _KINDS):
        hint = suggest(path[-1], _KINDS) if len(path) > 1 else ""
        raise SettingError(key, f"a limit is written +limits.KEY.per_step=X or +limits.KEY.per_episode=X.{hint}")
    limits = []
    for name, node in section.items():
        if name not in _KINDS:
            limits += limits_in(node, (*path, str(name)))
        elif node is not None:
            limits.append(Limit(".".join(path), _KINDS[name], check(f"{key}.{name}", node, float)))
    for position, limit in enumerate(limits):
        if other := next((other for other in limits[:position] if other.matches(limit.key)), None):
            raise SettingError(limit.setting, f"a key takes one limit, and {other.setting} is set too.")
    return sorted(limits, key=lambda limit: limit.key)


def section_of(limits: Sequence[Limit]) -> dict[str, Any]:
    """The inverse of `limits_in`."""
    section: dict[str, Any] = {}
    for limit in limits:
        node = section
        for name in limit.key.split("."):
            node = node.setdefault(name, {})
        node[f"per_{limit.per}"] = limit.bound
    return section


def _dotted(name: object) -> str:
    return str(name).replace("/", ".")


def _find(info: Info, wanted: str) -> Any:
    for key, value in info.items():
        if (name := _dotted(key)) == wanted:
            return value
        is_parent = isinstance(value, Mapping) and wanted.startswith(f"{name}.")
        if is_parent and (found := _find(value, wanted[len(name) + 1 :])) is not None:
            return found
    return None
