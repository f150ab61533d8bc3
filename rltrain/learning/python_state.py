"""What a user's agent, modules, hooks and optimizers keep outside the agent's state, where no checkpoint has it."""

from collections.abc import Iterable
from typing import Any

import gymnasium
from torch import nn
from torch.optim import Optimizer

from rltrain.networks.functional import Network
from rltrain.utils.fingerprint import HOOKS, digest, fingerprint, is_code, is_library_code, reachable_from

_TORCHS_OWN = {"state", "param_groups", "defaults", *vars(nn.Module())}


def python_state(owners: Iterable[Any]) -> dict[str, str]:
    """As a fingerprint."""
    state: dict[str, str] = {}
    for owner in owners:
        hooks = (
            [hook for name in HOOKS for hook in getattr(owner, name).values()] if isinstance(owner, nn.Module) else []
        )
        for holder in (owner, *hooks):
            for name, part in _held_by(holder).items():
                state[name] = state.get(name, "") + part
    return state


def _held_by(holder: Any) -> dict[str, str]:
    if is_code(holder):
        return {"a hook": digest(holder, _is_saved_or_fixed)} | reachable_from(holder)
    if is_library_code(type(holder)):
        return {}
    saved = _TORCHS_OWN if isinstance(holder, nn.Module | Optimizer) else ()
    found = fingerprint(holder, _is_saved_or_fixed)
    return {name: part for name, part in found.items() if name.partition(".")[2] not in saved} | reachable_from(holder)


def _is_saved_or_fixed(value: Any) -> bool:
    return isinstance(value, Network | gymnasium.Space)
