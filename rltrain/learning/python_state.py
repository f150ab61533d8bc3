"""What a user's agent, modules, hooks and optimizers keep outside the agent's state, where no checkpoint has it."""

from collections.abc import Sequence
from typing import Any

import gymnasium
from torch import nn
from torch.optim import Optimizer

from rltrain.inspection.digests import state_digests
from rltrain.networks.functional import Network
from rltrain.utils.users_code import HOOKS

_SAVED_BY_TORCH = {"state", "param_groups", "defaults", *vars(nn.Module())}


def python_state(owners: Sequence[Any]) -> dict[str, str]:
    torchs = [owner for owner in owners if isinstance(owner, nn.Module | Optimizer)]
    others = [owner for owner in owners if not isinstance(owner, nn.Module | Optimizer)]
    hooks = [hook for owner in torchs for name in HOOKS for hook in getattr(owner, name, {}).values()]
    known = set(map(id, owners))

    def is_saved_or_fixed(value: Any) -> bool:
        return id(value) in known or isinstance(value, Network | gymnasium.Space)

    found = state_digests(torchs, _SAVED_BY_TORCH, is_saved_or_fixed)
    return found | state_digests([*others, *hooks], skips=is_saved_or_fixed)
