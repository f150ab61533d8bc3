"""CrossQ (Bhatt et al. 2024): SAC with renormalised networks and no target network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rltrain.agents.base import Hyper, State
from rltrain.agents.soft import SoftActorCritic
from rltrain.base.trees import tree_map
from rltrain.data.batch import TransitionBatch
from rltrain.networks.functional import TrainableNetwork
from rltrain.networks.noise import Noise


@dataclass(kw_only=True, eq=False)
class CrossQ(SoftActorCritic):
    renormalizes = True
    adam_beta_1 = 0.5

    @classmethod
    def idle_keys(cls, settings: Mapping[str, Any]) -> dict[str, str]:
        return {"network.layer_norm": "on CrossQ, which has its own normalisation"}

    def values_and_targets(
        self, critics: TrainableNetwork, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> tuple[Tensor, Tensor]:
        next_actions, bonus = self.next_actions(state, batch, noise)
        # One pass over both, so that the normalisation sees the replayed and the current policy's actions.
        both = tree_map(lambda *pair: torch.cat(pair), (batch.states, batch.actions), (batch.next_states, next_actions))
        values, next_values = critics(*both).chunk(2)
        return values, batch.rewards + batch.discounts * (next_values.detach().amin(1, keepdim=True) + bonus)
