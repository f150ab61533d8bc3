"""What a user's agent and modules keep on themselves, outside the state that rltrain passes in and saves."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from torch import nn

from rltrain.agents.base import Agent
from rltrain.base.fingerprint import fingerprint, is_library_code
from rltrain.networks.functional import Network

_TORCHS_OWN = {*vars(nn.Module())}


def users_objects(agent: Agent, encoders: Sequence[nn.Module]) -> list[Any]:
    roots = [*encoders, *(item.module for item in vars(agent).values() if isinstance(item, Network))]
    modules = dict.fromkeys(module for root in roots for module in root.modules())
    return [owner for owner in (agent, *modules) if not is_library_code(type(owner))]


def python_state(agent: Agent, encoders: Sequence[nn.Module]) -> dict[str, str]:
    state: dict[str, str] = {}
    for owner in users_objects(agent, encoders):
        for name, digest in fingerprint(owner, lambda value: isinstance(value, Network | Space)).items():
            if not (isinstance(owner, nn.Module) and name.partition(".")[2] in _TORCHS_OWN):
                state[name] = state.get(name, "") + digest
    return state
