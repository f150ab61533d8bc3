"""CrossQ (Bhatt et al. 2024): SAC with renormalised networks and no target network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rltrain.agents.sac import SoftActorCritic, actions_and_bonus
from rltrain.learning.agent import Hyper, Metrics, State
from rltrain.networks.functional import TrainableNetwork, Weights
from rltrain.networks.layers import BatchRenorm
from rltrain.networks.noise import Noise
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.trees import Tree, tree_map


@dataclass(kw_only=True, eq=False)
class CrossQ(SoftActorCritic):
    revision = 2
    renormalizes = True
    adam_beta_1 = 0.5

    @classmethod
    def idle_keys(cls, settings: Mapping[str, Any]) -> dict[str, str]:
        return {"network.layer_norm": "on CrossQ, which has its own normalisation"}

    def values_and_targets(
        self, critics: TrainableNetwork, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> tuple[Tensor, Tensor]:
        next_actions, bonus = actions_and_bonus(self.actor, state, batch.next_states, noise)
        # One pass over both, so that the normalisation sees the replayed and the current policy's actions.
        both = tree_map(lambda *pair: torch.cat(pair), (batch.states, batch.actions), (batch.next_states, next_actions))
        values, next_values = critics(*both).chunk(2)
        return values, batch.rewards + batch.discounts * (next_values.detach().amin(1, keepdim=True) + bonus)

    def update_actor(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> tuple[State, Metrics]:
        """Also moves the actor's running means by as much as the step moved the batch's means.

        The actor learns with a batch's means and acts with the running ones, which would lag 100 steps behind its
        weights. Where inputs barely vary, each layer multiplies that lag by up to 30, and it would swamp the action.
        """
        before = self._batch_means(state["actor"], batch.states)
        state, metrics = super().update_actor(state, batch, noise, hyper)
        after, buffers = self._batch_means(state["actor"], batch.states), state["actor"]["buffers"]
        moved = {name: buffers[name] + (after[name] - before[name]) for name in before}
        return state | {"actor": state["actor"] | {"buffers": buffers | moved}}, metrics

    def _batch_means(self, weights: Weights, states: Tree) -> dict[str, Tensor]:
        """The mean input of each of the actor's normalisations, under the name of its running mean."""
        layers = [name for name, layer in self.actor.module.named_modules() if isinstance(layer, BatchRenorm)]
        if not layers:
            return {}
        actor = self.actor.trainable(weights)
        for name in layers:
            # A layer's first batch replaces its statistics.
            actor.buffers[f"{name}.batches"].zero_()
        with torch.no_grad():
            actor(states)
        return {f"{name}.mean": actor.buffers[f"{name}.mean"] for name in layers}
